package grpcretry

import (
	"errors"
	"math"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// WithBackoff makes the wait before retry n min(initial × multiplier^(n-1), max),
// before jitter. The defaults are 100 ms and 5 s. An initial of zero retries at once.
func WithBackoff(initial, max time.Duration) Option { //nolint:revive // The builtin is not needed here.
	if initial < 0 || max < initial {
		return invalid("WithBackoff(%v, %v): want 0 <= initial <= max", initial, max)
	}
	return setting(func(p *policy) { p.Backoff.Initial, p.Backoff.Max = initial, max })
}

// WithMultiplier sets how much the backoff grows with each retry. The default
// is 2 and the least is 1.
func WithMultiplier(f float64) Option {
	if !within(f, 1, math.MaxFloat64) {
		return invalid("WithMultiplier(%v): want a finite number, at least 1", f)
	}
	return setting(func(p *policy) { p.Backoff.Multiplier = f })
}

// WithJitter varies each backoff by ± the fraction f, from 0 to 1. The default
// is 0.2. A delay that the server asks for only ever grows, by at most f and 20%.
func WithJitter(f float64) Option {
	if !within(f, 0, 1) {
		return invalid("WithJitter(%v): want 0 to 1", f)
	}
	return setting(func(p *policy) { p.Backoff.Jitter = f })
}

// WithMaxPushback ends a call at once, with [ErrPushback], if the server asks it
// to wait longer than d. The default is a minute. With zero, any wait is too long.
func WithMaxPushback(d time.Duration) Option {
	return duration("WithMaxPushback", d, func(p *policy) { p.MaxPushback = d })
}

const (
	pushbackKey = "grpc-retry-pushback-ms"

	// To gRFC A6 any negative pushback means do not retry. The server interceptors
	// send two, so that a watch can outlive an outage further down.
	pushbackNever          = "-1"
	pushbackAlreadyRetried = "-2"
)

// pushbackOf returns what the server said about retrying. A trailer may hold several
// values, as when a handler forwards its downstream's and the server interceptor adds one.
func pushbackOf(a Attempt) (said decision.Pushback) {
	values := a.Trailer[pushbackKey]
	for _, value := range values {
		ms, err := strconv.ParseInt(value, 10, 64)
		switch {
		case value == pushbackAlreadyRetried:
			said.AlreadyRetried = true
		case err != nil || ms < 0:
			return decision.Pushback{Kind: decision.DoNotRetry}
		default:
			said.Kind = decision.AtLeast
			said.Delay = max(said.Delay, decision.Saturate(float64(ms)*float64(time.Millisecond)))
		}
	}
	switch {
	case said.AlreadyRetried || len(values) == 0:
		if delay, ok := leastWait(a.Err); ok {
			said.Kind = decision.AtLeast
			said.Delay = max(said.Delay, min(delay, math.MaxInt64-1))
		}
	case len(values) == 1:
		said.Kind = decision.Exactly
	default: // gRFC A6 allows only one delay
		return decision.Pushback{Kind: decision.DoNotRetry}
	}
	return said
}

// leastWait returns the delay in a RetryInfo detail or an [UpstreamError].
func leastWait(err error) (time.Duration, bool) {
	for _, detail := range statusOf(err).Details() {
		info, _ := detail.(*errdetails.RetryInfo)
		if delay := info.GetRetryDelay(); delay != nil && delay.AsDuration() >= 0 {
			return delay.AsDuration(), true
		}
	}
	if upstream, _ := errors.AsType[*UpstreamError](err); upstream != nil && upstream.RetryAfter > 0 {
		return upstream.RetryAfter, true
	}
	return 0, false
}
