package grpcretry

import (
	"context"

	"github.com/grpcretry/grpcretry/internal/target"
)

// Do retries fn as the interceptors retry a call, for database or other work.
// Return an [*UpstreamError] or [ErrRateLimited] to have a failure of your own retried.
//
// fn must pass on the context that it is given, and finish with it before it
// returns: a timeout ends that context, and with it any rows or body left unread.
//
// Do has no budget; [Retrier.Do] has. Neither waits for a server or hedges, and
// options for a method or for streams have no effect.
func Do(ctx context.Context, fn func(context.Context) error, opts ...Option) error {
	return do(ctx, fn, resolve(flatten(opts), ""), nil)
}

// Do is the package's [Do] under the Retrier's options, as changed by opts. All its
// calls share one budget, so give each dependency a Retrier of its own.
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
		f.Unrepeatable = inner.summary().ranAtMostOnceCall
		return f
	})
}
