package grpcretry

import (
	"context"
	"errors"
	"net/http"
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
	// Terminal errors would only happen again.
	Terminal Class = iota
	// Retryable errors may pass.
	Retryable
	// Stop errors say that someone has cancelled the call or run out of time.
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

// Classify is the default taxonomy. It looks through wrapping and takes the
// first rule that fits:
//
//  1. A context error, or status Canceled or DeadlineExceeded: [Stop].
//  2. An [*Error]: [Terminal], so that nested retry loops do not multiply.
//  3. [ErrRateLimited]: [Retryable].
//  4. An [*UpstreamError]: Retryable for 429 and 500 to 504, else Terminal.
//  5. A status: Retryable for Unavailable and ResourceExhausted, unless it
//     reports a message-size limit; else Terminal.
//  6. A lost connection, as net, net/http or an SQL driver reports it: Retryable.
//     So is a transport's own timeout, such as http.Client.Timeout, which rule 1
//     leaves out. A bare io.EOF, an unknown host and a bad certificate are not.
//  7. Anything else, and nil: Terminal.
//
// Of several joined statuses the first counts, as it does for status.Code.
//
// Within a call, a stream that was cut off and a proxy's plain HTTP 500 count as
// Unavailable, though their codes are Internal and Unknown. The error that the caller
// gets no longer shows the difference from a handler's own.
func Classify(err error) Class { return classify(err, defaultRetryCodes) }

// IsRetryable reports whether [Classify] finds err [Retryable].
func IsRetryable(err error) bool { return Classify(err) == Retryable }

var defaultRetryCodes = []codes.Code{codes.Unavailable, codes.ResourceExhausted}

func classify(err error, retryCodes []codes.Code) Class {
	_, gaveUp := errors.AsType[*Error](err)
	st := statusOf(err)
	_, cutOff := errors.AsType[transportError](err)
	listed := st != nil && slices.Contains(retryCodes, st.Code()) || cutOff && slices.Contains(retryCodes, codes.Unavailable)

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
