package target

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

const (
	// ForgetAfter is how long an outage lasts after the latest call that met it.
	ForgetAfter = time.Minute
	// An outage repeats one that a call met within repeatWithin. That is longer than
	// the default window, for which the call may have been held.
	repeatWithin = 15 * time.Second
)

// Outage is a time in which a connection, or a service behind a proxy, has no server.
type Outage struct {
	over    context.Context
	end     context.CancelFunc
	waiting atomic.Int32

	// Guarded by Target.mu, but for state.Start, which never changes.
	state   decision.Outage
	lastMet time.Time
}

// Over ends with the outage.
func (o *Outage) Over() context.Context { return o.over }

// Join counts a call among those waiting, until it calls leave.
func (o *Outage) Join() (leave func()) {
	o.waiting.Add(1)
	return func() { o.waiting.Add(-1) }
}

// An outageSlot holds the latest outage, or nil.
type outageSlot = atomic.Pointer[Outage]

// Unreachable returns the outage of a connection on which an attempt begun at
// started could not be sent, or nil if the policy has no wait for it.
//
// No call may be there to see the connection come back, so a new outage runs
// awaitReady on a goroutine of its own. That waits up to d, and reports success.
func (t *Target) Unreachable(p *decision.Policy, started time.Time, awaitReady func(d time.Duration) bool) *Outage {
	o, isNew := t.meet(&t.connection, p, decision.Outage{Start: started, Startup: !t.reached.Load()})
	if isNew {
		go func() {
			for left := ForgetAfter; left > 0 && !awaitReady(left); {
				t.mu.Lock()
				left = ForgetAfter - time.Since(o.lastMet)
				t.mu.Unlock()
			}
			o.end()
		}()
	}
	return o
}

// NoBackend returns the outage of a method whose proxy has no backend for it, or
// nil if the policy has no wait for it. [Target.Served] ends it.
func (t *Target) NoBackend(name string, p *decision.Policy, now time.Time) *Outage {
	set(&t.proxied)
	slot := t.services.Get(serviceOf(name), func() *outageSlot { return new(outageSlot) })
	o, _ := t.meet(slot, p, decision.Outage{Start: now, Startup: !t.served.Load(), Proxied: true})
	return o
}

// meet returns the outage in the slot, and begins one like fresh if there is none.
func (t *Target) meet(slot *outageSlot, p *decision.Policy, fresh decision.Outage) (o *Outage, isNew bool) {
	if fresh.Startup && p.StartupWait == 0 {
		return nil, false // a wrong address should fail fast
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if fresh.Startup {
		if t.firstFailed.IsZero() {
			t.firstFailed = fresh.Start
		}
		fresh.Start = t.firstFailed
	}
	o = slot.Load()
	if o != nil && time.Since(o.lastMet) < repeatWithin {
		fresh.Repeats = o.state.Repeats + 1
	}
	if isNew = o == nil || o.over.Err() != nil || time.Since(o.lastMet) > ForgetAfter || o.state.Startup != fresh.Startup; isNew {
		old := o
		o = &Outage{state: fresh}
		o.over, o.end = context.WithCancel(context.Background())
		if old != nil && old.over.Err() == nil && old.waiting.Load() > 0 {
			context.AfterFunc(o.over, old.end) // for the calls that still wait on it
		}
		slot.Store(o)
	}
	o.lastMet = time.Now()
	return o, isNew
}
