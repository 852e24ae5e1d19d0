package decision

import "time"

// flakyAfter outages in quick succession, a proxy is taken to be flaky.
const flakyAfter = 2

// awaitConnection holds a call that could not be sent. That costs it no attempt
// and no budget, since it put no load on anything.
func (q *question) awaitConnection() (Verdict, bool) {
	c, f := &q.call, q.failure
	if q.outage == nil || q.outage.Proxied || f.OthersRunning || c.ServerSaidStop || q.now.Before(c.NotBefore) {
		return Verdict{}, false
	}
	if f.holdCause == ByConnection {
		return Verdict{Action: Resend, Wait: q.releaseDelay(), Cause: ByConnection}, true
	}
	left := q.windowLeft(q.outage.Start)
	return Verdict{Action: Hold, Wait: left, Cause: ByConnection}, left > 0
}

// awaitBackend keeps a call's last attempt while a proxy says that it has no
// backend. A call that the budget refuses has no other, so it waits too.
func (q *question) awaitBackend(next Verdict) (Verdict, bool) {
	o, f := q.outage, q.failure
	switch {
	case o == nil || !o.Proxied:
		return Verdict{}, false
	case o.Over && f.wasHeld():
		// Another call has got through, so the budget has nothing to protect.
		next.Wait = max(next.Wait, q.releaseDelay())
		return next, true
	case !o.confirmed || f.holdCause == ByProxy:
		return Verdict{}, false
	case o.Repeats >= flakyAfter && o.Waiting == 0:
		// This is a rate limit or one bad backend, not a restart. With no other call to
		// release it, a caller that works in sequence would spend its life waiting.
		return Verdict{}, false
	}
	admitted := q.budget.admit(&q.call.ticket)
	if admitted && q.call.Attempts+1 < q.policy.MaxAttempts {
		return Verdict{}, false
	}
	wait := q.windowLeft(o.Start)
	if admitted { // a little early, so that its success can release the others
		wait -= spread(wait/10, forever)
	}
	wait = min(wait, q.timeLeft()/5*4) // the last attempt needs time too
	return Verdict{Action: Hold, Wait: wait, Cause: ByProxy}, wait > next.Wait
}

// awaitBudget ends a call that the budget has refused, unless its long schedule shows
// that the caller would rather wait. Then it sends nothing until it is admitted.
func (q *question) awaitBudget() Verdict {
	c := &q.call
	schedule := q.policy.Backoff.total(c.backoffs, q.policy.MaxAttempts-c.Attempts)
	waited := q.now.Sub(q.failure.Ended)
	patient := schedule > patientAfter && (q.failure.wasHeld() || q.timeLeft() > patientAfter)

	outageStart := q.budget.lowSince
	if q.outage != nil {
		outageStart = q.outage.Start
	}
	wait := askEvery/2 + spread(askEvery, forever)
	if !patient || wait >= min(schedule-waited, q.timeLeft(), q.windowLeft(outageStart)) {
		return stop(ErrBudgetExhausted)
	}
	return Verdict{Action: Hold, Wait: wait, Cause: ByBudget}
}

// releaseDelay spreads the calls that an outage held over half its length, so the
// server that has just started gets about three times its usual load.
func (q *question) releaseDelay() time.Duration {
	o := q.outage
	if !o.Over || o.Waiting <= 1 {
		return 0
	}
	width := q.now.Sub(o.Start) / 2
	width -= width / time.Duration(o.Waiting) // a few calls are no crowd
	return spread(min(width, q.windowLeft(q.now)), q.timeLeft())
}

// windowLeft is how much longer the call may wait in an outage that began at
// start. The outage gets one window, and so does the call over all its outages.
func (q *question) windowLeft(start time.Time) time.Duration {
	window := q.policy.ReconnectWait
	if q.outage != nil && q.outage.Startup {
		window = q.policy.StartupWait
	}
	return window - max(q.now.Sub(start), q.call.held+q.now.Sub(q.failure.Ended))
}
