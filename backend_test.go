package grpcretry_test

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var noBackend = step{Err: status.Error(codes.Unavailable, "no healthy upstream")}

// An awayRig has worked through a real proxy, whose backend then stops for a time.
type awayRig struct {
	*rig
	proxy *testserver.Proxy
}

func backendAwayFor(t *testing.T, d time.Duration, script testserver.Script, opts ...grpcretry.Option) awayRig {
	t.Helper()
	r, proxy := proxiedRig(t, script, 0, append(options{noJitter}, opts...)...)
	require.NoError(t, r.call())
	r.stopFor(d)
	return awayRig{r, proxy}
}

// proxySawAt asserts when each attempt since the start reached the proxy, in milliseconds.
func (r awayRig) proxySawAt(want ...int64) {
	r.t.Helper()
	var got []int64
	for _, at := range r.proxy.Arrivals()[1:] {
		if !at.Before(r.start) {
			got = append(got, at.Sub(r.start).Milliseconds())
		}
	}
	assert.Equal(r.t, want, got, "arrival of each attempt")
}

func TestALoneCallLooksForTheBackend(t *testing.T) {
	for gap, attempts := range map[time.Duration][]int64{
		140 * ms:  {0, 100, 300},
		1500 * ms: {0, 100, 300, 600, 1200, 2400},
		6500 * ms: {0, 100, 300, 600, 1200, 2400, 4800, 6650},
	} {
		t.Run(gap.String(), func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := backendAwayFor(t, gap, steps())
				require.NoError(t, call(t.Context(), r))
				r.proxySawAt(attempts...)
			})
		})
	}
	runInSynctest(t, "at most 5 s apart", func(t *testing.T) {
		r := backendAwayFor(t, 15*time.Second, steps(), grpcretry.WithReconnectWait(time.Minute))
		events, observer := observe()
		require.NoError(t, r.call(observer))
		r.proxySawAt(0, 100, 300, 600, 1200, 2400, 4800, 9600, 14600, 19600)
		assert.Equal(t, grpcretry.CauseNoBackend, events.all()[2].Cause)
	})
	runInSynctest(t, "when it is hedged", func(t *testing.T) {
		r := backendAwayFor(t, time.Second, steps(), hedged)
		require.NoError(t, r.call())
		r.proxySawAt(0, 100, 300, 600, 1200)
	})
	runInSynctest(t, "and a blip leaves a slow host the rest of the deadline", func(t *testing.T) {
		r := backendAwayFor(t, 200*ms, always(after(500*ms, step{})))
		require.NoError(t, r.call(grpcretry.WithCallTimeout(2*time.Second)))
		r.proxySawAt(0, 100, 300)
	})
}

func TestCallsThatDoNotLookForTheBackend(t *testing.T) {
	for name, c := range map[string]struct {
		opt      grpcretry.Option
		reason   error
		attempts []int64
	}{
		"at most once": {atMostOnce, grpcretry.ErrMaybeSent, []int64{0}},
		"one attempt":  {grpcretry.WithMaxAttempts(1), grpcretry.ErrMaxAttempts, []int64{0}},
		"no wait":      {grpcretry.WithReconnectWait(0), grpcretry.ErrMaxAttempts, []int64{0, 100, 300}},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := backendAwayFor(t, time.Second, steps())
				assertGaveUp(t, call(t.Context(), r, c.opt), c.reason, len(c.attempts), codes.Unavailable)
				r.proxySawAt(c.attempts...)
			})
		})
	}
	runInSynctest(t, "if it never worked, unless asked", func(t *testing.T) {
		r, proxy := proxiedRig(t, steps(), 0, noJitter)
		r.stop()
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assert.Equal(t, 300*ms, r.elapsed())

		r.stopFor(2 * time.Second)
		require.NoError(t, r.call(grpcretry.WithStartupWait(5*time.Second)))
		assert.Len(t, proxy.Arrivals(), 3+6)
	})
}

func TestWhatEndsAProxysOutage(t *testing.T) {
	for name, answer := range map[string]step{"a success": {}, "NotFound": fail(codes.NotFound)} {
		runInSynctest(t, name+" from the same service", func(t *testing.T) {
			r := backendAwayFor(t, 2500*ms, steps(step{}, answer, answer))
			for at, method := range map[time.Duration]string{2600 * ms: "/other.Service/Get", 3 * time.Second: service + "Get"} {
				time.AfterFunc(at, func() { _ = r.conn.Invoke(t.Context(), method, &testpb.Request{}, &testpb.Response{}) })
			}
			require.NoError(t, r.call())
			r.proxySawAt(0, 100, 300, 600, 1200, 2400, 2600, 3000, 3000)
		})
	}
	runInSynctest(t, "not a success that began before it", func(t *testing.T) {
		r := newRig(t, steps(step{}, step{Delay: 400 * ms}, noBackend, noBackend, noBackend), noJitter)
		require.NoError(t, r.call())
		go func() { assert.NoError(t, r.call()) }()
		time.Sleep(ms)
		require.NoError(t, r.call())
		r.sawAt(0, 0, ms, 101*ms, 301*ms, 601*ms)
	})
	runInSynctest(t, "a look that is not refused, though its answer is slow", func(t *testing.T) {
		r := backendAwayFor(t, time.Second, steps(step{}, step{Delay: time.Minute}))
		var times journal[time.Duration]
		assert.Zero(t, burst(2, func() error {
			defer func() { times.add(r.elapsed()) }()
			return r.call()
		}))
		assertBetween(t, slices.Min(times.all()), 1300*ms, 1450*ms)
		r.saw(3)
	})
	runInSynctest(t, "but calls go on waiting if it was only a slow refusal", func(t *testing.T) {
		refusals := slices.Repeat([]step{noBackend}, 6)
		r := newRig(t, steps(slices.Concat([]step{{}}, refusals, []step{after(time.Second, noBackend), noBackend})...), noJitter)
		require.NoError(t, r.call())
		assert.Zero(t, burst(2, func() error { return r.call() }))
		r.saw(1 + 8 + 2)
	})
}

func TestACrowdTakesTurnsToLook(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := backendAwayFor(t, 3*time.Second, steps())
		assert.Zero(t, burst(300, func() error { return call(t.Context(), r) }))
		r.saw(1 + 300)
		assert.InDelta(t, 1+4*300+12, len(r.proxy.Arrivals()), 2, "three attempts each, a dozen looks, and one more each")
		assertBetween(t, r.elapsed(), 4*time.Second, 5200*ms)
	})
	runInSynctest(t, "and stays together for longer than an outage is remembered", func(t *testing.T) {
		r := backendAwayFor(t, 70*time.Second, steps(), grpcretry.WithReconnectWait(5*time.Minute))
		assert.Zero(t, burst(2, func() error { return r.call() }))
		r.saw(3)
	})
}

func TestWhenA503IsNotBelieved(t *testing.T) {
	runInSynctest(t, "within a minute of a window that ran out", func(t *testing.T) {
		r := backendAwayFor(t, 10*time.Second, steps())
		assertGaveUp(t, r.call(), grpcretry.ErrMaxAttempts, 8, codes.Unavailable)
		assert.Equal(t, 7*time.Second, r.elapsed())

		r.start = time.Now()
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts, "the outage has had its window")
		r.proxySawAt(0, 100, 300)

		for _, waits := range []bool{false, true} {
			time.Sleep(40 * time.Second)
			for range 10 {
				require.NoError(t, r.call())
			}
			time.Sleep(ms)
			r.stopFor(time.Second)
			assert.Equal(t, waits, r.call() == nil)
		}
	})
	runInSynctest(t, "while the budget is refusing retries", func(t *testing.T) {
		r, server := refusingRig(t)
		server.Store(&noBackend)
		assert.Equal(t, 1, r.sends(scenario.Unary))
		assert.Equal(t, 300*ms, r.elapsed())
	})
	runInSynctest(t, "when other requests succeed meanwhile", func(t *testing.T) {
		r := newRig(t, steps(step{}, noBackend, step{}, noBackend, noBackend), noJitter)
		require.NoError(t, r.call())
		time.AfterFunc(50*ms, func() { assert.NoError(t, r.call()) })
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assert.Equal(t, 300*ms, r.elapsed())
		r.saw(5)
	})
	runInSynctest(t, "nor does a flaky proxy slow a caller down", func(t *testing.T) {
		const calls = 100
		r := newRig(t, steps(slices.Concat([]step{{}}, slices.Repeat([]step{noBackend, noBackend, {}}, calls))...), noJitter)
		for range 1 + calls {
			require.NoError(t, r.call())
		}
		assert.Equal(t, calls*300*ms, r.elapsed())
		r.saw(1 + 3*calls)
	})
}

// gappyRig has a server that plays the script, but for gaps in which it has no backend.
func gappyRig(t *testing.T, script testserver.Script, opts ...grpcretry.Option) (r *rig, startGap func(time.Duration)) {
	t.Helper()
	var gapEnd atomic.Int64
	r = newRig(t, func(a testserver.Attempt) step {
		if a.At.UnixNano() < gapEnd.Load() {
			return noBackend
		}
		return script(a)
	}, append(options{noJitter}, opts...)...)
	return r, func(d time.Duration) { gapEnd.Store(time.Now().Add(d).UnixNano()) }
}

func TestOtherCallsDoNotCostACallItsWait(t *testing.T) {
	runInSynctest(t, "one whose shorter window ran out", func(t *testing.T) {
		r, startGap := gappyRig(t, steps())
		require.NoError(t, r.call())
		startGap(time.Second)
		require.ErrorIs(t, r.call(grpcretry.WithReconnectWait(500*ms)), grpcretry.ErrMaxAttempts)
		time.Sleep(time.Second)
		require.NoError(t, r.call())
		time.Sleep(time.Second)
		startGap(time.Second)
		require.NoError(t, r.call())
		r.saw(1 + 4 + 1 + 5)
	})
	runInSynctest(t, "those of a method that is down", func(t *testing.T) {
		r, startGap := gappyRig(t, func(a testserver.Attempt) step {
			if a.Method == uploadMethod {
				return down
			}
			return step{}
		})
		require.NoError(t, r.call())
		time.Sleep(time.Minute)
		for range 3 {
			r.sends(shapes["client stream"])
		}
		startGap(2 * time.Second)
		go func() { assert.ErrorIs(t, shapes["client stream"](t.Context(), r), grpcretry.ErrBudgetExhausted) }()
		time.Sleep(10 * ms)
		require.NoError(t, r.call())
		r.saw(1 + 7 + 1 + 6)
	})
	runInSynctest(t, "those of a service that starts sooner", func(t *testing.T) {
		unready := failsFor(10*time.Second, noBackend)
		r := newRig(t, func(a testserver.Attempt) step {
			if a.Method != unaryMethod {
				return step{}
			}
			return unready(a)
		}, noJitter, grpcretry.WithStartupWait(30*time.Second))
		time.AfterFunc(time.Second, func() {
			assert.NoError(t, r.conn.Invoke(t.Context(), "/other.Service/Get", &testpb.Request{}, &testpb.Response{}))
		})
		require.NoError(t, r.call())
		r.saw(1 + 9)
	})
}

func TestACallLooksOnceMoreBeforeItsDeadline(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := backendAwayFor(t, 2500*ms, steps())
		require.NoError(t, call(within(t, 4*time.Second), r))
		r.proxySawAt(0, 100, 300, 600, 1200, 2400, 3800)
	})
}
