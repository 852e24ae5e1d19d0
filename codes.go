package grpcretry

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/lost"
)

// Class says what an error means for the call.
type Class int

const (
	// Terminal errors are not retried, because a retry would fail in the same way.
	Terminal Class = iota
	// Retryable errors may be gone by the next attempt.
	Retryable
	// Stop errors are not retried, because the call was cancelled or ran out of time.
	Stop
)

// String returns the constant's name.
func (c Class) String() string { return enumName(c, "Terminal", "Retryable", "Stop") }

func enumName[E ~int](value E, names ...string) string {
	if value < 0 || int(value) >= len(names) {
		return strconv.Itoa(int(value))
	}
	return names[value]
}

// Classify says whether an error is worth a retry, unless [WithClassifier] replaces it.
// It looks through wrapped errors, and uses the first of these rules that fits:
//
//  1. A context's error, or the status Canceled or DeadlineExceeded, is [Stop].
//  2. An [*Error] is [Terminal], because its call has already been retried.
//  3. [ErrRateLimited] is [Retryable].
//  4. An [*UpstreamError] is Retryable for 429 and 500 to 504, and otherwise Terminal.
//  5. The statuses Unavailable and ResourceExhausted are Retryable, unless a message
//     was over a size limit. Any other status is Terminal.
//  6. A connection that was lost or could not be made is Retryable, as net, net/http
//     or an SQL driver reports it. So is a timeout such as http.Client.Timeout, which
//     rule 1 does not cover. A bare io.EOF, an unknown host and a bad certificate are not.
//  7. Anything else is Terminal, and so is nil.
//
// If several statuses are joined, the first one counts, as it does for status.Code.
//
// A call knows more about a failure than its error shows, so it retries three more:
//
//   - A stream that was cut off, though its code is Internal.
//   - A proxy's plain HTTP 500 in answer to a gRPC call, though its code is Unknown.
//   - An HTTP request that ran out of time while the call's own context had time left.
//
// Classify finds these Retryable when a classifier calls it, but not once the error has
// been returned to the caller.
func Classify(err error) Class { return classify(err, defaultRetryCodes) }

// IsRetryable reports whether [Classify] finds err [Retryable].
func IsRetryable(err error) bool { return Classify(err) == Retryable }

var defaultRetryCodes = []codes.Code{codes.Unavailable, codes.ResourceExhausted}

func classify(err error, retryCodes []codes.Code) Class {
	_, gaveUp := errors.AsType[*Error](err)
	st := statusOf(err)
	_, cutOff := errors.AsType[transportError](err)
	listed := st != nil && slices.Contains(retryCodes, st.Code()) || cutOff && slices.Contains(retryCodes, codes.Unavailable)

	if _, timedOut := errors.AsType[requestTimeoutError](err); timedOut && !gaveUp {
		return Retryable
	}
	if isStopCode(st.Code()) || isContextError(err) {
		if listed && isStopCode(st.Code()) && !gaveUp {
			return Retryable
		}
		return Stop
	}
	if gaveUp {
		return Terminal
	}
	if errors.Is(err, ErrRateLimited) {
		return Retryable
	}
	if upstream, _ := errors.AsType[*UpstreamError](err); upstream != nil {
		return retryableIf(upstream.Code == http.StatusTooManyRequests ||
			upstream.Code >= http.StatusInternalServerError && upstream.Code <= http.StatusGatewayTimeout)
	}
	if st != nil {
		return retryableIf(listed && !isSizeLimit(st))
	}
	return retryableIf(lost.Connection(err))
}

func retryableIf(ok bool) Class {
	if ok {
		return Retryable
	}
	return Terminal
}

func isStopCode(code codes.Code) bool {
	return code == codes.Canceled || code == codes.DeadlineExceeded
}

func isContextError(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) && !lost.Timeout(err)
}

// isRequestDeadline reports whether an HTTP request ended with its context's deadline.
// Over a wrapped transport, that is one of the two errors of http.Client.Timeout.
func isRequestDeadline(err error) bool {
	request, _ := errors.AsType[*url.Error](err)
	return request != nil && errors.Is(request, context.DeadlineExceeded)
}

// A requestTimeoutError marks such a deadline as the request's own, since the call's
// context lives. Only classifiers see one.
type requestTimeoutError struct{ error }

func (e requestTimeoutError) Unwrap() error { return e.error }

// Only its text tells a size limit from a quota. These cover Go, Java, C-core,
// grpc-js, .NET, connect-go and tonic, in lower case.
var sizeLimitTexts = []string{
	"larger than",
	"exceeds maximum size",
	"message too large",
	"maximum configured message size",
	"metadata size exceeds",
	"exceeds sendmaxbytes",
	"http.maxbytesreader limit",
	"exceeded while decompressing",
}

func isSizeLimit(st *status.Status) bool {
	if st.Code() != codes.ResourceExhausted {
		return false
	}
	text := strings.ToLower(st.Message())
	return slices.ContainsFunc(sizeLimitTexts, func(part string) bool { return strings.Contains(text, part) })
}

type statusError interface {
	error
	GRPCStatus() *status.Status
}

// statusOf returns the status in err, that of a context error, or nil. Unlike
// status.FromError, it leaves the message of a wrapped status as it is.
func statusOf(err error) *status.Status {
	if carrier, ok := errors.AsType[statusError](err); ok {
		return carrier.GRPCStatus()
	}
	if isContextError(err) {
		return status.FromContextError(err)
	}
	return nil
}
