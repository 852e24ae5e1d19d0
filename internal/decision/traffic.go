package decision

import (
	"math"
	"time"
)

// traffic follows a counter that is only read now and then, so that the calls it
// counts need neither a lock nor a clock.
type traffic struct {
	counted   int64
	updated   time.Time
	perSecond float64 // over about the last second
}

// advance returns the events and the time since it was last called.
func (t *traffic) advance(total int64, now time.Time) (events float64, elapsed time.Duration) {
	events = float64(total - t.counted)
	if !t.updated.IsZero() {
		elapsed = max(0, now.Sub(t.updated))
	}
	// An exponential average, which takes the events to be evenly spaced.
	if seconds := elapsed.Seconds(); seconds > 0 {
		t.perSecond += (events/seconds - t.perSecond) * -math.Expm1(-seconds)
	} else {
		t.perSecond += events
	}
	t.counted, t.updated = total, now
	return events, elapsed
}

const hedgeShare, hedgeReserve = 0.1, 10

// Allowance limits hedges to a tenth of the calls that may hedge. The zero value is full.
type Allowance struct {
	calls   traffic
	balance float64
}

func (a *Allowance) spend(calls int64, now time.Time) bool {
	if a.calls.updated.IsZero() {
		a.calls.counted, a.balance = calls, hedgeReserve
	}
	events, _ := a.calls.advance(calls, now)
	a.balance = min(a.balance+hedgeShare*events, max(hedgeReserve, hedgeShare*a.calls.perSecond))
	if a.balance < 1 {
		return false
	}
	a.balance--
	return true
}
