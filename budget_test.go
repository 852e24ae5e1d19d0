package grpcretry_test

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// With no waits, time earns no tokens.
var noBackoff = grpcretry.WithBackoff(0, 0)

func failsFirstAttempts(a testserver.Attempt) step {
	if len(a.Metadata["grpc-previous-rpc-attempts"]) == 0 {
		return down
	}
	return step{}
}

func TestOnlyCallsThatRetriesFailToSaveAreCharged(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		notFound := fail(codes.NotFound)
		r := newRig(t, steps(down, step{}, down, notFound, down, down, down, down, step{}, down, down), noBackoff, grpcretry.WithBudget(0, 2))
		require.NoError(t, call(t.Context(), r))
		assertUntouched(t, call(t.Context(), r), codes.NotFound)
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrBudgetExhausted, 1, codes.Unavailable)
		require.NoError(t, call(t.Context(), r))
		require.NoError(t, call(t.Context(), r, grpcretry.WithoutBudget()))
		assert.Zero(t, r.elapsed())
		r.saw(12)
	})
}

func TestSuccessesEarnRetries(t *testing.T) {
	for name, answer := range map[string]step{"OK": {}, "NotFound": fail(codes.NotFound)} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := newRig(t, steps(down, answer, down, answer, down), noBackoff, grpcretry.WithBudget(0.5, 0))
				for range 2 {
					require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrBudgetExhausted)
					require.ErrorIs(t, call(t.Context(), r), answer.Err)
				}
				require.NoError(t, call(t.Context(), r))
				r.saw(6)
			})
		})
	}
}

// burst makes n calls at once, and returns how many failed.
func burst(n int, call func() error) int {
	var calls sync.WaitGroup
	var failed atomic.Int32
	for range n {
		calls.Go(func() {
			if call() != nil {
				failed.Add(1)
			}
		})
	}
	calls.Wait()
	return int(failed.Load())
}

// failsFor plays a step from now until d has passed.
func failsFor(d time.Duration, s step) testserver.Script {
	end := time.Now().Add(d)
	return func(a testserver.Attempt) step {
		if a.At.Before(end) {
			return s
		}
		return step{}
	}
}

func TestABurstOnANewConnectionKeepsItsRetries(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, failsFor(140*ms, down))
		assert.Zero(t, burst(1000, func() error { return call(t.Context(), r) }))
		r.saw(3000)
	})
}

func TestTwentyQuickFailingCallsGetTheirAttempts(t *testing.T) {
	for _, limit := range []int{2, 3, 10} {
		runInSynctest(t, fmt.Sprint(limit), func(t *testing.T) {
			r := newRig(t, always(down), grpcretry.WithBackoff(ms, 10*ms), grpcretry.WithMaxAttempts(limit))
			for range 20 {
				require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
			}
			r.saw(20 * limit)
		})
	}
}

func TestAnAdmittedCallKeepsItsAttempts(t *testing.T) {
	for name, backoff := range map[string]grpcretry.Option{"default backoff": noJitter, "no backoff": noBackoff} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, always(after(100*ms, down)), backoff, grpcretry.WithMaxAttempts(75))
			assertGaveUp(t, r.call(), grpcretry.ErrMaxAttempts, 75, codes.Unavailable)
			r.saw(75)
		})
	}
	for name, c := range map[string]struct {
		failure step
		backoff grpcretry.Option
	}{"no backoff": {down, noBackoff}, "pushback of zero": {pushback("0"), noJitter}} {
		runInSynctest(t, "but not with no limit and "+name, func(t *testing.T) {
			r := newRig(t, always(c.failure), c.backoff, grpcretry.WithMaxAttempts(math.MaxInt))
			assertGaveUp(t, r.call(), grpcretry.ErrBudgetExhausted, 101, codes.Unavailable)
			r.saw(101)
		})
	}
}

// drainBudget fails calls until the budget refuses one.
func (r *rig) drainBudget() {
	r.t.Helper()
	for range 100 {
		if errors.Is(r.call(noBackoff), grpcretry.ErrBudgetExhausted) {
			return
		}
	}
	r.t.Fatal("the budget refused no call")
}

func TestAQuietClientHasItsRetriesBackInAMinute(t *testing.T) {
	runInSynctest(t, "all of them", func(t *testing.T) {
		r := newRig(t, always(down))
		r.drainBudget()
		r.saw(50*3 + 1)
		time.Sleep(time.Minute)
		r.drainBudget()
		r.saw(2 * (50*3 + 1))
	})
}

func TestARefusedCallWaitsOnlyIfItsScheduleIsLong(t *testing.T) {
	patient := grpcretry.WithMaxAttempts(8)
	for name, c := range map[string]struct {
		opts []grpc.CallOption
		took time.Duration
	}{
		"the default":          {nil, 0},
		"0.7 s of backoff":     {[]grpc.CallOption{grpcretry.WithMaxAttempts(4)}, 0},
		"1.5 s of backoff":     {[]grpc.CallOption{grpcretry.WithMaxAttempts(5)}, 1500 * ms},
		"more than the window": {[]grpc.CallOption{patient}, 7 * time.Second},
		"no limit":             {[]grpc.CallOption{grpcretry.WithMaxAttempts(math.MaxInt)}, 7 * time.Second},
		"a nearer deadline":    {[]grpc.CallOption{patient, grpcretry.WithCallTimeout(3 * time.Second)}, 3 * time.Second},
		"no window":            {[]grpc.CallOption{patient, grpcretry.WithReconnectWait(0)}, 0},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, always(down))
			r.drainBudget()
			assertGaveUp(t, r.call(c.opts...), grpcretry.ErrBudgetExhausted, 1, codes.Unavailable)
			assertBetween(t, r.elapsed(), max(0, c.took-300*ms), c.took)
			r.saw(151 + 1)
		})
	}
	runInSynctest(t, "not once the window is over", func(t *testing.T) {
		r := newRig(t, always(down))
		r.drainBudget()
		time.Sleep(7 * time.Second)
		require.ErrorIs(t, r.call(patient), grpcretry.ErrBudgetExhausted)
		assert.Equal(t, 7*time.Second, r.elapsed())
		r.saw(151 + 1)
	})
	runInSynctest(t, "until successes admit it", func(t *testing.T) {
		events, observer := observe()
		r := newRig(t, failsFor(time.Second, down))
		r.drainBudget()
		time.AfterFunc(2*time.Second, func() { assert.Zero(t, burst(10, func() error { return r.call() })) })
		require.NoError(t, r.call(patient, observer))
		assertBetween(t, r.elapsed(), 2*time.Second, 2300*ms)
		assert.Equal(t, []string{"retry", "end"}, kinds(events.all()))
		assert.Equal(t, grpcretry.CauseBudget, events.all()[0].Cause)
		r.saw(151 + 10 + 2)
	})
}

func TestEachMethodOfAConnectionHasItsOwnBudget(t *testing.T) {
	runInSynctest(t, "whichever interceptor it has", func(t *testing.T) {
		shared := interceptors(noBackoff)
		broken, other := dialRig(t, testserver.Start(always(down)), shared...), dialRig(t, testserver.Start(always(down)), shared...)
		broken.drainBudget()
		assert.Equal(t, 3, broken.attemptsOf(service+"Get"))
		assert.Equal(t, 3, other.attemptsOf(unaryMethod))
		assert.Equal(t, 1, broken.attemptsOf(unaryMethod))
	})
}

func TestClosedConnectionsLeaveNoState(t *testing.T) {
	shared := interceptors(noBackoff)
	for range 10 {
		runInSynctest(t, "a thousand", func(t *testing.T) {
			server := testserver.Start(failsFirstAttempts)
			defer server.Stop()
			for range 1000 {
				conn, err := server.Dial(shared...)
				require.NoError(t, err)
				require.NoError(t, conn.Invoke(t.Context(), unaryMethod, &testpb.Request{}, &testpb.Response{}))
				require.NoError(t, conn.Close())
			}
			require.Equal(t, 2000, server.Count())
		})
	}
	for i := 0; i < 100 && grpcretry.ConnectionCount() > 0; i++ {
		runtime.GC()
	}
	assert.Zero(t, grpcretry.ConnectionCount())
	runtime.KeepAlive(shared)
}

// This runs in real time, because a wait for a mutex stops a bubble's clock. The
// deadline only bounds a failure.
func TestASuccessTakesNoSharedLock(t *testing.T) {
	r := newRig(t, steps(down), noBackoff)
	require.NoError(t, r.call(), "a retry does take it, and leaves a budget to credit")
	defer grpcretry.LockConnection(r.conn)()

	ctx, done := within(t, time.Minute), make(chan struct{})
	go func() {
		defer close(done)
		for _, call := range shapes {
			for range 100 {
				assert.NoError(t, call(ctx, r))
			}
		}
	}()
	select {
	case <-done:
		assert.Equal(t, 402, r.Count())
	case <-ctx.Done():
		t.Error("a call waited for the connection's lock")
	}
}

func TestHastyCallersDoNotCostOthersTheirBlip(t *testing.T) {
	offer := func(r *rig, calls int, deadline func(i int) time.Duration) (lost int) {
		var next atomic.Int32
		return burst(calls, func() error {
			i := int(next.Add(1)) - 1
			time.Sleep(time.Duration(i) * ms / 2)
			if err := r.call(grpcretry.WithCallTimeout(deadline(i))); deadline(i) > time.Second {
				return err
			}
			return nil
		})
	}
	runInSynctest(t, "one in fifty", func(t *testing.T) {
		r := newRig(t, failsFor(200*ms, down), noJitter)
		assert.Zero(t, offer(r, 400, func(i int) time.Duration { return 250*ms + time.Duration(i%50)*time.Second }))
		r.saw(200*3 + 200*2 - 4)
	})
	runInSynctest(t, "but the budget still holds them back in an outage", func(t *testing.T) {
		r := newRig(t, always(down), noJitter)
		offer(r, 2000, func(int) time.Duration { return 250 * ms })
		assert.InDelta(t, 2000+705, r.Count(), 5)
	})
}

func TestARefundIsNoMoreThanWasPaid(t *testing.T) {
	runInSynctest(t, "so a few saved calls do not admit the next burst", func(t *testing.T) {
		r := newRig(t, func(a testserver.Attempt) step {
			if a.Number%10 == 0 {
				return step{}
			}
			return down
		})
		for range 6 {
			burst(500, func() error { return r.call() })
			time.Sleep(time.Second)
		}
		assert.InDelta(t, 1050, r.Count()-6*500, 250, "retries, of which the first burst makes 850")
	})
}
