package grpcretry

import (
	"errors"
	"math"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// WithBackoff sets how long a call waits between attempts. It waits initial before the
// first retry, and each later wait grows by [WithMultiplier], up to max. [WithJitter] then
// varies each wait. The defaults are 100 ms and 5 s. An initial of zero retries at once.
func WithBackoff(initial, max time.Duration) Option { //nolint:revive // The builtin is not needed here.
	if initial < 0 || max < initial {
		return invalid("WithBackoff(%v, %v): want 0 <= initial <= max", initial, max)
	}
	return setting(func(p *policy) { p.Backoff.Initial, p.Backoff.Max = initial, max })
}

// WithMultiplier makes each wait between attempts f times as long as the one before.
// The default is 2. The least is 1, which keeps the wait constant.
func WithMultiplier(f float64) Option {
	if !within(f, 1, math.MaxFloat64) {
		return invalid("WithMultiplier(%v): want a finite number, at least 1", f)
	}
	return setting(func(p *policy) { p.Backoff.Multiplier = f })
}

// WithJitter makes each wait between attempts longer or shorter at random, by up to the
// fraction f, so that clients which fail together do not retry together. f is from 0 to 1,
// and the default is 0.2. A delay that the server asks for is never shortened, and is
// lengthened by at most f or 20%, whichever is less.
func WithJitter(f float64) Option {
	if !within(f, 0, 1) {
		return invalid("WithJitter(%v): want 0 to 1", f)
	}
	return setting(func(p *policy) { p.Backoff.Jitter = f })
}

// WithMaxPushback sets the longest delay that a call accepts from a server, whether in a
// grpc-retry-pushback-ms trailer, a RetryInfo detail or Retry-After. If the server asks for
// more, the call ends at once with [ErrPushback]. The default is a minute. With zero,
// any delay ends the call.
func WithMaxPushback(d time.Duration) Option {
	return duration("WithMaxPushback", d, func(p *policy) { p.MaxPushback = d })
}

const (
	pushbackKey = "grpc-retry-pushback-ms"

	// Under gRFC A6 any negative pushback means do not retry. This package tells two values
	// apart, because a call that was only retried further down is still safe to repeat.
	pushbackNever          = "-1"
	pushbackAlreadyRetried = "-2"
)

// pushbackOf returns what the server said about retrying. A trailer may hold several
// values, as when a handler forwards its downstream's and the server interceptor adds one.
// gRFC A6 would then stop the call. Here each is obeyed, so the longest delay counts.
func pushbackOf(a Attempt) (said decision.Pushback) {
	for _, value := range a.Trailer[pushbackKey] {
		ms, err := strconv.ParseInt(value, 10, 64)
		switch {
		case value == pushbackAlreadyRetried:
			said.AlreadyRetried = true
		case err != nil || ms < 0:
			return decision.Pushback{Kind: decision.DoNotRetry}
		default:
			said.Kind = decision.Exactly
			said.Delay = max(said.Delay, decision.Saturate(float64(ms)*float64(time.Millisecond)))
		}
	}
	if said.Kind == decision.Exactly && !said.AlreadyRetried {
		return said
	}
	if delay, ok := leastWait(a.Err); ok || said.Kind == decision.Exactly {
		said.Kind = decision.AtLeast
		said.Delay = max(said.Delay, min(delay, math.MaxInt64-1))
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
