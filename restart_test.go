package grpcretry_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func balancedBy(name string) grpc.DialOption {
	return grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig": [{%q: {}}]}`, name))
}

// stop takes the server down, and lets the client notice.
func (r *rig) stop() {
	r.Stop()
	synctest.Wait()
	r.start = time.Now()
}

func (r *rig) stopFor(d time.Duration) {
	r.stop()
	time.AfterFunc(d, r.Restart)
}

// stoppedRig has a connection that has answered once, to a server that is now down.
func stoppedRig(t *testing.T, opts ...grpcretry.Option) *rig {
	t.Helper()
	r := newRig(t, steps(), opts...)
	require.NoError(t, r.call())
	r.stop()
	return r
}

func TestRestartsAreRiddenOut(t *testing.T) {
	for _, policy := range []string{"pick_first", "round_robin"} {
		t.Run(policy, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				events, observer := observe()
				spendNothing := interceptors(grpcretry.WithMaxAttempts(1), grpcretry.WithBudget(0, 0), observer)
				r := dialRig(t, testserver.Start(steps()), append(spendNothing, balancedBy(policy))...)
				require.NoError(t, r.call())
				for _, outage := range []time.Duration{1500 * ms, 3 * time.Second, 300 * ms} {
					r.stopFor(outage)
					require.NoError(t, call(t.Context(), r))
					assertBetween(t, r.elapsed(), outage, 7*time.Second)
					time.Sleep(3 * time.Minute)
				}
				r.saw(4)
				assert.Empty(t, r.Attempts()[3].Metadata["grpc-previous-rpc-attempts"])
				assert.Equal(t, grpcretry.CauseReconnect, events.all()[0].Cause)
			})
		})
	}
}

func TestTheWaitCountsFromTheStartOfTheOutage(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := stoppedRig(t, noJitter)
		require.Error(t, r.call(grpcretry.Disable()))
		assert.Zero(t, r.elapsed(), "Disable never waits")

		assertGaveUp(t, call(within(t, 4*time.Second), r), context.DeadlineExceeded, 1, codes.DeadlineExceeded)
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		assertBetween(t, r.elapsed(), 7300*ms, 7400*ms)

		for range 5 {
			time.Sleep(50 * time.Second)
			r.start = time.Now()
			require.Error(t, call(t.Context(), r))
			assert.Equal(t, 300*ms, r.elapsed(), "the same outage")
		}
		time.Sleep(61 * time.Second)
		r.start = time.Now()
		require.Error(t, call(t.Context(), r))
		assert.Greater(t, r.elapsed(), 7*time.Second, "a new outage")
		r.saw(1)
	})
}

func TestAReadyConnectionEndsTheOutage(t *testing.T) {
	runInSynctest(t, "though no call saw it", func(t *testing.T) {
		r := stoppedRig(t)
		require.Error(t, r.call())
		r.Restart()
		time.Sleep(20 * time.Second)
		r.stopFor(1500 * ms)
		require.NoError(t, r.call())
		r.saw(2)
	})
}

func TestABacklogIsReleasedInProportionToTheOutage(t *testing.T) {
	// grpc redials after exactly 1 s.
	for name, c := range map[string]struct {
		calls            int
		deadline, latest time.Duration
	}{
		"over half its length": {200, time.Minute, 1500 * ms},
		"inside the deadline":  {200, 1200 * ms, 1100 * ms},
		"a lone call at once":  {1, time.Minute, time.Second},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := stoppedRig(t)
			time.AfterFunc(500*ms, r.Restart)
			var calls sync.WaitGroup
			var times journal[time.Duration]
			for range c.calls {
				calls.Go(func() {
					assert.NoError(t, r.call(grpcretry.WithCallTimeout(c.deadline)))
					times.add(r.elapsed())
				})
			}
			calls.Wait()
			fifth := (c.latest - time.Second) / 5
			assertBetween(t, slices.Min(times.all()), time.Second, time.Second+fifth)
			assertBetween(t, slices.Max(times.all()), c.latest-fifth, c.latest)
			r.saw(1 + c.calls)
		})
	}
}

func TestClosingEndsAReconnectWait(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := stoppedRig(t)
		time.AfterFunc(time.Second, func() { _ = r.conn.Close() })
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrConnClosed, 1, codes.Canceled)
		assert.Equal(t, time.Second, r.elapsed())
		r.saw(1)
	})
}

func TestAWrongAddressGetsTheOrdinarySchedule(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(), noJitter)
		r.stop()
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		assert.Equal(t, 300*ms, r.elapsed())
		r.saw(0)
	})
}

// shedder is pick_first with a picker that drops calls on demand.
type shedder struct {
	balancer.ClientConn
	shedding *atomic.Bool
	picker   balancer.Picker
}

func (shedder) Name() string { return "shedder" }

func (s shedder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	s.ClientConn = cc
	return balancer.Get("pick_first").Build(s, opts)
}

func (s shedder) UpdateState(state balancer.State) {
	s.picker = state.Picker
	state.Picker = s
	s.ClientConn.UpdateState(state)
}

func (s shedder) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	if s.shedding.Load() {
		return balancer.PickResult{}, status.Error(codes.Unavailable, "RPC is dropped")
	}
	return s.picker.Pick(info)
}

var shedding atomic.Bool

func init() { balancer.Register(shedder{shedding: &shedding}) }

func TestADropSpendsAttemptsAndBudget(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := dialRig(t, testserver.Start(steps()), append(interceptors(noJitter, grpcretry.WithBudget(0, 2)), balancedBy("shedder"))...)
		require.NoError(t, r.call())
		synctest.Wait()
		shedding.Store(true)
		defer shedding.Store(false)
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		assert.Equal(t, 300*ms, r.elapsed())
		time.Sleep(time.Second)
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrBudgetExhausted, 1, codes.Unavailable)
		r.saw(1)
	})
}

func TestDialOptions(t *testing.T) {
	runInSynctest(t, "reconnect sooner", func(t *testing.T) {
		meanLag := func(dial []grpc.DialOption) time.Duration {
			r := dialRig(t, testserver.Start(steps()), dial...)
			require.NoError(t, r.call())
			var total, count time.Duration
			for outage := 300 * ms; outage <= 3*time.Second; outage += 2700 * ms / time.Duration(repeats(2700)) {
				r.stopFor(outage)
				require.NoError(t, r.call())
				total, count = total+r.elapsed()-outage, count+1
			}
			r.saw(int(count) + 1)
			return total / count
		}
		ours, grpcs := meanLag(grpcretry.DialOptions()), meanLag(interceptors())
		t.Logf("mean time from the server's return to a success: %v, against %v", ours, grpcs)
		assert.LessOrEqual(t, ours, grpcs/3)
	})
	eachShape(t, func(t *testing.T, call shape) {
		r := dialRig(t, testserver.Start(always(down)), append(grpcretry.DialOptions(), builtInRetry)...)
		require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrMaxAttempts)
		r.saw(3)
	})
}

func TestWhatElseWaitsOutARestart(t *testing.T) {
	runInSynctest(t, "a hedged call", func(t *testing.T) {
		r := stoppedRig(t, hedged)
		time.AfterFunc(1500*ms, r.Restart)
		require.NoError(t, r.call())
		r.saw(2)
	})
	runInSynctest(t, "a stream that opened but has heard nothing", func(t *testing.T) {
		r := newRig(t, steps(stall))
		stream := r.list(1)
		synctest.Wait()
		r.stopFor(1500 * ms)
		require.NoError(t, assertReceives(t, stream, upTo(1)))
		r.saw(2)
	})
	runInSynctest(t, "a call whose connection goes idle meanwhile", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps()), append(interceptors(), grpc.WithIdleTimeout(500*ms))...)
		require.NoError(t, r.call())
		r.stopFor(1500 * ms)
		require.NoError(t, r.call())
		assert.Less(t, r.elapsed(), 4*time.Second)
		r.saw(2)
	})
}

func TestNoCallWaitsLongerThanOneWindow(t *testing.T) {
	const most = 7*time.Second + 360*ms // and then the ordinary attempts
	runInSynctest(t, "beside old calls that a stopping server finishes", func(t *testing.T) {
		r := newRig(t, func(a testserver.Attempt) step { return step{Delay: time.Duration(a.Number-1) * 5 * time.Second} })
		require.NoError(t, r.call())
		for range 6 {
			go func() { assert.NoError(t, r.call()) }()
		}
		synctest.Wait()
		go r.GracefulStop()
		time.Sleep(ms)
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assertBetween(t, r.elapsed(), 7*time.Second, most)

		time.Sleep(4 * time.Second)
		r.start = time.Now()
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assert.Less(t, r.elapsed(), 400*ms, "their answers do not end the outage")
		time.Sleep(time.Minute)
		r.saw(7)
	})
	eachShape(t, func(t *testing.T, call shape) {
		server, hang := testserver.Start(steps()), new(atomic.Bool)
		r := dialRig(t, server, append(interceptors(noJitter), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			if hang.Load() {
				<-ctx.Done()
			}
			return server.DialContext(ctx, address)
		}))...)
		require.NoError(t, r.call())
		hang.Store(true)
		r.stop()
		require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrMaxAttempts)
		assert.Equal(t, 20*time.Second+300*ms, r.elapsed(), "grpc's own dial timeout has used up the window")
		r.saw(1)
	})
	runInSynctest(t, "over several outages", func(t *testing.T) {
		var r *rig
		r = dialRig(t, testserver.Start(func(a testserver.Attempt) step {
			if a.Number > 1 { // the call crashes the server
				time.AfterFunc(ms, r.Stop)
				time.AfterFunc(4*time.Second, r.Restart)
				return stall
			}
			return step{}
		}), grpcretry.DialOptions()...)
		require.NoError(t, r.call())
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assertBetween(t, r.elapsed(), 7*time.Second, most+200*ms)
		time.Sleep(time.Minute)
		r.saw(3)
	})
}

func TestWithStartupWait(t *testing.T) {
	wait := grpcretry.WithStartupWait(5 * time.Second)
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(), wait)
		r.stopFor(2 * time.Second)
		assert.Zero(t, burst(200, func() error { return call(t.Context(), r) }))
		r.saw(200)
	})
	runInSynctest(t, "a wrong address gets it once", func(t *testing.T) {
		r := newRig(t, steps(), wait, noJitter)
		r.stop()
		for _, took := range []time.Duration{5300 * ms, 300 * ms, 300 * ms} {
			r.start = time.Now()
			require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
			assert.Equal(t, took, r.elapsed())
			time.Sleep(5 * time.Minute)
		}
		r.saw(0)
	})
}
