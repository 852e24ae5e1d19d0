package grpcretry

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

// UnaryServerInterceptor keeps retries from multiplying along a chain of services, and
// keeps a caller's retry from repeating a write. It watches the calls that the handler
// makes on its context through this package. If the handler fails, it tells the caller
// what to do in the grpc-retry-pushback-ms trailer, by the first of these that applies:
//
//   - The error's code blames the request, as NotFound does. No trailer is sent.
//   - An [AtMostOnce] call, or an HTTP request such as a POST, may have run, or the error
//     is [ErrMaybeSent]. Or a server forbade a retry in the last 10 seconds. The caller is
//     told never to retry (-1).
//   - A call was given up on in the last 10 seconds, after retries or by the budget. The
//     caller is told that the retries have been made (-2). See [ErrAlreadyRetried].
//   - A server asked for a delay that has not yet passed. The caller is told to wait
//     for the rest of it. Such a delay is also sent beside -2.
//
// These are added to any pushback that the handler sets itself.
//
// grpc sends an error that has no status as Unknown, which callers do not retry. So unless
// the caller is told never to retry, [ErrRateLimited] and an [*UpstreamError] of 429 are
// sent as ResourceExhausted. Any other retryable UpstreamError, and an [*Error], are sent as
// Unavailable. RetryAfter becomes a RetryInfo detail. All other errors are left alone.
//
// Chain it first, so that it also sees the calls and errors of other interceptors.
func UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		inner := &innerCalls{Context: ctx}
		resp, err := handler(inner, req)
		return resp, adviseCaller(inner, err)
	}
}

// StreamServerInterceptor does for streams what [UnaryServerInterceptor] does for unary calls.
func StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		wrapped := &serverStream{ServerStream: stream, inner: innerCalls{Context: stream.Context()}}
		return adviseCaller(&wrapped.inner, handler(srv, wrapped))
	}
}

type serverStream struct {
	grpc.ServerStream
	inner innerCalls
}

func (s *serverStream) Context() context.Context { return &s.inner }

// requestFaults are the codes that blame the request. Nobody retries them, and under
// gRFC A6 pushback on one would count against the caller's retry throttle.
var requestFaults = []codes.Code{
	codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.PermissionDenied,
	codes.FailedPrecondition, codes.OutOfRange, codes.Unimplemented, codes.Unauthenticated,
}

// adviseCaller adds any pushback that a handler's error needs, and returns the error to send.
// It never reads the handler's own trailer, since grpc has no safe way to.
func adviseCaller(inner *innerCalls, err error) error {
	if err == nil || slices.Contains(requestFaults, statusOf(err).Code()) {
		return err
	}
	record := inner.snapshot()
	// A write that was made on another context shows only in the error.
	if record.mayHaveWritten() || errors.Is(err, ErrMaybeSent) || record.wasToldToStop() {
		addPushback(inner, pushbackNever)
		// It gets no retryable status, which a caller might pass on without the trailer.
		return err
	}
	if record.gaveUp() {
		addPushback(inner, pushbackAlreadyRetried) // before any delay, as grpc-js reads only the first value
	}
	if wait := time.Until(record.notBefore); wait > 0 {
		inError, _ := leastWait(err) // which the trailer would override
		addPushback(inner, formatDelay(max(wait, inError)))
	}
	return withRetryableStatus(err)
}

func addPushback(ctx context.Context, value string) {
	_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, value)) // it fails only if the caller has gone
}

// formatDelay rounds a positive delay up to whole milliseconds.
func formatDelay(d time.Duration) string { return strconv.FormatInt((d-1).Milliseconds()+1, 10) }

// withRetryableStatus gives a status to an error that asks for a retry and has none. An error
// that only looks like a lost connection does not ask: it may be a decoder's, or follow a write.
func withRetryableStatus(err error) error {
	cause := err
	gaveUp, _ := errors.AsType[*Error](err)
	if gaveUp != nil {
		cause = gaveUp.Last
	}
	upstream, _ := errors.AsType[*UpstreamError](cause)
	isRateLimited := errors.Is(cause, ErrRateLimited)
	asksForRetry := gaveUp != nil || upstream != nil || isRateLimited
	if !asksForRetry || !IsRetryable(cause) || statusOf(err) != nil {
		return err
	}

	code := codes.Unavailable
	if isRateLimited || upstream != nil && upstream.Code == http.StatusTooManyRequests {
		code = codes.ResourceExhausted
	}
	st := status.New(code, err.Error())
	if wait, ok := leastWait(cause); ok {
		st, _ = st.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)}) // it fails only for OK
	}
	return &withStatusError{err, st}
}
