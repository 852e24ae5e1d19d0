package scenario

import (
	"context"
	"slices"
	"sync"
	"time"
)

const deadline = 10 * time.Second

// Load is an open loop of calls, each with a 10 s deadline.
type Load struct {
	Rate  int // calls a second
	For   time.Duration
	Burst int // calls that start together at the end
}

// Run makes the calls and waits for them all. Their starts count from origin.
func (l Load) Run(origin time.Time, call func(ctx context.Context, i int) error) Calls {
	began, steady := time.Now(), int(l.For.Seconds()*float64(l.Rate))
	calls := make(Calls, steady+l.Burst)
	var running sync.WaitGroup
	for i := range calls {
		running.Go(func() {
			start := time.Now()
			ctx, cancel := context.WithTimeout(context.Background(), deadline)
			defer cancel()
			err := call(ctx, i)
			calls[i] = Call{Start: start.Sub(origin), Took: time.Since(start), Err: err}
		})
		if i < steady {
			time.Sleep(time.Until(began.Add(time.Duration(i+1) * time.Second / time.Duration(l.Rate))))
		}
	}
	running.Wait()
	return calls
}

// Call is the record of one call.
type Call struct {
	Start, Took time.Duration
	Err         error
}

// Calls are in order of their start.
type Calls []Call

// StartingFrom returns the calls that started at d or later.
func (calls Calls) StartingFrom(d time.Duration) Calls {
	return calls[slices.IndexFunc(calls, func(c Call) bool { return c.Start >= d }):]
}

// Failed returns how many calls failed, and what share that is.
func (calls Calls) Failed() (count int, share float64) {
	for _, c := range calls {
		if c.Err != nil {
			count++
		}
	}
	return count, float64(count) / float64(len(calls))
}

// Percentile returns the time within which p percent of the calls ended.
func (calls Calls) Percentile(p int) time.Duration {
	var times []time.Duration
	for _, c := range calls {
		times = append(times, c.Took)
	}
	slices.Sort(times)
	return times[len(times)*p/100]
}
