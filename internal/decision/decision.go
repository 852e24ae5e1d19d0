// Package decision is the one retry decision, for every kind of call. It works on
// plain values and a given time: it has no transport, clock, lock or goroutine.
package decision

import "time"

const (
	// Once lostAfter attempts have failed, a call has outlasted any blip that plain
	// retries would ride out. The budget counts it as lost, even if it goes on.
	lostAfter = 3
	// A loop that waits less than minBackoff has no backoff to speak of.
	minBackoff = time.Millisecond
	// A caller whose schedule is longer than patientAfter has asked to wait.
	patientAfter = time.Second
	// askEvery is about how often a patient call asks the budget again.
	askEvery = 200 * time.Millisecond
)

// A question is one failure, with all that bears on it.
type question struct {
	policy  *Policy
	call    Call
	failure *Failure
	outage  *Outage
	budget  account
	now     time.Time
}

// Decide says what follows a failure, and returns the call's next state. It updates
// the target's to match.
func Decide(p *Policy, call Call, f *Failure, t Target, now time.Time) (Verdict, Call) {
	q := question{policy: p, call: call, failure: f, outage: t.Outage, budget: openAccount(p, t, now), now: now}
	c := &q.call
	if f.Retryable && !f.wasHeld() {
		q.takeNote()
	}
	v := q.answer()
	q.chargeBudget(v)
	if f.wasHeld() && v.Action != Hold {
		c.held += now.Sub(f.Ended) + v.Wait
	}
	switch {
	case v.Action == Hold:
		f.holdCause = v.Cause
	case v.Action == Retry && f.Pushback.Kind == Exactly:
		c.backoffs = 0
	case v.Action == Retry && !f.OthersRunning:
		c.backoffs++
	}
	return v, q.call
}

// Hedge reports whether a call may start another attempt beside those running,
// and spends the allowance if so. calls counts the target's hedged calls.
func Hedge(p *Policy, c *Call, interrupted error, t Target, a *Allowance, calls int64, now time.Time) bool {
	return interrupted == nil && c.Attempts < p.MaxAttempts && !c.ServerSaidStop && !now.Before(c.NotBefore) &&
		!openAccount(p, t, now).empty() && a.spend(calls, now)
}

// Refund closes the account of a call that was admitted and has now been answered.
func Refund(p *Policy, c *Call, t Target, now time.Time) {
	openAccount(p, t, now).refund(c.ticket)
	c.ticket = ticket{}
}

// takeNote records what outlasts this failure. What the server tells one hedge
// holds for the attempts after it.
func (q *question) takeNote() {
	c, f, o := &q.call, q.failure, q.outage
	switch until := f.Ended.Add(f.Pushback.Delay); {
	case f.Pushback.Kind == DoNotRetry:
		c.ServerSaidStop = true
	case f.Pushback.Kind != NoPushback && until.After(c.NotBefore):
		c.NotBefore = until
	}
	switch {
	case o == nil:
	case !o.Proxied && !f.OthersRunning:
		c.held += f.Ended.Sub(f.Started) // a dial that hung
	case o.Proxied && c.Admitted() && c.Attempts > 1:
		// Only a retry that the budget let through counts, or the free retries
		// after one outage could keep starting the next.
		o.confirmed = true
	}
}

func (q *question) answer() Verdict {
	p, c, f := q.policy, &q.call, q.failure
	switch {
	case f.Interrupted != nil:
		return stop(f.Interrupted)
	case !f.Retryable:
		return stop(nil)
	case p.MaxAttempts == Disabled:
		return stop(ErrDisabled)
	case f.Committed:
		return stop(ErrCommitted)
	case (p.AtMostOnce || f.Unrepeatable) && !f.Unsent:
		return stop(ErrMaybeSent)
	}
	if v, ok := q.awaitConnection(); ok {
		return v
	}

	next := q.nextAttempt()
	switch {
	case c.Attempts >= p.MaxAttempts:
		return stop(ErrMaxAttempts)
	case c.ServerSaidStop:
		return stop(ErrPushback)
	case c.NotBefore.Sub(q.now) > p.MaxPushback:
		return Verdict{Reason: ErrPushback, Cause: ByPushback}
	case next.Wait >= q.timeLeft():
		return Verdict{Reason: ErrDeadlineTooNear, Cause: next.Cause}
	case f.OthersRunning:
		return next
	case !f.wasHeld() && next.Wait < minBackoff && q.budget.exceededBy(c.Attempts):
		return stop(ErrBudgetExhausted)
	}
	if v, ok := q.awaitBackend(next); ok {
		return v
	}
	if !q.budget.admit(&c.ticket) {
		return q.awaitBudget()
	}
	return next
}

func stop(reason error) Verdict { return Verdict{Action: Stop, Reason: reason} }

// nextAttempt is the ordinary schedule: the backoff, or the server's delay.
func (q *question) nextAttempt() Verdict {
	b, f := q.policy.Backoff, q.failure
	var backoff time.Duration // none beside hedges, whose timer is already counting
	if f.Pushback.Kind != Exactly && !f.OthersRunning {
		backoff = max(0, b.delay(q.call.backoffs)-q.now.Sub(f.Ended))
	}
	asked := max(0, q.call.NotBefore.Sub(q.now))
	if asked > backoff || f.Pushback.Kind == Exactly {
		return Verdict{Action: Retry, Wait: b.stretch(asked, q.timeLeft()), Cause: ByPushback}
	}
	return Verdict{Action: Retry, Wait: backoff, Cause: ByBackoff}
}

// chargeBudget charges a call whose retry has failed.
func (q *question) chargeBudget(v Verdict) {
	c := &q.call
	failed := q.failure.Retryable || q.timeLeft() <= 0
	if q.budget.Budget == nil || !c.Admitted() || c.Attempts == 1 || !failed {
		return
	}
	usedItsAttempts := c.Attempts >= min(lostAfter, q.policy.MaxAttempts) || v.Cause == ByProxy
	// An outage is charged for early. A flaky server's calls are not, or at a high rate
	// those about to be saved would hold the whole reserve between them.
	if usedItsAttempts || v.Action == Stop || q.budget.allHaveFailed(c.ticket) {
		q.budget.charge(&c.ticket)
	}
	// A call that stops sooner, as on a short deadline, is lost to a mere blip too.
	if usedItsAttempts || v.Action == Stop && q.budget.outlastedBlip() {
		q.budget.lose(&c.ticket)
	}
}

func (q *question) timeLeft() time.Duration {
	if q.call.Deadline.IsZero() {
		return forever
	}
	return q.call.Deadline.Sub(q.now)
}
