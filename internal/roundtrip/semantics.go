// Package roundtrip has what it takes to send an HTTP request more than once: what
// RFC 9110 allows, proof that nothing was sent, and the care of both bodies. It
// decides nothing about retrying.
package roundtrip

import (
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// IsStandardMethod reports whether method is one of net/http's nine.
func IsStandardMethod(method string) bool {
	return isIdempotentMethod(method) || method == http.MethodPost || method == http.MethodPatch || method == http.MethodConnect
}

// IsIdempotent reports whether a server may safely get a request twice.
func IsIdempotent(method string, header http.Header) bool {
	if isIdempotentMethod(method) {
		return true
	}
	key := header["Idempotency-Key"] // Get would check the name's case on every POST
	return len(key) > 0 && key[0] != ""
}

func isIdempotentMethod(method string) bool {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	return false
}

// RetryAfter returns the delay in a response's header, if it has a valid one. A date
// is measured from the server's own Date, since the two clocks may differ.
func RetryAfter(header http.Header) (time.Duration, bool) {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 64); err == nil || errors.Is(err, strconv.ErrRange) {
		return decision.Saturate(float64(seconds) * float64(time.Second)), true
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
