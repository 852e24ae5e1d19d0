package decision

import (
	"errors"
	"time"
)

// Reasons for not retrying a retryable failure.
var (
	ErrMaxAttempts     = errors.New("attempt limit reached")
	ErrBudgetExhausted = errors.New("retry budget exhausted")
	ErrDeadlineTooNear = errors.New("deadline too near to retry")
	ErrPushback        = errors.New("server asked for no retry, or too long a wait")
	ErrMaybeSent       = errors.New("at-most-once call may have been sent")
	ErrDisabled        = errors.New("retries disabled")
	ErrCommitted       = errors.New("stream committed")
)

// Disabled is the MaxAttempts of a policy that neither retries nor waits.
const Disabled = 0

// Policy holds the settings that bear on the decision.
type Policy struct {
	MaxAttempts   int
	AtMostOnce    bool
	Backoff       Backoff
	MaxPushback   time.Duration
	ReconnectWait time.Duration
	StartupWait   time.Duration
	Budget        *Terms // nil for none
}

// Call is what the decision remembers from one failure of a call to the next.
type Call struct {
	Deadline time.Time // zero for none
	Attempts int       // started, since the count last started over

	ServerSaidStop bool
	NotBefore      time.Time // the server asked for no attempt sooner

	backoffs int           // waits since the backoff last started over
	held     time.Duration // spent waiting for a server, out of the call's one window
	ticket   ticket
}

// Admitted reports whether the call has an account to close with [Refund].
func (c *Call) Admitted() bool { return c.ticket.admitted }

// StartOver makes the attempt in progress count as the first, for a stream that
// has shown that its server works. Such a stream needs no new admission.
func (c *Call) StartOver() {
	*c = Call{Deadline: c.Deadline, Attempts: 1, ticket: ticket{admitted: true}}
}

// Failure is what is known about a failed attempt.
type Failure struct {
	Started, Ended time.Time

	Interrupted error // why the caller can wait no longer, if it cannot
	Retryable   bool
	Pushback    Pushback

	Unsent        bool // provably never left the client
	Unrepeatable  bool // at most once, whatever the policy says
	Committed     bool // cannot be sent again
	OthersRunning bool // hedges of the call may yet succeed

	holdCause Cause // of the latest Hold, if there was one
}

func (f *Failure) wasHeld() bool { return f.holdCause != NoCause }

// Pushback is what the server said about retrying.
type Pushback struct {
	Kind  PushbackKind
	Delay time.Duration
}

// PushbackKind says how a server's delay bears on the backoff.
type PushbackKind int

// The kinds of pushback.
const (
	NoPushback PushbackKind = iota
	AtLeast                 // the backoff goes on growing beneath the delay
	Exactly                 // the delay replaces the backoff, which starts over
	DoNotRetry
)

// Target is the state that the call shares with others. Whoever asks for a
// decision must keep other calls away from it meanwhile.
type Target struct {
	Budget    *Budget // nil for none
	Successes int64   // of the method, since Budget was made
	Outage    *Outage // the one that the failure is part of, or nil
}

// Outage is a time with no server to answer.
type Outage struct {
	Start   time.Time
	Proxied bool // a proxy answers in the server's place, so attempts may have run
	Startup bool // the target has never worked
	Repeats int  // how many outages in a row came just before this one
	Over    bool
	Waiting int // calls that have met it and are waiting to try again

	confirmed bool // a retry has met it too
}

// Action is what a call does next.
type Action int

// The actions.
const (
	Stop   Action = iota
	Retry         // wait, then make the next attempt
	Resend        // wait, then make the same attempt again: it never left
	Hold          // wait, no longer than the outage lasts, then ask again about the same failure
)

// Cause says what set a wait.
type Cause int

// The causes.
const (
	NoCause Cause = iota
	ByBackoff
	ByPushback
	ByConnection
	ByProxy
	ByBudget
)

// Verdict is the decision on one failure.
type Verdict struct {
	Action Action
	Wait   time.Duration
	Cause  Cause // with Stop, ByPushback if only the server's delay stood in the way
	Reason error // with Stop, nil if the failure was not retryable
}
