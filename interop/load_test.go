package interop

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const callInterval = time.Second / 200

// An outcome is that of the call whose number is its index.
type outcome struct {
	err  error
	took time.Duration
}

// callThroughOutage is callThrough for an outage that many attempts must meet.
func callThroughOutage(t *testing.T, c *client, call func(ctx context.Context, number int64) error, outage func()) []outcome {
	t.Helper()
	outcomes := callThrough(t, c, call, outage)
	require.Greater(t, len(c.failed()), 100, "attempts that met the outage")
	return outcomes
}

// callThrough makes 200 calls a second, whatever becomes of earlier ones.
// After 200 it runs outage, and it ends 200 calls after that returns.
func callThrough(t *testing.T, c *client, call func(ctx context.Context, number int64) error, outage func()) []outcome {
	t.Helper()
	ctx, began := bounded(t), time.Now()
	outcomes := make([]outcome, patience/callInterval)
	stop := make(chan struct{})
	var calls sync.WaitGroup
	calls.Go(func() {
		for number := range outcomes {
			select {
			case <-stop:
				return
			case <-ctx.Done():
				return
			case <-time.After(time.Until(began.Add(time.Duration(number) * callInterval))):
			}
			calls.Go(func() {
				start := time.Now()
				err := call(ctx, int64(number))
				outcomes[number] = outcome{err, time.Since(start)}
			})
		}
	})

	waitFor(t, "load before the kill", func() bool { return c.attempts() >= 200 })
	killed := time.Now()
	outage()
	down := time.Since(killed)
	time.Sleep(200 * callInterval)
	close(stop)
	calls.Wait()

	outcomes = slices.DeleteFunc(outcomes, func(o outcome) bool { return o.took == 0 })
	var slowest time.Duration
	for _, o := range outcomes {
		slowest = max(slowest, o.took)
	}
	t.Logf("down %v: %d calls, %d attempts, %d failed calls, slowest %v", down.Round(time.Millisecond),
		len(outcomes), c.attempts(), len(errorsOf(outcomes)), slowest.Round(time.Millisecond))
	return outcomes
}

func errorsOf(outcomes []outcome) (errs []error) {
	for _, o := range outcomes {
		if o.err != nil {
			errs = append(errs, o.err)
		}
	}
	return errs
}
