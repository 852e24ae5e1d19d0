package decision

import (
	"math"
	"math/rand/v2"
	"time"
)

// forever is the time left to a call with no deadline.
const forever = time.Duration(math.MaxInt64)

// Backoff is an exponential schedule.
type Backoff struct {
	Initial, Max       time.Duration
	Multiplier, Jitter float64
}

// base returns the wait that follows n earlier ones, in nanoseconds and before jitter.
func (b Backoff) base(n int) float64 {
	if b.Initial == 0 { // zero times an overflowed power is NaN
		return 0
	}
	return min(float64(b.Initial)*math.Pow(b.Multiplier, float64(n)), float64(b.Max))
}

func (b Backoff) delay(n int) time.Duration {
	return Saturate(b.base(n) * (1 + b.Jitter*(2*rand.Float64()-1)))
}

// stretch makes a server's delay up to 20% longer, so that the clients it was
// sent to do not all return together. It stays well inside the time left.
func (b Backoff) stretch(asked, left time.Duration) time.Duration {
	return asked + spread(Saturate(float64(asked)*min(b.Jitter, 0.2)), left-asked)
}

// spread returns a random part of width, and less than half of the time left.
func spread(width, left time.Duration) time.Duration {
	width = min(width, left/2)
	if width <= 0 {
		return 0
	}
	return rand.N(width)
}

// Saturate turns nanoseconds into a wait that cannot overflow.
func Saturate(nanoseconds float64) time.Duration {
	if nanoseconds >= float64(forever) {
		return forever - 1
	}
	return time.Duration(nanoseconds)
}
