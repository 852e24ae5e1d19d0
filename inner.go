package grpcretry

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// failureMemory is how long a failed call is taken to be the reason that its handler
// fails. A watch may shrug off a failure, and end an hour later for another reason.
const failureMemory = 10 * time.Second

// innerCalls is the context of a handler or of an attempt of Do. It keeps a record of
// the calls made on it, which says whether the whole may be tried again. The returned
// error cannot say that: it may be flattened to text, or come from a later step.
type innerCalls struct {
	context.Context

	mu     sync.Mutex
	record callRecord
}

// A callRecord is what the inner calls have done so far. A write is a call that must
// not be repeated: one under AtMostOnce, or an HTTP request that is not idempotent.
type callRecord struct {
	writes       int       // that have begun, less those that proved never to have run
	toldToStopAt time.Time // when a server last forbade any retry
	gaveUpAt     time.Time // when a call was last given up on, here or further down
	notBefore    time.Time // the end of the longest delay that a server asked for
}

func (r callRecord) mayHaveWritten() bool { return r.writes > 0 }
func (r callRecord) wasToldToStop() bool  { return time.Since(r.toldToStopAt) < failureMemory }
func (r callRecord) gaveUp() bool         { return time.Since(r.gaveUpAt) < failureMemory }

type innerCallsKey struct{}

func (in *innerCalls) Value(key any) any {
	if key == (innerCallsKey{}) {
		return in
	}
	return in.Context.Value(key)
}

// enclosing returns the innermost handler or Do around ctx, or nil.
func enclosing(ctx context.Context) *innerCalls {
	in, _ := ctx.Value(innerCallsKey{}).(*innerCalls)
	return in
}

// snapshot returns a copy of the record, since calls may outlive their handler.
func (in *innerCalls) snapshot() callRecord {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.record
}

// update changes the record of in, which may be nil, and of all that enclose it.
func (in *innerCalls) update(change func(*callRecord)) {
	for ; in != nil; in = enclosing(in.Context) {
		in.mu.Lock()
		change(&in.record)
		in.mu.Unlock()
	}
}

func (c *call) isWrite() bool { return c.policy.AtMostOnce || c.isHTTPWrite }

// recordStart counts a write before it is sent, because its handler may not wait for it.
func (c *call) recordStart() {
	if c.isWrite() {
		enclosing(c.ctx).update(func(r *callRecord) { r.writes++ })
	}
}

// recordFailure records a call that ends on f.
func (c *call) recordFailure(f *failure, v decision.Verdict) {
	in := enclosing(c.ctx)
	if in == nil {
		return
	}
	// Pushback counts even with a terminal code, which the handler may turn into a retryable one.
	said, now := pushbackOf(f.Attempt), time.Now()
	in.update(func(r *callRecord) {
		// The last attempt speaks for all, since a write that may have run is not retried.
		if c.isWrite() && !f.IsUnsafeToRepeat(&c.policy.Policy) {
			r.writes--
		}
		if said.Kind == decision.DoNotRetry || c.state.ServerSaidStop {
			r.toldToStopAt = now
		}
		if said.AlreadyRetried || c.usedItsRetries(f, v) {
			r.gaveUpAt = now
		}
		if c.state.NotBefore.After(r.notBefore) {
			r.notBefore = c.state.NotBefore
		}
	})
}

// usedItsRetries reports whether a call that ends on f was retried in vain, or would
// have been but for the budget. Retrying any other call is left to the handler's caller.
func (c *call) usedItsRetries(f *failure, v decision.Verdict) bool {
	switch {
	case v.Reason == nil || f.Committed:
		return false // no retry was due for this failure
	case errors.Is(v.Reason, context.Canceled) || errors.Is(v.Reason, ErrConnClosed):
		return false // the program's own doing, as when it shuts down
	}
	return c.state.Attempts > 1 || errors.Is(v.Reason, ErrBudgetExhausted)
}
