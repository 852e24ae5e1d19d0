package scenario

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/metadata"
)

// leadIn is how long before the fault traffic at random times begins.
const leadIn = 2 * time.Second

// Traffic says how calls are made. They start at random times, unless there are workers.
type Traffic struct {
	Name    string
	Clients int // each has a connection of its own
	Rate    int // calls a second in all, which workers reach only while all is well
	Workers int // that each call with no pause
	Burst   int // calls that start together

	Answer, Failure time.Duration // how long the server takes, if not 2 ms
	Patience        time.Duration // how long a caller waits, if not 10 s
	Cancels         bool          // a caller then cancels, and sets no deadline
}

// Deadline returns how long a caller waits for a call.
func (t Traffic) Deadline() time.Duration { return cmp.Or(t.Patience, deadline) }

// Under returns the scenario with t in place of its evenly spaced calls.
func (s Scenario) Under(t Traffic) Scenario {
	s.traffic, s.clients = &t, t.Clients
	return s
}

// A caller makes call number i from one of the clients.
type caller func(ctx context.Context, client, i int) error

// drive makes all of the scenario's calls, and waits for them.
func (s Scenario) drive(rate int, fault time.Time, call caller) Calls {
	marked := func(ctx context.Context, client, i int) error {
		if s.badEvery > 0 && i%s.badEvery == s.badEvery-1 {
			ctx = metadata.AppendToOutgoingContext(ctx, badKey, "yes")
		}
		return call(ctx, client, i)
	}
	if s.traffic != nil {
		return s.traffic.run(fault, fault.Add(s.To), marked)
	}
	load := Load{Rate: rate, For: Healthy + s.To}
	if s.burst > 0 {
		load.For, load.Burst = Healthy, s.burst
	}
	return load.Run(fault, func(ctx context.Context, i int) error { return marked(ctx, i%s.Clients(), i) })
}

// run calls until end. Each client first makes one call, so that all have seen the
// server work. The times are the same in every run.
func (t Traffic) run(fault, end time.Time, call caller) Calls {
	var (
		mu      sync.Mutex
		calls   Calls
		running sync.WaitGroup
	)
	record := func(client int) {
		mu.Lock()
		i := len(calls)
		calls = append(calls, Call{})
		mu.Unlock()

		start := time.Now()
		ctx, cancel := t.context()
		defer cancel()
		err := call(ctx, client, i)

		mu.Lock()
		defer mu.Unlock()
		calls[i] = Call{Start: start.Sub(fault), Took: time.Since(start), Err: err}
	}
	for client := range t.Clients {
		running.Go(func() { record(client) })
	}
	time.Sleep(time.Until(fault) - leadIn)

	random := rand.New(rand.NewPCG(3, 4))
	for range t.Workers {
		offset := time.Duration(random.Int64N(int64(t.Answer)))
		running.Go(func() {
			for time.Sleep(offset); time.Now().Before(end); {
				record(0)
			}
		})
	}
	for together := max(1, t.Burst); t.Workers == 0 && time.Now().Before(end); {
		client := random.IntN(t.Clients)
		for range together {
			running.Go(func() { record(client) })
		}
		time.Sleep(time.Duration(random.ExpFloat64() * float64(together) / float64(t.Rate) * float64(time.Second)))
	}
	running.Wait()
	slices.SortStableFunc(calls, func(a, b Call) int { return cmp.Compare(a.Start, b.Start) })
	return calls
}

func (t Traffic) context() (context.Context, context.CancelFunc) {
	if !t.Cancels {
		return context.WithTimeout(context.Background(), t.Deadline())
	}
	ctx, cancel := context.WithCancel(context.Background())
	timer := time.AfterFunc(t.Deadline(), cancel)
	return ctx, func() {
		timer.Stop()
		cancel()
	}
}
