package grpcretry

import (
	"context"
	"slices"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// EventKind says what an [Event] reports.
type EventKind int

const (
	// EventRetry comes before the wait for a retry.
	EventRetry EventKind = iota
	// EventResume comes before the wait to reopen a committed stream.
	EventResume
	// EventHedge comes as a hedge starts.
	EventHedge
	// EventEnd comes once, at the end of a call that had another event or whose
	// retryable failure was not retried.
	EventEnd
	// EventAvoid comes when the steer balancer begins to avoid a replica. Like
	// EventRestore, it goes to the observers of the call that noticed.
	EventAvoid
	// EventRestore comes when the steer balancer takes a replica back.
	EventRestore
)

// String returns "retry", "resume", "hedge", "end", "avoid" or "restore".
func (k EventKind) String() string {
	return enumName(k, "retry", "resume", "hedge", "end", "avoid", "restore")
}

// Cause says what set an [Event]'s delay.
type Cause int

const (
	// CauseNone goes with every kind but EventRetry and EventResume.
	CauseNone Cause = iota
	// CauseBackoff is the exponential schedule.
	CauseBackoff
	// CausePushback is a delay that the server asked for.
	CausePushback
	// CauseReconnect is a wait for the connection. It ends early if that becomes
	// ready, and the attempt that was not sent keeps its number.
	CauseReconnect
	// CauseNoBackend is a wait for a proxy to have a backend again. It ends early if
	// another call gets through, and is repeated if another takes the turn to look.
	CauseNoBackend
	// CauseBudget is the wait for a retry that the budget has refused for now. The call
	// asks again when the retry is due, and may skip it with no further event.
	CauseBudget
)

var causes = [...]Cause{
	decision.ByBackoff:    CauseBackoff,
	decision.ByPushback:   CausePushback,
	decision.ByConnection: CauseReconnect,
	decision.ByProxy:      CauseNoBackend,
	decision.ByBudget:     CauseBudget,
}

// String returns "none", "backoff", "pushback", "reconnect", "no_backend" or "budget".
func (c Cause) String() string {
	return enumName(c, "none", "backoff", "pushback", "reconnect", "no_backend", "budget")
}

// Event is what an observer hears. A call that ends on its first attempt, on
// its own merits, causes none.
type Event struct {
	Kind EventKind

	// Attempt is the one that failed or, for EventHedge, the one that starts.
	// For EventEnd only its Method is set.
	Attempt Attempt
	// Target is the connection's canonical target, or an HTTP request's host. It is empty under Do.
	Target string
	// StaticMethod is true if the call came from generated code or has a standard HTTP
	// method, so that its method is safe to use as a metric label.
	StaticMethod bool

	// Delay is the wait ahead or, for EventHedge, the hedging delay.
	Delay time.Duration
	Cause Cause
	// Failing is how long the call has been failing, for EventRetry and EventResume.
	Failing time.Duration

	// Replica is an address, for EventAvoid and EventRestore.
	Replica string
	// Symptom is "failing" or "hanging", for EventAvoid.
	Symptom string

	// The rest is for EventEnd.
	Attempts int           // all of them: the first, retries, resumptions and hedges
	Hedges   int           // how many of those were hedges
	Waited   time.Duration // with no attempt running
	Err      error         // the call's outcome
	Reason   error         // why a retryable failure was not retried, if that ended the call
}

// WithObserver calls observe for each [Event], with the call's context. The call
// waits for it, so before EventEnd it must not wait for the call, as a stream's
// Header does. It may run on any goroutine. Observers add up across scopes.
func WithObserver(observe func(context.Context, Event)) Option {
	if observe == nil {
		return invalid("WithObserver(nil): want a function")
	}
	return setting(func(p *policy) { p.observers = append(slices.Clip(p.observers), observe) })
}
