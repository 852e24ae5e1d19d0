package grpcretry

import (
	"math"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// WithMaxAttempts limits a call to n attempts, the first included. The default is 3
// and the least is 1. With math.MaxInt, a call is retried until its context ends.
//
// A retry that the budget skips counts towards the limit. Attempts made while waiting
// for a server do not, so a proxy with no backend may see more than n, unless n is 1.
// WithReconnectWait(0) makes the limit strict, unless you set [WithStartupWait].
//
// It overrides an earlier [Disable], and a later Disable overrides it.
func WithMaxAttempts(n int) Option {
	if n < 1 {
		return invalid("WithMaxAttempts(%d): want at least 1", n)
	}
	return setting(func(p *policy) { p.MaxAttempts = n })
}

// Disable makes one attempt and returns its error untouched. Unlike WithMaxAttempts(1),
// it does not wait for a restarting server. Timeouts still apply.
func Disable() Option { return setting(disable) }

func disable(p *policy) { p.MaxAttempts = decision.Disabled }

// WithRetryCodes replaces the retryable status codes, which by default are Unavailable
// and ResourceExhausted. The other rules of [Classify] still apply, so a message over a
// size limit is not retried. If you list Canceled or DeadlineExceeded, they are retried
// only until the caller's context ends or the connection is closed.
//
// It overrides an earlier [WithClassifier], and a later WithClassifier overrides it.
func WithRetryCodes(c ...codes.Code) Option {
	if slices.Contains(c, codes.OK) {
		return invalid("WithRetryCodes(%v): want error codes, not OK", c)
	}
	listed := slices.Clone(c)
	return setting(func(p *policy) { p.retryCodes, p.classifier = listed, nil })
}

// WithClassifier replaces [Classify]. It is called for each failed attempt, from any
// goroutine. It may set the RetryAfter of an [*UpstreamError], which the retry then obeys.
//
// Whatever it says, the caller's context still stops the call. An attempt that one of this
// package's timeouts cut short is always retryable, and so is the 409 that
// [Retrier.Transport] describes.
func WithClassifier(classify func(Attempt) Class) Option {
	if classify == nil {
		return invalid("WithClassifier(nil): want a function")
	}
	return setting(func(p *policy) { p.classifier = classify })
}

// WithCallTimeout bounds the whole call, waits included, as a deadline on its
// context would. Zero, the default, sets no bound.
func WithCallTimeout(d time.Duration) Option {
	return duration("WithCallTimeout", d, func(p *policy) { p.callTimeout = d })
}

// WithAttemptTimeout bounds each attempt of a unary call or [Do]. An attempt
// that times out is retried, and the last gives DeadlineExceeded. Zero, the
// default, sets no bound.
func WithAttemptTimeout(d time.Duration) Option {
	return duration("WithAttemptTimeout", d, func(p *policy) { p.attemptTimeout = d })
}

// WithFirstResponseTimeout bounds each wait for a stream to open, for its
// headers and for its first response. It does not run while the caller only
// sends. An attempt that times out is retried, unless the stream is committed.
// Zero, the default, sets no bound.
func WithFirstResponseTimeout(d time.Duration) Option {
	return duration("WithFirstResponseTimeout", d, func(p *policy) { p.firstResponseTimeout = d })
}

// WithReconnectWait sets how long calls wait for a server that has worked and is now
// away, whether the connection is down or a proxy has no backend. The time counts from
// the start of the outage, so calls ride out a restart, and stop waiting once it is
// clear that the outage is a long one. No call waits longer than d in all.
//
// The default is 7 s, which covers grpc's third redial. Zero turns the wait off.
func WithReconnectWait(d time.Duration) Option {
	return duration("WithReconnectWait", d, func(p *policy) { p.ReconnectWait = d })
}

// WithStartupWait is [WithReconnectWait] for a server that has never worked, such as
// one that starts with its client. A connection gets one such wait, counted from its
// first failure. Zero, the default, lets a wrong address fail at once.
func WithStartupWait(d time.Duration) Option {
	return duration("WithStartupWait", d, func(p *policy) { p.StartupWait = d })
}

// WithReplayLimit sets how much a stream may send and still be retried. Each
// message counts its encoded size plus 64 bytes. The default is 256 KiB. The one
// request of a server stream is kept whatever its size.
func WithReplayLimit(bytes int) Option {
	if bytes < 0 {
		return invalid("WithReplayLimit(%d): want 0 or more bytes", bytes)
	}
	return setting(func(p *policy) { p.replayLimit = bytes })
}

// WithBudget sizes the retry budget, which skips a method's retries while they are not
// working. Failed calls raise a score, and retries are skipped while it is high.
//
// reserve sets how high the score may go, and ratio how fast successes lower it. Larger
// values allow more retries. With the defaults, 0.1 and 100, a quiet client's retries stop
// after two failed calls and a busy client's after half a second. A few successes in a row bring them back.
//
// It is invalid as a call option, since calls share the budget.
func WithBudget(ratio float64, reserve int) Option {
	if !within(ratio, 0, math.MaxFloat64) || reserve < 0 {
		return invalid("WithBudget(%v, %d): want a finite ratio and a reserve, both 0 or more", ratio, reserve)
	}
	return newOption(budgetRule(decision.Terms{Ratio: ratio, Reserve: float64(reserve)}))
}

func budgetRule(terms decision.Terms) rule {
	return rule{isBudget: true, set: func(p *policy) { p.Budget, p.NoBudget = terms, false }}
}

// WithoutBudget lets every call use all its attempts, however many are failing. It
// overrides an earlier [WithBudget], and a later WithBudget overrides it.
func WithoutBudget() Option {
	return setting(func(p *policy) { p.NoBudget = true })
}

// AtMostOnce is for calls that must not run twice. When it is on, an attempt is retried
// only if it provably never ran: it never left the client, or the server's GOAWAY excluded it.
// Any other retryable failure ends the call with [ErrMaybeSent].
//
// Such a call is never hedged or resumed, and neither grpc's own retry nor an enclosing
// [Do] repeats it. Given to Do itself, the option means one attempt.
func AtMostOnce(on bool) Option {
	return setting(func(p *policy) { p.AtMostOnce = on })
}

func duration(name string, d time.Duration, set func(*policy)) Option {
	if d < 0 {
		return invalid("%s(%v): want 0 or more", name, d)
	}
	return setting(set)
}

// within is false for NaN.
func within(f, low, high float64) bool { return f >= low && f <= high }
