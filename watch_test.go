package grpcretry_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// quietWatch sends its headers, and then nothing.
var quietWatch = step{Handle: func(s testserver.Stream) error {
	_ = s.SendHeader(nil)
	<-s.Context().Done()
	return s.Context().Err()
}}

// watchesThatDie opens n watches, runs trouble after ten seconds, and waits ten more.
func watchesThatDie(t *testing.T, client testpb.TestServiceClient, n int, trouble func()) int {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	var watches sync.WaitGroup
	var dead atomic.Int32
	for range n {
		stream, err := client.ServerStream(ctx, &testpb.Request{}, resume)
		require.NoError(t, err)
		watches.Go(func() {
			_, _ = stream.Recv()
			dead.Add(1)
		})
	}
	time.Sleep(10 * time.Second)
	trouble()
	time.Sleep(10 * time.Second)
	synctest.Wait()
	defer watches.Wait()
	defer cancel()
	return int(dead.Load())
}

func TestQuietWatchesSurvive(t *testing.T) {
	n := 1000
	if testing.Short() {
		n = 200
	}
	inParallel(t, "cuts 30 s apart", func(t *testing.T) {
		r := newRig(t, always(quietWatch))
		assert.Zero(t, watchesThatDie(t, r, n, func() {
			for range 4 {
				time.Sleep(30 * time.Second)
				r.Cut()
			}
		}))
		r.saw(5 * n)
	})
	inParallel(t, "a blip", func(t *testing.T) {
		from := time.Now().Add(10 * time.Second)
		r := newRig(t, func(a testserver.Attempt) step {
			if since := a.At.Sub(from); since >= 0 && since < 140*ms {
				return down
			}
			return quietWatch
		})
		assert.Zero(t, watchesThatDie(t, r, n, r.Cut))
		r.saw(3 * n)
	})
	inParallel(t, "a cut when other calls have emptied the budget", func(t *testing.T) {
		var failing atomic.Bool
		r := newRig(t, func(testserver.Attempt) step {
			if failing.Load() {
				return down
			}
			return quietWatch
		})
		assert.Zero(t, watchesThatDie(t, r, n, func() {
			failing.Store(true)
			assert.Equal(t, 60, burst(60, func() error { return shapes["server stream"](t.Context(), r) }))
			failing.Store(false)
			r.Cut()
		}))
		r.saw(2*n + 60*3)
	})
	inParallel(t, "a rolling restart", func(t *testing.T) {
		fleet := replicas.Start(3, func(int, testserver.Attempt) step { return quietWatch })
		defer fleet.Stop()
		conn, _, err := fleet.Dial(fleet.Addresses(), append(interceptors(), balancedBy("round_robin"))...)
		require.NoError(t, err)
		defer conn.Close() //nolint:errcheck // It fails only if already closed.
		assert.Zero(t, watchesThatDie(t, testpb.NewTestServiceClient(conn), n, func() {
			for _, server := range fleet.Servers {
				server.Stop()
				time.Sleep(2 * time.Second)
				server.Restart()
				time.Sleep(4 * time.Second)
			}
		}))
		counts := fleet.Counts()
		assert.GreaterOrEqual(t, counts[0]+counts[1]+counts[2], 2*n)
	})
	inParallel(t, "a proxy that resets them every 15 s", func(t *testing.T) {
		r, _ := proxiedRig(t, always(quietWatch), 15*time.Second)
		assert.Zero(t, watchesThatDie(t, r, n, func() { time.Sleep(50 * time.Second) }))
		r.saw(5 * n)
	})
	for name, watch := range map[string]step{"restarts behind a proxy": quietWatch, "the same, before any headers": stall} {
		inParallel(t, name, func(t *testing.T) {
			r, _ := proxiedRig(t, always(watch), 0)
			assert.Zero(t, watchesThatDie(t, r, n, func() {
				r.stopFor(3 * time.Second)
				time.Sleep(30 * time.Second)
				r.stopFor(3 * time.Second)
			}))
			r.saw(3 * n)
		})
	}
}
