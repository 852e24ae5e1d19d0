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
	ErrAlreadyRetried  = errors.New("already retried further down")
	ErrMaybeSent       = errors.New("call may have run, and must not be repeated")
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
	Budget        Terms
	NoBudget      bool // calls count towards the score, but are never refused
}

// Call is what the decision remembers from one failure of a call to the next.
type Call struct {
	Deadline time.Time // zero for none
	Attempts int       // started, since the count last started over
	Ordinal  int       // from 1 among its connection's [FirstCalls], or else 0
	Failing  bool      // it has had a retryable failure, and no success since

	// What servers have said.
	ServerSaidStop bool
	AlreadyRetried bool
	NotBefore      time.Time // no attempt may come sooner

	backoffs   int // waits since the backoff last started over
	skipped    int // retries that the budget refused
	free       int // attempts made in a wait for a proxy's backend
	releases   int // times that an outage has ended while it waited
	lastChance int // the last attempt allowed after AlreadyRetried

	admitted  bool // the budget has allowed it to retry
	counted   bool // the budget has counted it as failed
	hasWorked bool // it is a stream that has started over

	firstOutage *Outage       // behind a proxy
	waited      time.Duration // for a server, out of the call's one window
}

// used is how much of the attempt limit is gone.
func (c *Call) used() int { return c.Attempts + c.skipped - c.free }

// HasAttemptsLeft reports whether the call is under its attempt limit.
func (c *Call) HasAttemptsLeft(p *Policy) bool { return c.used() < p.MaxAttempts }

// StartOver makes the attempt in progress count as the first, for a stream that
// has shown that its server works. The budget never refuses such a stream.
func (c *Call) StartOver() {
	*c = Call{Deadline: c.Deadline, Attempts: 1, admitted: true, hasWorked: true}
}

// Failure is what is known about a failed attempt.
type Failure struct {
	Started, Ended time.Time

	Interrupted error // why the caller can wait no longer, if it cannot
	Retryable   bool
	Answered    bool // the server is at work, and refused the request for good
	Pushback    Pushback

	Unsent        bool // provably never left the client
	Unrepeatable  bool // at most once, whatever the policy says
	MayBeRunning  bool // an earlier attempt may still be at work, and be why this one was refused
	Committed     bool // cannot be sent again
	OthersRunning bool // hedges of the call may yet succeed

	noted        bool  // in the call, the budget and the outage
	heldBy       Cause // of the latest Hold, if there was one
	retrySkipped bool  // by the budget
}

// IsUnsafeToRepeat reports whether the attempt may have run, and must not run twice.
func (f *Failure) IsUnsafeToRepeat(p *Policy) bool {
	return (p.AtMostOnce || f.Unrepeatable) && !f.Unsent
}

// Pushback is what the server said about retrying.
type Pushback struct {
	Kind           PushbackKind
	Delay          time.Duration
	AlreadyRetried bool // the server has given up on a server of its own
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

// Shared is the state that the call shares with others. Whoever asks for a
// decision must keep other calls away from it meanwhile.
type Shared struct {
	Budget  *Budget // nil for none
	Doubt   *Doubt  // the method's; nil only if Outage is
	Answers int64   // to the method's calls, since Budget was made
	Outage  *Outage // the one that the failure is part of, or nil
}

// Action is what a call does next.
type Action int

// The actions.
const (
	Stop   Action = iota
	Retry         // wait, then make the next attempt
	Resend        // wait, then make the same attempt again: it never left
	Hold          // wait, then ask again about the same failure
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
	Cause  Cause // of the wait
	Reason error // with Stop, nil if the failure was not retryable
}

// AwaitsServer reports whether v is a wait that ends early if the outage does.
func (v Verdict) AwaitsServer() bool {
	return v.Action == Hold && (v.Cause == ByConnection || v.Cause == ByProxy)
}
