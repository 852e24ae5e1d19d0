package roundtrip

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"syscall"

	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/lost"
)

// Error is a RoundTripper's error, fit to be classified and logged.
type Error struct {
	Cause  error
	text   string
	status error // the gRPC status within Cause, if any, with text as its message
}

// Redact gives cause a text from a fixed vocabulary. Its own may quote the URL, a
// header or the server's bytes, and no search for those could be sure to find them all.
func Redact(cause error) *Error { return withText(cause, describe(cause)) }

// RedactRequest is [Redact] for a cause that holds a failed request, whose method,
// scheme and host it names.
func RedactRequest(cause error, request *url.Error) *Error {
	subject := request.Op
	if u, err := url.Parse(request.URL); err == nil && u.Host != "" {
		subject += " " + u.Scheme + "://" + u.Host
	}
	return withText(cause, subject+": "+describe(request.Err))
}

func withText(cause error, text string) *Error {
	e := &Error{Cause: cause, text: text}
	if st, ok := status.FromError(cause); ok { // as from a base that gets its tokens by gRPC
		redacted := st.Proto()
		redacted.Message = e.text
		e.status = status.ErrorProto(redacted)
	}
	return e
}

// Revealed returns e with the text of its cause, for the caller.
func (e *Error) Revealed() error { return &revealedError{Cause: e.Cause, text: e.Cause.Error()} }

// A revealedError has a type of its own, so that it is not taken to be fit for a log.
type revealedError Error

func (e *revealedError) Error() string   { return e.text }
func (e *revealedError) Unwrap() []error { return (*Error)(e).Unwrap() }

func (e *Error) Error() string { return e.text }

// Unwrap returns the cause. Some causes, such as io.EOF, count as a lost connection
// only inside the *url.Error that an http.Client adds later, so it adds an error
// that counts as one by itself.
func (e *Error) Unwrap() []error {
	switch {
	case e.status != nil:
		return []error{e.status, e.Cause} // first, since a logger prints the first status that it finds
	case !isLost(e.Cause) || lost.Connection(e.Cause):
		return []error{e.Cause}
	case isTimeout(e.Cause):
		return []error{e.Cause, syscall.ETIMEDOUT}
	}
	return []error{e.Cause, io.ErrUnexpectedEOF}
}

func isLost(err error) bool { return lost.Connection(&url.Error{Err: err}) }

func describe(err error) string {
	for _, known := range []error{context.Canceled, errNoAnswer} {
		if errors.Is(err, known) {
			return known.Error()
		}
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "host lookup failed"
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "certificate not accepted"
	}
	switch {
	case isTimeout(err):
		return "timed out"
	case isLost(err) && lost.WhileConnecting(err):
		return "could not connect"
	case isLost(err):
		return "connection lost"
	}
	return fmt.Sprintf("request failed with a %T", err)
}

type timeoutError interface {
	error
	Timeout() bool
}

func isTimeout(err error) bool {
	first, ok := errors.AsType[timeoutError](err)
	return ok && first.Timeout() || errors.Is(err, context.DeadlineExceeded)
}

// ShowTimeout gives a Timeout method to an error that wraps a timeout, since
// url.Error.Timeout and os.IsTimeout do not look inside.
func ShowTimeout(err error) error {
	if _, shows := err.(timeoutError); shows || !isTimeout(err) || errors.Is(err, context.Canceled) { //nolint:errorlint // As they do.
		return err
	}
	return wrappedTimeoutError{err}
}

type wrappedTimeoutError struct{ error }

func (e wrappedTimeoutError) Unwrap() error { return e.error }
func (wrappedTimeoutError) Timeout() bool   { return true }
func (wrappedTimeoutError) Temporary() bool { return true } // completes net.Error
