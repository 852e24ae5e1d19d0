// Package lost recognises a lost connection in the errors of net, net/http and
// the common SQL drivers, without importing a driver.
package lost

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"syscall"
)

// Connection reports whether err says that a connection could not be made, was
// cut or timed out, so that a new one may work. An error from a RoundTripper must
// first be wrapped in a [*url.Error], as an http.Client would do.
func Connection(err error) bool {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return !dns.IsNotFound && dns.Temporary()
	}
	if sql, ok := errors.AsType[sqlStateError](err); ok && slices.Contains(sqlStates, sql.SQLState()) {
		return true
	}
	return isAny(err, connectionErrors) || isSocketAway(err) || Timeout(err) || anyCause(err, hasLostText) ||
		fromNetwork(err) && (isAny(err, networkOnlyErrors) || anyCause(err, isOtherTimeout) || anyCause(err, isRefusalOfProxy))
}

// Timeout reports whether err matches [context.DeadlineExceeded] only because a
// transport's own limit ran out, such as Client.Timeout or Dialer.Timeout.
//
// net.Dialer reports its context's deadline just as it does its own, so that
// counts too. net/http keeps the two apart.
func Timeout(err error) bool {
	return !anyCause(err, isContextDeadline) &&
		anyCause(err, func(cause error) bool { return isOtherTimeout(cause) && errors.Is(cause, context.DeadlineExceeded) })
}

var connectionErrors = []error{
	driver.ErrBadConn,
	io.ErrUnexpectedEOF,
	syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE, syscall.ETIMEDOUT,
	syscall.EHOSTUNREACH, syscall.EHOSTDOWN, syscall.ENETUNREACH, syscall.ENETDOWN, syscall.ENETRESET,
	// Winsock's numbers for the same, which the names above do not match.
	syscall.Errno(10061), syscall.Errno(10054), syscall.Errno(10053), syscall.Errno(10060),
	syscall.Errno(10065), syscall.Errno(10064), syscall.Errno(10051), syscall.Errno(10050), syscall.Errno(10052),
}

// networkOnlyErrors mean something else when they come from a file or a query.
// net/http gives ErrClosed when a server hangs up while a request is being written.
var networkOnlyErrors = []error{io.EOF, net.ErrClosed}

func fromNetwork(err error) bool {
	_, request := errors.AsType[*url.Error](err)
	_, socket := errors.AsType[*net.OpError](err)
	return request || socket
}

// sqlStateError is a PostgreSQL server's error, from pgx or lib/pq.
type sqlStateError interface {
	error
	SQLState() string
}

var sqlStates = []string{
	"08000", "08001", "08003", "08006", // the connection failed
	"57P01", "57P02", "57P03", // the server is stopping, has crashed, or is not yet up
	"57P05", // the server closed an idle session
}

// httpPrefixes start the errors that net/http has only private types or values for.
var httpPrefixes = []string{
	"http: server closed idle connection",
	"net/http: cannot rewind body after connection loss",
	"http2: server sent GOAWAY and closed the connection",
	"http2: Transport received GOAWAY",
	"http2: Transport received Server's graceful shutdown GOAWAY",
	"http2: Transport: cannot retry err",
	"http2: client connection lost",
	"http2: client conn ", // is closed, not usable, or could not be established
}

func hasLostText(cause error) bool {
	text := fmt.Sprint(cause)              // unlike Error, safe for a nil pointer
	return text == "invalid connection" || // go-sql-driver/mysql
		isStreamReset(text) ||
		slices.ContainsFunc(httpPrefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

// isStreamReset leaves out the resets that would only come again: the client's
// own, for a malformed response, and a server's demand for another protocol.
func isStreamReset(text string) bool {
	return strings.HasPrefix(text, "stream error: stream ID ") && strings.HasSuffix(text, "; received from peer") &&
		!strings.Contains(text, "HTTP_1_1_REQUIRED") && !strings.Contains(text, "INADEQUATE_SECURITY")
}

func isContextDeadline(cause error) bool {
	return cause == context.DeadlineExceeded //nolint:errorlint // A transport's timeout also matches by Is.
}

func isOtherTimeout(cause error) bool {
	timeout, ok := cause.(interface{ Timeout() bool })
	return ok && timeout.Timeout() && !isContextDeadline(cause)
}

func isAny(err error, targets []error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// anyCause tests the innermost errors of err, those that wrap no other. A wrapper
// repeats its cause's text and Timeout, and may add a URL or a server's words.
func anyCause(err error, test func(error) bool) bool {
	switch wrapper := err.(type) { //nolint:errorlint // This is the unwrapping.
	case nil:
		return false
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(wrapper.Unwrap(), func(inner error) bool { return anyCause(inner, test) })
	case interface{ Unwrap() error }:
		return anyCause(wrapper.Unwrap(), test)
	}
	return test(err)
}
