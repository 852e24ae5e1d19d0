package decision

import (
	"math"
	"time"
)

const hedgeShare, hedgeReserve = 0.1, 10

// Hedge reports whether a call may start another attempt beside those running,
// and spends the allowance if so. calls counts the target's hedged calls.
func Hedge(p *Policy, c *Call, s Shared, a *Allowance, calls int64, now time.Time) bool {
	if !c.HasAttemptsLeft(p) || c.ServerSaidStop || c.AlreadyRetried || now.Before(c.NotBefore) {
		return false
	}
	if s.Budget != nil && !p.NoBudget {
		s.Budget.update(p.Budget, s.Answers, now)
		if s.Budget.isRefusing(p.Budget) {
			return false
		}
	}
	return a.spend(calls, now)
}

// An Allowance limits hedges to a tenth of the calls that may hedge. It holds ten
// hedges, or a second's worth if that is more. The zero value is full.
//
// Calls are only counted, so that they need neither a lock nor a clock.
type Allowance struct {
	balance   float64
	calls     int64 // the count at the latest update
	updated   time.Time
	perSecond float64 // calls, over about the last second
}

func (a *Allowance) spend(calls int64, now time.Time) bool {
	if a.updated.IsZero() {
		*a = Allowance{balance: hedgeReserve, calls: calls, updated: now}
	}
	fresh := float64(calls - a.calls)
	// An exponential average, which takes the calls to be evenly spaced.
	if seconds := now.Sub(a.updated).Seconds(); seconds > 0 {
		a.perSecond += (fresh/seconds - a.perSecond) * -math.Expm1(-seconds)
	} else {
		a.perSecond += fresh
	}
	a.calls, a.updated = calls, now

	a.balance = min(a.balance+hedgeShare*fresh, max(hedgeReserve, hedgeShare*a.perSecond))
	if a.balance < 1 {
		return false
	}
	a.balance--
	return true
}
