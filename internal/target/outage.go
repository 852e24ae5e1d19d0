package target

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// forgetAfter is how long an outage lasts after the latest call that met it.
const forgetAfter = time.Minute

// Outage is a [decision.Outage] that calls can wait on, and end without a lock.
type Outage struct {
	over    context.Context
	cancel  context.CancelFunc
	ended   atomic.Pointer[time.Time] // nil while it lasts
	waiting atomic.Int32

	state decision.Outage // guarded by Target.mu, but for Start, which never changes
}

// Over ends with the outage.
func (o *Outage) Over() context.Context { return o.over }

// Join counts a call among those waiting, until it calls leave.
func (o *Outage) Join() (leave func()) {
	o.waiting.Add(1)
	return func() { o.waiting.Add(-1) }
}

func (o *Outage) end() {
	o.ended.CompareAndSwap(nil, new(time.Now()))
	o.cancel()
}

func (o *Outage) lasts() bool { return o != nil && o.ended.Load() == nil }

// endBy ends o, which may be nil, since an attempt begun at started got through. An
// attempt older than the outage shows nothing: a stopping server still finishes its calls.
func (o *Outage) endBy(started time.Time) {
	if o.lasts() && !started.Before(o.state.Start) {
		o.end()
	}
}

// coversLocked reports whether o, which may be nil, explains the failure of an
// attempt begun at started.
func (o *Outage) coversLocked(started time.Time) bool {
	if o == nil {
		return false
	}
	if ended := o.ended.Load(); ended != nil {
		return started.Before(*ended)
	}
	return o.untilForgottenLocked() > 0
}

func (o *Outage) untilForgottenLocked() time.Duration {
	if o.waiting.Load() > 0 {
		return forgetAfter
	}
	return forgetAfter - time.Since(o.state.LastMet)
}

// An outageSlot holds the latest outage, or nil.
type outageSlot = atomic.Pointer[Outage]

// Reconnecting returns the outage of a gRPC connection on which f could not be sent,
// or nil if the policy has no wait for it.
//
// No call may be there to see the connection come back, so a new outage runs
// awaitReady on a goroutine of its own. That waits up to d, and reports success.
func (t *Target) Reconnecting(p *decision.Policy, f *decision.Failure, awaitReady func(d time.Duration) bool) *Outage {
	o, isNew := t.meet(&t.connection, p, f, decision.Outage{Kind: decision.Reconnecting, Start: f.Started, Startup: !t.reached.Load()})
	if isNew {
		go func() {
			for left := forgetAfter; left > 0 && !awaitReady(left); {
				t.mu.Lock()
				left = o.untilForgottenLocked()
				t.mu.Unlock()
			}
			o.end()
		}()
	}
	return o
}

// Unreachable is [Target.Reconnecting] for an HTTP host. [Target.NoteConnected] ends it.
func (t *Target) Unreachable(p *decision.Policy, f *decision.Failure) *Outage {
	o, _ := t.meet(&t.connection, p, f, decision.Outage{Kind: decision.Unreachable, Start: f.Started, Startup: !t.reached.Load()})
	return o
}

// NoBackend is [Target.Reconnecting] for a method whose proxy has no backend for it.
// [Target.NoteServed] ends it.
func (t *Target) NoBackend(method string, p *decision.Policy, f *decision.Failure) *Outage {
	set(&t.proxied)
	slot := t.services.Get(serviceOf(method), func() *outageSlot { return new(outageSlot) })
	o, _ := t.meet(slot, p, f, decision.Outage{Kind: decision.NoBackend, Start: f.Ended, Startup: !t.served.Load()})
	return o
}

func serviceOf(method string) string { return method[:strings.LastIndexByte(method, '/')+1] }

// meet returns the outage that f is part of, and begins one like fresh if there is none.
func (t *Target) meet(slot *outageSlot, p *decision.Policy, f *decision.Failure, fresh decision.Outage) (o *Outage, isNew bool) {
	if fresh.Startup && p.StartupWait == 0 {
		return nil, false // a wrong address should fail fast
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	o = slot.Load()
	isNew = !o.coversLocked(f.Started)
	if isNew {
		if o != nil {
			o.end()
		}
		if fresh.Startup { // a target gets one such window
			if t.firstFailed.IsZero() {
				t.firstFailed = fresh.Start
			}
			fresh.Start = t.firstFailed
		}
		o = &Outage{state: fresh}
		o.over, o.cancel = context.WithCancel(context.Background())
		slot.Store(o)
	}
	o.state.LastMet = time.Now()
	return o, isNew
}

// NoteReached records that an attempt was sent, if only to a proxy.
func (t *Target) NoteReached() { set(&t.reached) }

// NoteConnected records that an HTTP host took a connection from, or answered, an attempt
// begun at started.
func (t *Target) NoteConnected(started time.Time) {
	t.NoteReached()
	t.connection.Load().endBy(started)
}

// NoteServed records that the server itself, and not a proxy, answered an attempt begun at started.
func (t *Target) NoteServed(method string, started time.Time) {
	set(&t.served)
	if !t.proxied.Load() {
		return
	}
	if slot := t.services.Find(serviceOf(method)); slot != nil {
		slot.Load().endBy(started)
	}
}

// set spares the cache line a write on every call.
func set(flag *atomic.Bool) {
	if !flag.Load() {
		flag.Store(true)
	}
}
