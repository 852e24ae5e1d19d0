package scenario

import (
	"slices"
	"time"
)

// Result is the record of a whole run. Times count from the start of the fault.
type Result struct {
	From, To time.Duration // as in [Scenario]
	Calls    Calls
	Arrivals []time.Duration // of attempts, at the last server or its proxy
}

// Since returns the result with only the calls from d into the fault measured.
func (r Result) Since(d time.Duration) Result {
	r.From = d
	return r
}

func (r Result) measured() Calls { return r.Calls.StartingFrom(r.From) }

// Failed returns how many of the measured calls failed, and what share that is.
func (r Result) Failed() (count int, share float64) { return r.measured().Failed() }

// Succeeded returns how many of the measured calls succeeded.
func (r Result) Succeeded() int {
	failed, _ := r.Failed()
	return len(r.measured()) - failed
}

// SlowestSuccess returns the longest time that a measured call took to succeed.
func (r Result) SlowestSuccess() (slowest time.Duration) {
	for _, c := range r.measured() {
		if c.Err == nil {
			slowest = max(slowest, c.Took)
		}
	}
	return slowest
}

// Attempts returns how many attempts arrived while calls were measured, or later.
func (r Result) Attempts() int {
	before, _ := slices.BinarySearch(r.Arrivals, r.From)
	return len(r.Arrivals) - before
}

// ExtraLoad returns the attempts beyond one per measured call, as a share of those calls.
func (r Result) ExtraLoad() float64 { return float64(r.Attempts())/float64(len(r.measured())) - 1 }

// PeakLoad returns the most attempts in any 200 ms of the fault, as a multiple of the usual.
func (r Result) PeakLoad() float64 {
	const slot = 200 * time.Millisecond
	counts := make([]int, (r.To+deadline)/slot+1)
	for _, at := range r.Arrivals {
		if at >= 0 {
			counts[at/slot]++
		}
	}
	return float64(slices.Max(counts)) / (float64(len(r.Since(0).measured())) * slot.Seconds() / r.To.Seconds())
}

// P99 is the 99th [Result.Percentile].
func (r Result) P99() time.Duration { return r.Percentile(99) }

// Percentile returns the time within which p percent of the measured calls ended.
func (r Result) Percentile(p int) time.Duration { return r.measured().Percentile(p) }
