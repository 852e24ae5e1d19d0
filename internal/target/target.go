// Package target keeps the state that calls to one connection or host share, and
// puts it before the decision under a lock. A call that succeeds at once takes none.
package target

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/memo"
)

// Target is safe for concurrent use. The zero value is ready.
type Target struct {
	reached atomic.Bool // an attempt has been sent, if only to a proxy
	served  atomic.Bool // the server has answered an attempt
	proxied atomic.Bool // a proxy has said that it has no backend

	firstCalls  atomic.Int32              // counted only as far as decision.FirstCalls
	firstCall   atomic.Pointer[time.Time] // when it began
	hedgedCalls atomic.Int64

	// State for a name begins with its first failure.
	methods    memo.Map[method]
	services   memo.Map[outageSlot] // a proxy may have a backend for one and not another
	connection outageSlot

	mu          sync.Mutex
	firstFailed time.Time // when the startup wait began
	hedges      decision.Allowance
}

type method struct {
	answers atomic.Int64
	refusal atomic.Pointer[refusal] // the latest, until the method has recovered
	budget  decision.Budget         // guarded by Target.mu
	doubt   decision.Doubt          // likewise
}

type refusal struct {
	at      time.Time
	answers int64 // the method's count at the time
}

// A method is taken to be well again only after so many answers.
const recoveredAfter = 3

// view returns what the decision needs of m, which may be nil.
func (m *method) view() decision.Shared {
	if m == nil {
		return decision.Shared{}
	}
	return decision.Shared{Budget: &m.budget, Doubt: &m.doubt, Answers: m.answers.Load()}
}

// Ordinal returns [decision.Call.Ordinal] for a call that begins now.
func (t *Target) Ordinal(now time.Time) int {
	if t.firstCalls.Load() >= decision.FirstCalls {
		return 0
	}
	t.firstCall.CompareAndSwap(nil, new(now))
	ordinal := int(t.firstCalls.Add(1))
	if ordinal > decision.FirstCalls || now.Sub(*t.firstCall.Load()) > decision.FirstCallsTime {
		return 0
	}
	return ordinal
}

// CountAnswer tells a method's budget of a call that a server has answered.
func (t *Target) CountAnswer(name string) {
	if m := t.methods.Find(name); m != nil {
		m.answers.Add(1)
	}
}

// NoteRefusal records that a method's budget refused a retry, and reports whether
// that is the first since the method was well.
func (t *Target) NoteRefusal(name string, now time.Time) (isFirst bool) {
	m := t.methods.Find(name)
	return m != nil && m.refusal.Swap(&refusal{now, m.answers.Load()}) == nil
}

// NoteRecovery reports, once for each run of refusals, that the method is being answered
// and has had no retry refused since the given time.
func (t *Target) NoteRecovery(name string, since time.Time) bool {
	m := t.methods.Find(name)
	if m == nil {
		return false
	}
	latest := m.refusal.Load()
	return latest != nil && latest.at.Before(since) && m.answers.Load()-latest.answers >= recoveredAfter && m.refusal.CompareAndSwap(latest, nil)
}

// Decide is [decision.Decide] for a failure that is part of outage o, if not nil.
// A nil Target has no budget.
func (t *Target) Decide(name string, p *decision.Policy, c decision.Call, f *decision.Failure, o *Outage, now time.Time) (decision.Verdict, decision.Call) {
	if t == nil || !f.Retryable && !c.Failing { // nothing that calls share bears on it
		return decision.Decide(p, c, f, decision.Shared{}, now)
	}
	m := t.methods.Get(name, func() *method { return new(method) })
	t.mu.Lock()
	defer t.mu.Unlock()
	view := m.view()
	if o != nil {
		o.state.Over, o.state.Waiting = !o.lasts(), int(o.waiting.Load())
		view.Outage = &o.state
	}
	return decision.Decide(p, c, f, view, now)
}

// CountHedgedCall earns the hedge allowance its share of a call.
func (t *Target) CountHedgedCall() { t.hedgedCalls.Add(1) }

// Hedge is [decision.Hedge].
func (t *Target) Hedge(name string, p *decision.Policy, c *decision.Call) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return decision.Hedge(p, c, t.methods.Find(name).view(), &t.hedges, t.hedgedCalls.Load(), time.Now())
}
