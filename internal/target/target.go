// Package target keeps the state that calls to one connection or host share, and
// puts it before the decision under a lock. A call that succeeds at once takes none.
package target

import (
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/memo"
)

// Target is safe for concurrent use. The zero value is ready.
type Target struct {
	reached atomic.Bool // an attempt has been sent, if only to a proxy
	served  atomic.Bool // an attempt has succeeded
	proxied atomic.Bool // a proxy has said that it has no backend

	// State for a name begins with its first failure.
	methods  memo.Map[method]
	services memo.Map[outageSlot] // a proxy may have a backend for one and not another

	hedgedCalls atomic.Int64

	mu          sync.Mutex
	connection  outageSlot
	firstFailed time.Time // when the startup wait began
	hedges      decision.Allowance
}

type method struct {
	successes atomic.Int64
	budget    decision.Budget // guarded by Target.mu
}

// view returns what the decision needs of m, which may be nil.
func (m *method) view() decision.Target {
	if m == nil {
		return decision.Target{}
	}
	return decision.Target{Budget: &m.budget, Successes: m.successes.Load()}
}

func serviceOf(method string) string { return method[:strings.LastIndexByte(method, '/')+1] }

// set spares the cache line a write on every call.
func set(flag *atomic.Bool) {
	if !flag.Load() {
		flag.Store(true)
	}
}

// Reached records that an attempt was sent.
func (t *Target) Reached() { set(&t.reached) }

// Served records that a server gave a success to an attempt begun at started. That
// ends a proxy's outage, unless it is an older attempt that a stopping server finished.
func (t *Target) Served(name string, started time.Time) {
	set(&t.served)
	if !t.proxied.Load() {
		return
	}
	if slot := t.services.Find(serviceOf(name)); slot != nil {
		if o := slot.Load(); o != nil && o.over.Err() == nil && !started.Before(o.state.Start) {
			o.end()
		}
	}
}

// Credit gives the budget its due for a call that a server has answered.
func (t *Target) Credit(name string, p *decision.Policy, c *decision.Call) {
	m := t.methods.Find(name)
	if m != nil {
		m.successes.Add(1)
	}
	if c.Admitted() {
		t.mu.Lock()
		defer t.mu.Unlock()
		decision.Refund(p, c, m.view(), time.Now())
	}
}

// Decide is [decision.Decide] for a failure that is part of outage o, if not nil.
// A nil Target has no budget.
func (t *Target) Decide(name string, p *decision.Policy, c decision.Call, f *decision.Failure, o *Outage, now time.Time) (decision.Verdict, decision.Call) {
	if t == nil || !f.Retryable && !c.Admitted() {
		return decision.Decide(p, c, f, decision.Target{}, now)
	}
	m := t.methods.Get(name, func() *method { return new(method) })
	t.mu.Lock()
	defer t.mu.Unlock()
	view := m.view()
	if o != nil {
		o.state.Over, o.state.Waiting = o.over.Err() != nil, int(o.waiting.Load())
		view.Outage = &o.state
	}
	return decision.Decide(p, c, f, view, now)
}

// CountHedgedCall earns the hedge allowance its share of a call.
func (t *Target) CountHedgedCall() { t.hedgedCalls.Add(1) }

// Hedge is [decision.Hedge].
func (t *Target) Hedge(name string, p *decision.Policy, c *decision.Call, interrupted error) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return decision.Hedge(p, c, interrupted, t.methods.Find(name).view(), &t.hedges, t.hedgedCalls.Load(), time.Now())
}

// Lock holds up every call that takes the target's lock, so that a test can show
// that a success does not.
func (t *Target) Lock() (unlock func()) {
	t.mu.Lock()
	return t.mu.Unlock
}
