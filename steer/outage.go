package steer

import (
	"math/rand/v2"
	"time"
)

const (
	// An outage must last this long, times a jitter of 1 to 2, to be more than a blip.
	shortOutage = 350 * time.Millisecond
	longOutage  = 1500 * time.Millisecond
	// It must also have too many strikes to be bad luck: 10 at the least of these
	// usual bad shares, and 270 at the greatest.
	minUsualShare, maxUsualShare = 0.2, 0.9

	// The pause between replacements, which is also jittered, triples each time.
	minReplacePause = 1500 * time.Millisecond
	maxReplacePause = 2 * time.Minute
	// forgetReplacements is how long without one it takes for the pause to start over.
	forgetReplacements = 10 * time.Minute
)

// An outage is a replica's run of faults that a new connection might cure, with no
// answer between them.
type outage struct {
	start, last time.Duration
	strikes     int64
	fault       fault         // of the last strike
	answered    time.Duration // the replica's last answer
	usualShare  float64       // its bad share then
}

func (o *outage) note(f fault, now, answered time.Duration, badShare float64) {
	if f.replaceAfter == 0 {
		return
	}
	if answered != o.answered {
		*o = outage{answered: answered, usualShare: badShare}
	}
	if o.strikes == 0 {
		o.start = now
	}
	o.strikes++
	o.last, o.fault = now, f
}

// lasting reports whether the outage goes on, and is neither a blip nor bad luck.
func (o *outage) lasting(answered time.Duration, jitter float64) bool {
	share := minUsualShare
	if o.fault.symptom == hanging {
		// With no healthy replica to compare with, the standard is its own past:
		// long polls are often late, and a run of them means little.
		share = min(max(o.usualShare, minUsualShare), maxUsualShare)
	}
	return answered == o.answered && o.last-o.start >= scale(o.fault.replaceAfter, jitter) && chance(o.strikes, share) < sickBelow
}

// A replacer decides when a pool replaces a connection.
type replacer struct {
	last, pause time.Duration
	jitter      float64 // keeps a fleet from dialling all at once
}

func newJitter() float64 { return 1 + rand.Float64() }

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

// allow reports whether to replace a connection now, and if so starts a pause.
func (p *replacer) allow(ready []readyReplica, now time.Duration) bool {
	if len(ready) == 0 || now-p.last < scale(p.pause, p.jitter) {
		return false
	}
	for _, r := range ready {
		if !r.outage.lasting(time.Duration(r.answered.Load()), p.jitter) {
			return false
		}
	}
	if now-p.last > forgetReplacements {
		p.pause = 0
	}
	*p = replacer{last: now, pause: min(max(3*p.pause, minReplacePause), maxReplacePause), jitter: newJitter()}
	return true
}
