// Package decision is the one retry decision, for every kind of call. It works on
// plain values and a given time: it has no transport, clock, lock or goroutine.
package decision

import "time"

const (
	// A loop that waits less than minBackoff has no backoff to speak of.
	minBackoff = time.Millisecond
	// maxSkipTime is the longest that a skipped retry is taken to last.
	maxSkipTime = time.Second
)

// A question is one failure, with all that bears on it.
type question struct {
	policy  *Policy
	call    Call
	failure *Failure
	budget  *Budget // nil for none
	doubt   *Doubt
	outage  *Outage // nil for none
	now     time.Time
}

// Decide says what follows a failure, and returns the call's next state. It records
// the failure in the shared budget and outage. After a Hold, ask again with the same f.
func Decide(p *Policy, call Call, f *Failure, s Shared, now time.Time) (Verdict, Call) {
	q := question{policy: p, call: call, failure: f, budget: s.Budget, doubt: s.Doubt, outage: s.Outage, now: now}
	if q.budget != nil {
		q.budget.update(p.Budget, s.Answers, now)
	}
	if !f.noted {
		f.noted = true
		q.noteOutage()
		q.noteFailure()
	}
	v := q.answer()
	if v.Action == Stop && f.MayBeRunning && f.Interrupted == nil {
		v.Reason = ErrMaybeSent
	}
	q.countIfFailed(v)

	if v.Action == Hold {
		f.heldBy = v.Cause
	} else if f.heldBy == ByConnection || f.heldBy == ByProxy {
		q.call.waited += now.Sub(f.Ended) + v.Wait
	}
	return v, q.call
}

// noteFailure records what outlasts a new failure. What the server tells one hedge
// holds for the attempts after it.
func (q *question) noteFailure() {
	c, f := &q.call, q.failure
	if !f.Retryable {
		return
	}
	c.Failing = true
	if q.budget != nil {
		q.budget.noteFailedAttempt(f.Started)
	}
	switch until := f.Ended.Add(f.Pushback.Delay); {
	case f.Pushback.Kind == DoNotRetry:
		c.ServerSaidStop = true
	case f.Pushback.Kind != NoPushback && until.After(c.NotBefore):
		c.NotBefore = until
	}
	if f.Pushback.AlreadyRetried {
		if q.anotherReplicaMayAnswer() {
			c.lastChance = c.Attempts + 1
		}
		c.AlreadyRetried = true
	}
}

// anotherReplicaMayAnswer reports whether a failure that was already retried further down
// may lie with one replica. If the method's calls have gone well, that is worth one attempt.
// If others are being answered even now, it is worth as many as any other failure.
func (q *question) anotherReplicaMayAnswer() bool {
	b := q.budget
	if b == nil {
		return false
	}
	othersAreAnswered := b.lastAnswer.After(q.failure.Started) && b.score < maxPenalty
	return othersAreAnswered || b.isZero() && !q.call.AlreadyRetried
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
	case f.IsUnsafeToRepeat(p):
		return stop(ErrMaybeSent)
	}
	if v, ok := q.awaitConnection(); ok {
		return v
	}
	if f.heldBy == ByBudget { // and now its retry is due
		if q.admit() {
			return Verdict{Action: Retry, Cause: ByBudget}
		}
		c.skipped++
		f.retrySkipped = true
	}

	switch {
	case c.AlreadyRetried && !c.ServerSaidStop && (c.Attempts >= c.lastChance || !c.HasAttemptsLeft(p)):
		return stop(ErrAlreadyRetried)
	case !c.HasAttemptsLeft(p):
		if v, ok := q.awaitBackend(); ok {
			return v
		}
		return q.stopAtEndOfSchedule(ErrMaxAttempts)
	case c.ServerSaidStop || q.askedWait() > p.MaxPushback:
		return stop(ErrPushback)
	}
	return q.followSchedule()
}

func stop(reason error) Verdict { return Verdict{Action: Stop, Reason: reason} }

// followSchedule waits for the next retry. A call that the budget refuses waits just
// as long: the server may be back by then, and a pool of workers must not race through
// its queue.
func (q *question) followSchedule() Verdict {
	c, f := &q.call, q.failure
	next := q.nextRetry()
	switch {
	case next.Wait >= q.timeLeft():
		return q.stopAtEndOfSchedule(ErrDeadlineTooNear)
	case f.OthersRunning:
		return next
	case q.isRunaway(next):
		return stop(ErrBudgetExhausted)
	}

	c.backoffs++
	if f.Pushback.Kind == Exactly {
		c.backoffs = 0
	}
	if !q.admit() {
		// The retry would have taken time too, and other calls' answers need as long to come.
		skipTime := min(f.Ended.Sub(f.Started), maxSkipTime, (q.timeLeft()-next.Wait)/2)
		return Verdict{Action: Hold, Wait: next.Wait + skipTime, Cause: ByBudget}
	}
	return next
}

// stopAtEndOfSchedule gives the reason, unless it was the budget that left the failure unretried.
func (q *question) stopAtEndOfSchedule(reason error) Verdict {
	if q.failure.retrySkipped {
		return stop(ErrBudgetExhausted)
	}
	return stop(reason)
}

// isRunaway reports whether the call has retried many times with no backoff to speak of.
func (q *question) isRunaway(next Verdict) bool {
	p, c := q.policy, &q.call
	isOnlyJitter := next.Cause == ByBackoff && p.Backoff.base(c.backoffs) >= float64(minBackoff)
	return next.Wait < minBackoff && !isOnlyJitter && q.hasBudget() && float64(c.used()) > max(p.Budget.Reserve, maxPenalty)
}

// nextRetry is the ordinary schedule: the backoff, or the server's delay.
func (q *question) nextRetry() Verdict {
	b, f := q.policy.Backoff, q.failure
	var backoff time.Duration // none beside hedges, whose timer is already counting
	if f.Pushback.Kind != Exactly && !f.OthersRunning {
		backoff = b.delay(q.call.backoffs)
	}
	asked := q.askedWait()
	if f.retrySkipped { // which would have been told to wait as long again
		asked = f.Pushback.Delay
	}
	if asked > backoff || f.Pushback.Kind == Exactly {
		return Verdict{Action: Retry, Wait: b.stretch(asked, q.timeLeft()), Cause: ByPushback}
	}
	return Verdict{Action: Retry, Wait: backoff, Cause: ByBackoff}
}

func (q *question) hasBudget() bool { return q.budget != nil && !q.policy.NoBudget }

// admit reports whether the call may retry. Once it may, it keeps all its attempts,
// so a burst of any size rides out a blip.
func (q *question) admit() bool {
	c, terms := &q.call, q.policy.Budget
	// A user's test should see every attempt, unless it asks for a small budget.
	isAmongFirst := c.Ordinal > 0 && float64(c.Ordinal) <= FirstCalls*terms.Reserve/DefaultTerms.Reserve
	c.admitted = c.admitted || !q.hasBudget() || isAmongFirst || q.budget.admit(terms)
	return c.admitted
}

// countIfFailed gives the budget its one observation of a call that retries have not saved.
func (q *question) countIfFailed(v Verdict) {
	c, f := &q.call, q.failure
	if q.budget == nil || !c.Failing || c.counted || f.Answered || f.OthersRunning {
		return
	}
	if v.Action == Stop || c.used() >= min(countedAfter, q.policy.MaxAttempts) && v.Cause != ByConnection {
		c.counted = true
		q.budget.countFailedCall(c.Attempts - 1)
	}
}

// askedWait is what is left of the delay that the server asked for.
func (q *question) askedWait() time.Duration { return max(0, q.call.NotBefore.Sub(q.now)) }

func (q *question) timeLeft() time.Duration {
	if q.call.Deadline.IsZero() {
		return forever
	}
	return q.call.Deadline.Sub(q.now)
}
