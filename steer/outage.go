package steer

import (
	"math/rand/v2"
	"sync/atomic"
	"time"
)

const (
	// An outage must last this long, times a jitter of 1 to 2, to be more than a blip.
	shortOutage = 350 * time.Millisecond
	longOutage  = 1500 * time.Millisecond
	leastJitter = 1
	// It must also have this many strikes, or waiting attempts, to be more than bad luck.
	outageEvidence = 10

	// The pause between replacements, which is also jittered, triples each time.
	minReplacePause = 1500 * time.Millisecond
	maxReplacePause = 2 * time.Minute
	// forgetReplacements is how long without one it takes for the pause to start over.
	forgetReplacements = 10 * time.Minute
)

// An outage is the evidence that a connection has stopped answering, and any
// answer ends it. The evidence is either a run of strikes or, since a hang gives
// no strike before a deadline expires, unary attempts that wait in silence.
type outage struct {
	waiting     atomic.Int64 // unary attempts in flight
	silentSince atomic.Int64 // the last answer, or when waiting last rose from zero
	strikes     atomic.Int64

	// Guarded by pool.mu.
	firstStrike, lastStrike time.Duration
	replaceAfter            time.Duration // of the last strike's fault
}

func (o *outage) beginWait(now time.Duration) {
	if o.waiting.Add(1) == 1 {
		o.silentSince.Store(int64(now))
	}
}

func (o *outage) endWait() { o.waiting.Add(-1) }

func (o *outage) end(now time.Duration) {
	o.silentSince.Store(int64(now))
	if o.strikes.Load() > 0 {
		o.strikes.Store(0)
	}
}

func (o *outage) strikeLocked(f fault, now time.Duration) {
	if f.replaceAfter == 0 {
		return
	}
	if o.strikes.Add(1) == 1 {
		o.firstStrike = now
	}
	o.lastStrike = now
	o.replaceAfter = f.replaceAfter
}

// stalled reports whether many attempts are waiting, and none has been answered for long.
func (o *outage) stalled(now time.Duration, jitter float64) bool {
	return o.waiting.Load() >= outageEvidence && now-time.Duration(o.silentSince.Load()) >= scale(longOutage, jitter)
}

// lastingLocked reports whether the outage is neither a blip nor bad luck.
func (o *outage) lastingLocked(now time.Duration, jitter float64) bool {
	struck := o.strikes.Load() >= outageEvidence && o.lastStrike-o.firstStrike >= scale(o.replaceAfter, jitter)
	return struck || o.stalled(now, jitter)
}

// A replacer decides when a pool replaces a connection.
type replacer struct {
	last, pause time.Duration
	jitter      float64 // keeps a fleet from dialling all at once
}

func newJitter() float64 { return leastJitter + rand.Float64() }

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

// allowLocked reports whether to replace a connection now, and if so starts a pause.
func (p *replacer) allowLocked(ready []readyReplica, now time.Duration) bool {
	if len(ready) == 0 || now-p.last < scale(p.pause, p.jitter) {
		return false
	}
	for _, r := range ready {
		if !r.link.outage.lastingLocked(now, p.jitter) {
			return false
		}
	}
	if now-p.last > forgetReplacements {
		p.pause = 0
	}
	p.last = now
	p.pause = min(max(3*p.pause, minReplacePause), maxReplacePause)
	p.jitter = newJitter()
	return true
}
