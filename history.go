package grpcretry

import (
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/roundtrip"
)

// history is what a call keeps in order to tell observers and loggers.
type history struct {
	eventful        bool // it has retried, resumed or hedged
	earlierAttempts int  // before the count last started over
	hedges          int
	waited          time.Duration
	reason          error // for giving up

	trouble *trouble // nil until a failure is retried, and again after an answer
}

// trouble is a run of failures with no answer between them.
type trouble struct {
	since  time.Time
	waited [len(causes)]time.Duration // by decision.Cause
}

// wait returns how long the call waited in t, which may be nil, and the main cause.
func (t *trouble) wait() (total time.Duration, main Cause) {
	if t == nil {
		return 0, CauseNone
	}
	var longest time.Duration
	for cause, waited := range t.waited {
		total += waited
		if waited > longest {
			longest, main = waited, causes[cause]
		}
	}
	return total, main
}

func (h *history) noteWait(d time.Duration, cause decision.Cause) {
	h.waited += d
	h.trouble.waited[cause] += d
}

func (c *call) totalAttempts() int { return c.history.earlierAttempts + c.state.Attempts }

// emit tells the call's observers and loggers.
func (c *call) emit(e Event) {
	if !c.policy.isObserved() {
		return
	}
	e.Attempt.Method, e.StaticMethod = c.method, c.opts.haveStaticMethod()
	if c.conn != nil {
		e.Target = c.conn.CanonicalTarget()
	}
	if c.host != nil {
		e.Attempt.Method, e.StaticMethod, e.Target = c.httpMethod, roundtrip.IsStandardMethod(c.httpMethod), c.host.name
	}
	e.Attempt.Err, e.Err = redacted(e.Attempt.Err), redacted(e.Err)
	if isForLoggers := e.Kind < 0; !isForLoggers {
		for _, observe := range c.policy.observers {
			observe(c.ctx, e)
		}
	}
	if e.Kind == EventEnd { // observers expect no cause with it
		_, e.Cause = c.history.trouble.wait()
	}
	c.policy.log(c.ctx, e)
}

func (c *call) emitRetry(kind EventKind, f *failure, v decision.Verdict) {
	h := &c.history
	h.eventful = true
	if h.trouble == nil {
		h.trouble = &trouble{since: f.Ended}
	}
	c.emit(Event{Kind: kind, Attempt: f.Attempt, Delay: v.Wait, Cause: causes[v.Cause], Failing: f.Ended.Sub(h.trouble.since)})
	if v.Cause == decision.ByBudget && len(c.policy.loggers) > 0 && c.target.NoteRefusal(c.method, f.Ended) {
		c.emit(Event{Kind: eventRetriesStopped, Attempt: f.Attempt})
	}
}

// emitAnswered ends any trouble. A stream may go on for days, so this cannot wait for its end.
func (c *call) emitAnswered() {
	if len(c.policy.loggers) > 0 {
		c.emitLongWait()
		if c.target != nil && c.target.NoteRecovery(c.method, c.started.Add(-logPeriod)) {
			c.emit(Event{Kind: eventRetriesStarted})
		}
	}
	c.history.trouble = nil
}

func (c *call) emitLongWait() {
	if waited, cause := c.history.trouble.wait(); waited > longWait {
		c.emit(Event{Kind: eventWaited, Attempts: c.totalAttempts(), Waited: waited, Cause: cause})
	}
}

// emitReplicaChanges passes on what the steer balancer noticed during this call.
func (c *call) emitReplicaChanges() {
	if c.route == nil {
		return
	}
	for _, change := range c.route.TakeChanges() {
		kind := EventAvoid
		if change.Symptom == "" {
			kind = EventRestore
		}
		c.emit(Event{Kind: kind, Replica: change.Replica, Symptom: change.Symptom})
	}
}

func (c *call) emitEnd(err error) {
	c.emitReplicaChanges()
	h := &c.history
	if !h.eventful && h.reason == nil {
		return
	}
	e := Event{Kind: EventEnd, Attempts: c.totalAttempts(), Hedges: h.hedges, Waited: h.waited, Err: err}
	if err != nil { // a stream that was Complete survives its failure
		e.Reason = h.reason
	}
	if e.Reason == nil || isCallersOwnDoing(e.Reason) { // else the warning that it gave up has the wait
		c.emitLongWait()
	}
	c.emit(e)
}
