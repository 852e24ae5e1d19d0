package replicas

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// traffic makes calls at random times, each from a client chosen at random.
type traffic struct {
	clients []testpb.TestServiceClient
	luck    *rand.Rand
	origin  time.Time

	running sync.WaitGroup
	calls   []*Call
}

// send starts a mean of rate calls a second for d.
func (t *traffic) send(rate float64, d time.Duration) {
	for end := time.Now().Add(d); ; {
		gap := time.Duration(t.luck.ExpFloat64() / rate * float64(time.Second))
		if left := time.Until(end); gap >= left {
			time.Sleep(left)
			return
		}
		time.Sleep(gap)
		client, req := t.clients[t.luck.IntN(len(t.clients))], &testpb.Request{Id: int64(len(t.calls))}
		call := &Call{Start: time.Since(t.origin)}
		t.calls = append(t.calls, call)
		t.running.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), cellDeadline)
			defer cancel()
			_, call.Err = client.Unary(ctx, req)
			call.Took = time.Since(t.origin) - call.Start
		})
	}
}

// wait returns every call, once all have ended.
func (t *traffic) wait() (calls scenario.Calls) {
	t.running.Wait()
	for _, call := range t.calls {
		calls = append(calls, *call)
	}
	return calls
}
