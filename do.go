package grpcretry

import (
	"context"

	"github.com/grpcretry/grpcretry/internal/target"
)

// Do calls fn, and retries it as the interceptors retry a call. Use it for database
// queries and other work that is safe to repeat. It retries the errors that [Classify]
// calls retryable, so fn can ask for a retry with an [*UpstreamError] or [ErrRateLimited].
//
// fn must pass on the context that it is given, and finish with it before it
// returns. A timeout ends that context, and with it any rows or body left unread.
//
// If fn makes calls through this package, Do takes them into account, whatever error
// fn returns. It does not retry after a call that was given up on ([ErrAlreadyRetried])
// or whose server forbade a retry ([ErrPushback]). Nor does it once an [AtMostOnce] call,
// or an HTTP request such as a POST, may have run ([ErrMaybeSent]). If a call's server
// asked for a delay, Do waits at least that long.
//
// Do has no retry budget; use [Retrier.Do] for one. Neither waits for a restarting server
// or hedges, and options for a method or for streams have no effect.
func Do(ctx context.Context, fn func(context.Context) error, opts ...Option) error {
	return do(ctx, fn, resolve(flatten(opts), ""), nil)
}

// Do is like the package's [Do], but uses the Retrier's options and then opts. All its
// calls share one retry budget, so give each dependency a Retrier of its own.
func (r *Retrier) Do(ctx context.Context, fn func(context.Context) error, opts ...Option) error {
	return do(ctx, fn, r.policyFor("").with(refuseBudget(matching(nil, flatten(opts), ""))), &r.doTarget)
}

func do(ctx context.Context, fn func(context.Context) error, p *policy, t *target.Target) error {
	if fn == nil {
		return misuse("Do(nil): want a function")
	}
	c := call{ctx: ctx, policy: p, target: t}
	return c.run(func() *failure {
		inner := &innerCalls{Context: c.ctx}
		ctx, timeout := timeAttempt(inner, p.attemptTimeout)
		timedOut, err := timeout.stop(fn(ctx))
		if err == nil {
			return nil
		}
		f := &failure{Attempt: Attempt{Number: c.state.Attempts, Err: err}, timedOut: timedOut}
		record := inner.snapshot()
		f.Unrepeatable = record.mayHaveWritten()
		c.state.ServerSaidStop = record.wasToldToStop()
		c.state.NotBefore = record.notBefore
		// As pushback, this would earn one more attempt, but Do has no other replica to try.
		c.state.AlreadyRetried = record.gaveUp()
		return f
	})
}
