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

	"github.com/grpcretry/grpcretry/internal/decision"
)

// UnaryServerInterceptor keeps retries from multiplying along a chain of services.
// If a handler fails after this package gave up on a call made on its context, or
// after an [AtMostOnce] call began there, the reply's grpc-retry-pushback-ms trailer
// says do not retry. If a call only could not wait out its server's delay, that delay
// is passed on instead. A handler's own pushback wins.
//
// It also gives a status to a [Retryable] error that has none: ResourceExhausted for
// [ErrRateLimited] and HTTP 429, else Unavailable, with RetryAfter as a RetryInfo.
//
// Chain it first, so that it also covers the calls that other interceptors make.
func UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		inner := &innerCalls{Context: ctx}
		resp, err := handler(inner, req)
		return resp, adviseCaller(inner, err)
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams.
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

// adviseCaller sets any pushback that a handler's error needs, and returns the error to send.
func adviseCaller(inner *innerCalls, err error) error {
	if err == nil {
		return nil
	}
	reply := Attempt{Err: err}
	// Wrapping this stream to watch SetTrailer would break grpc.SetSendCompressor.
	if stream, ok := grpc.ServerTransportStreamFromContext(inner).(interface{ Trailer() metadata.MD }); ok {
		reply.Trailer = stream.Trailer()
	}
	if value := inner.summary().pushback(pushbackOf(reply)); value != "" {
		// This fails only if the caller has gone.
		_ = grpc.SetTrailer(inner, metadata.Pairs(pushbackKey, value))
	}
	return withRetryableStatus(err)
}

// pushback returns the value to add to the trailer, if any, given the pushback that the
// handler has set. A delay that it merely passes on from a downstream is not its own.
func (s innerSummary) pushback(set decision.Pushback) string {
	isOwn := set.Kind != decision.NoPushback && !slices.Contains(s.delays, set.Delay)
	switch wait := time.Until(s.notBefore); {
	case isOwn || set.Kind == decision.DoNotRetry:
		return ""
	case s.ranAtMostOnceCall || s.serverSaidStop:
		return pushbackNever // as a second value, it still means do not retry
	case s.gaveUp:
		return pushbackAlreadyRetried
	case wait > 0 && set.Kind != decision.Exactly:
		return strconv.FormatInt((wait-1).Milliseconds()+1, 10) // rounded up
	}
	return ""
}

// withRetryableStatus spares a retryable error the Unknown that grpc would give it.
func withRetryableStatus(err error) error {
	cause := err
	if gaveUp, _ := errors.AsType[*Error](err); gaveUp != nil {
		cause = gaveUp.Last // so that a delay which is passed on can be obeyed
	}
	if statusOf(err) != nil || !IsRetryable(cause) {
		return err
	}
	upstream, _ := errors.AsType[*UpstreamError](cause)
	code := codes.Unavailable
	if errors.Is(cause, ErrRateLimited) || upstream != nil && upstream.Code == http.StatusTooManyRequests {
		code = codes.ResourceExhausted
	}
	st := status.New(code, err.Error())
	if wait, ok := leastWait(cause); ok {
		st, _ = st.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)}) // it fails only for OK
	}
	return &withStatusError{err, st}
}
