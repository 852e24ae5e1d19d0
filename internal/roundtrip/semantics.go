// Package roundtrip has what it takes to send an HTTP request more than once: what
// RFC 9110 allows, proof that nothing was sent, and the care of both bodies. It
// decides nothing about retrying.
package roundtrip

import (
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// IsStandardMethod reports whether method is one of net/http's nine.
func IsStandardMethod(method string) bool {
	switch method {
	case http.MethodPut, http.MethodDelete, http.MethodPost, http.MethodPatch, http.MethodConnect:
		return true
	}
	return isRead(method)
}

func isRead(method string) bool {
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions || method == http.MethodTrace
}

var (
	// keyNames mark a request as safe to repeat. As in net/http, the value may be nil,
	// and the mark is then not sent.
	keyNames = []string{"Idempotency-Key", "X-Idempotency-Key"}
	// A write that has one of the preconditions would fail it if it were repeated.
	preconditions = []string{"If-Match", "If-None-Match", "If-Unmodified-Since"}
)

// IsIdempotent reports whether a server may safely get a request twice.
func IsIdempotent(method string, header http.Header) bool {
	if isRead(method) || hasAny(header, keyNames) {
		return true
	}
	return (method == http.MethodPut || method == http.MethodDelete) && !hasAny(header, preconditions)
}

// IsKeyedWrite reports whether a write carries a key by which its server can know a repeat.
func IsKeyedWrite(method string, header http.Header) bool {
	return !isRead(method) && slices.ContainsFunc(keyNames, func(name string) bool {
		values := header[name]
		return len(values) > 0 && values[0] != ""
	})
}

func hasAny(header http.Header, names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		_, present := header[name]
		return present
	})
}

// RetryAfter returns the delay in a response's header, if it has a valid one. Seconds
// may have a fraction, as some servers send. A date is measured from the server's own
// Date, since the two clocks may differ.
func RetryAfter(header http.Header) (time.Duration, bool) {
	value := header.Get("Retry-After")
	if isDecimal := strings.Trim(value, "0123456789.") == ""; isDecimal {
		seconds, err := strconv.ParseFloat(value, 64)
		return decision.Saturate(seconds * float64(time.Second)), err == nil || errors.Is(err, strconv.ErrRange)
	}
	date, err := http.ParseTime(value)
	if err != nil {
		return 0, false
	}
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return max(0, date.Sub(now)), true
}
