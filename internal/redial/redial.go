// Package redial lets requests wait for an HTTP host that takes no connections.
// A gRPC connection redials by itself. net/http dials only for a request, so here
// the waiting requests take turns at it.
package redial

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/target"
)

// The pause between dials is a fifth of the outage so far, within these bounds.
const minPause, maxPause = 100 * time.Millisecond, 5 * time.Second

// Host is the state that requests to one host share. It is safe for concurrent use.
type Host struct {
	target.Target
	Name string

	down atomic.Bool
	turn chan struct{} // full while a request waits to dial next

	mu                   sync.Mutex
	downSince, lastTried time.Time
	waiting              int
	release              chan struct{} // closing it ends the Target's outage; nil if there is none
}

// NewHost returns a host that has never been reached.
func NewHost(name string) *Host { return &Host{Name: name, turn: make(chan struct{}, 1)} }

// IsDown reports whether the latest news of the host is a failed dial.
func (h *Host) IsDown() bool { return h.down.Load() }

// Connected records that the host took a connection from, or answered, an attempt
// begun at started. That ends its outage, unless the attempt is older.
func (h *Host) Connected(started time.Time) {
	h.Reached()
	if !h.down.Load() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !started.Before(h.downSince) {
		h.down.Store(false)
		h.releaseLocked()
	}
}

// Join counts a request among those that may wait, until it calls leave. A Target's
// outage keeps a goroutine, and a host has no Close, so the last to leave ends it.
// The window does not start over, since the host remembers when it went down.
func (h *Host) Join() (leave func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.waiting++
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.waiting--; h.waiting == 0 {
			h.releaseLocked()
		}
	}
}

func (h *Host) releaseLocked() {
	if h.release != nil {
		close(h.release)
		h.release = nil
	}
}

// DialFailed returns the outage met by an attempt begun at started, or nil if the
// policy has no wait for it. The request must have joined.
func (h *Host) DialFailed(p *decision.Policy, started time.Time) *target.Outage {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.down.Swap(true) || started.Sub(h.lastTried) > target.ForgetAfter {
		h.downSince = started
	}
	if h.lastTried = time.Now(); h.release == nil {
		h.release = make(chan struct{})
	}
	release := h.release
	return h.Unreachable(p, h.downSince, func(time.Duration) bool {
		<-release
		return true
	})
}

// AwaitTurn returns when the caller should dial, or ctx ends. However many
// requests wait, the host gets the dials of one.
func (h *Host) AwaitTurn(ctx context.Context) {
	select {
	case h.turn <- struct{}{}:
		defer func() { <-h.turn }()
	case <-ctx.Done():
		return
	}
	for pause := h.claimDial(); pause > 0; pause = h.claimDial() {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

// claimDial takes the next dial if it is due, and otherwise returns how long until it is.
func (h *Host) claimDial() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	pause := min(max(minPause, h.lastTried.Sub(h.downSince)/5), maxPause) - time.Since(h.lastTried)
	if pause <= 0 {
		h.lastTried = time.Now()
	}
	return pause
}
