package grpcretry_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var noBackoff = grpcretry.WithBackoff(0, 0)

func failsFirstAttempts(a testserver.Attempt) step {
	if len(a.Metadata["grpc-previous-rpc-attempts"]) == 0 {
		return down
	}
	return step{}
}

// A switchable server plays one step for all attempts, until the test sets another.
type switchable struct{ atomic.Pointer[step] }

func (s *switchable) script(testserver.Attempt) step { return *cmp.Or(s.Load(), &step{}) }

// seasonedRig is past a connection's first calls, which the budget never refuses.
func seasonedRig(t *testing.T, opts ...grpcretry.Option) (*rig, *switchable) {
	t.Helper()
	server := new(switchable)
	r := newRig(t, server.script, append(options{noJitter}, opts...)...)
	require.NoError(t, r.call())
	time.Sleep(6 * time.Second)
	return r, server
}

// sends returns how many attempts of one call reach the server, a second after the last call.
func (r *rig) sends(call shape, opts ...grpc.CallOption) int {
	time.Sleep(time.Second)
	before := r.Count()
	r.start = time.Now()
	_ = call(r.t.Context(), r, opts...)
	return r.Count() - before
}

// drainBudget fails calls until the budget refuses one, and returns how many it let retry.
func (r *rig) drainBudget() (admitted int) {
	r.t.Helper()
	for ; !errors.Is(r.call(), grpcretry.ErrBudgetExhausted); admitted++ {
		require.Less(r.t, admitted, 100, "the budget refused no call")
		time.Sleep(300 * ms)
	}
	return admitted
}

func TestTwoFailedCallsStopRetriesAndAnswersBringThemBack(t *testing.T) {
	for name, answer := range map[string]step{"OK": {}, "NotFound": fail(codes.NotFound)} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r, server := seasonedRig(t)
				server.Store(&down)
				assert.Equal(t, []int{3, 3, 1}, []int{r.sends(call), r.sends(call), r.sends(call)})
				assert.Equal(t, 3, r.sends(call, grpcretry.WithoutBudget()))
				server.Store(&answer)
				for range 5 {
					assert.Equal(t, 1, r.sends(call))
				}
				server.Store(&down)
				assert.Equal(t, 3, r.sends(call))
			})
		})
	}
}

func TestCallsThatARetrySavesCostNothing(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, func(a testserver.Attempt) step {
			if a.Number%3 == 0 {
				return step{}
			}
			return down
		})
		for range 100 {
			require.NoError(t, call(t.Context(), r))
		}
		r.saw(300)
	})
}

func TestACallThatIsCutShortCountsToo(t *testing.T) {
	for name, limit := range map[string]func(context.Context) (context.Context, context.CancelFunc){
		"by a deadline": func(ctx context.Context) (context.Context, context.CancelFunc) {
			return context.WithTimeout(ctx, 1900*ms)
		},
		"by a caller that cancels": func(ctx context.Context) (context.Context, context.CancelFunc) {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(1900*ms, cancel)
			return ctx, cancel
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r, server := seasonedRig(t)
				server.Store(new(after(700*ms, down)))
				hasty := func(ctx context.Context, c testpb.TestServiceClient, _ ...grpc.CallOption) error {
					ctx, cancel := limit(ctx)
					defer cancel()
					return call(ctx, c)
				}
				assert.Equal(t, []int{3, 3, 1}, []int{r.sends(hasty), r.sends(hasty), r.sends(hasty)})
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

func TestABurstKeepsItsRetries(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, failsFor(140*ms, down))
		assert.Zero(t, burst(1000, func() error { return call(t.Context(), r) }))
		r.saw(3000)
	})
	runInSynctest(t, "and is one piece of evidence if it fails", func(t *testing.T) {
		r := newRig(t, always(down))
		for _, total := range []int{300, 600, 700} {
			assert.Equal(t, 100, burst(100, func() error { return r.call() }))
			r.saw(total)
			time.Sleep(time.Second)
		}
	})
}

func TestAConnectionsFirstCallsAreNotRefused(t *testing.T) {
	for _, limit := range []int{3, 4} {
		runInSynctest(t, fmt.Sprint(limit, " attempts"), func(t *testing.T) {
			r := newRig(t, always(down), grpcretry.WithBackoff(70*ms, 100*ms), noJitter, grpcretry.WithMaxAttempts(limit))
			for range 10 {
				require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
			}
			require.ErrorIs(t, r.call(), grpcretry.ErrBudgetExhausted, "though they were counted")
			r.saw(10*limit + 1)
		})
	}
	runInSynctest(t, "unless they come after 5 s", func(t *testing.T) {
		r := newRig(t, always(down), noJitter)
		var attempts []int
		for range 6 {
			attempts = append(attempts, r.sends(scenario.Unary))
		}
		assert.Equal(t, []int{3, 3, 3, 3, 1, 1}, attempts)
	})
}

func TestALargerBudgetAllowsMore(t *testing.T) {
	for reserve, want := range map[int]int{0: 0, 50: 1, 100: 2, 500: 9} {
		runInSynctest(t, fmt.Sprint("reserve ", reserve), func(t *testing.T) {
			r, server := seasonedRig(t, grpcretry.WithBudget(0.1, reserve))
			server.Store(&down)
			assert.Equal(t, want, r.drainBudget())
			r.saw(1 + 3*want + 1)
		})
	}
	for ratio, want := range map[float64]int{0: 1, 0.1: 1, 0.5: 3, math.MaxFloat64: 3} {
		runInSynctest(t, fmt.Sprint("ratio ", ratio), func(t *testing.T) {
			r, server := seasonedRig(t, grpcretry.WithBudget(ratio, 100))
			server.Store(&down)
			for range 8 {
				r.sends(scenario.Unary)
			}
			server.Store(nil)
			r.sends(scenario.Unary)
			r.sends(scenario.Unary)
			server.Store(&down)
			assert.Equal(t, want, r.sends(scenario.Unary), "attempts after two successes")
			r.drainBudget()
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
	runInSynctest(t, "a backoff that jitter sometimes takes away", func(t *testing.T) {
		r := newRig(t, always(down), grpcretry.WithBackoff(2*ms, 2*ms), grpcretry.WithJitter(1), grpcretry.WithMaxAttempts(300))
		assertGaveUp(t, r.call(), grpcretry.ErrMaxAttempts, 300, codes.Unavailable)
		r.saw(300)
	})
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

func TestTimeAloneBringsRetriesBack(t *testing.T) {
	runInSynctest(t, "in under a minute", func(t *testing.T) {
		r, server := seasonedRig(t)
		server.Store(&down)
		for range 10 {
			r.sends(scenario.Unary)
		}
		time.Sleep(52 * time.Second)
		assert.Equal(t, 3, r.sends(scenario.Unary))
	})
}

// refusingRig has a server that is down, and a budget that has just refused a call.
func refusingRig(t *testing.T) (*rig, *switchable) {
	t.Helper()
	r, server := seasonedRig(t)
	server.Store(&down)
	for range 8 {
		r.sends(scenario.Unary)
	}
	r.start = time.Now()
	return r, server
}

func TestARefusedCallSkipsTheRetryAndNotTheWait(t *testing.T) {
	for name, c := range map[string]struct {
		failure step
		opt     grpcretry.Option
		took    time.Duration
	}{
		"the default":       {down, noJitter, 300 * ms},
		"five attempts":     {down, grpcretry.WithMaxAttempts(5), 1500 * ms},
		"a nearer deadline": {down, grpcretry.WithCallTimeout(250 * ms), 100 * ms},
		"a stated delay":    {retryInfo(time.Second), noJitter, 2 * time.Second},
		"a slow failure":    {after(700*ms, down), noJitter, 3*700*ms + 300*ms},
		"a very slow one":   {after(20*time.Second, down), noJitter, 22300 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r, server := seasonedRig(t)
				server.Store(&down)
				for range 8 {
					r.sends(call)
				}
				server.Store(&c.failure)
				before := r.Count()
				r.start = time.Now()
				assert.ErrorIs(t, call(t.Context(), r, c.opt), grpcretry.ErrBudgetExhausted)
				assert.Equal(t, c.took, r.elapsed())
				r.saw(before + 1)
			})
		})
	}
	runInSynctest(t, "and is saved if the server is back by then", func(t *testing.T) {
		r, server := refusingRig(t)
		before := r.Count()
		time.AfterFunc(200*ms, func() {
			server.Store(nil)
			assert.Zero(t, burst(5, func() error { return r.call() }))
		})
		events, observer := observe()
		require.NoError(t, r.call(observer))
		assert.Equal(t, 300*ms, r.elapsed())
		assert.Equal(t, []string{"retry", "end"}, kinds(events.all()))
		assert.Equal(t, grpcretry.CauseBudget, events.all()[0].Cause)
		r.saw(before + 5 + 2)
	})
	runInSynctest(t, "a skipped retry counts towards the limit", func(t *testing.T) {
		r, server := refusingRig(t)
		before := r.Count()
		time.AfterFunc(200*ms, func() {
			server.Store(nil)
			burst(5, func() error { return r.call() })
			server.Store(&down)
		})
		assertGaveUp(t, r.call(), grpcretry.ErrMaxAttempts, 2, codes.Unavailable)
		r.saw(before + 5 + 2)
	})
	runInSynctest(t, "waiting calls do not lock each other out", func(t *testing.T) {
		r, server := refusingRig(t)
		before := r.Count()
		time.AfterFunc(ms, func() { server.Store(nil) })
		assert.Zero(t, burst(50, func() error { return r.call(grpcretry.WithMaxAttempts(math.MaxInt)) }))
		assert.Less(t, r.elapsed(), 13*time.Second)
		r.saw(before + 2*50)
	})
}

func TestEachMethodOfAConnectionHasItsOwnBudget(t *testing.T) {
	runInSynctest(t, "whichever interceptor it has", func(t *testing.T) {
		shared := interceptors()
		broken, other := dialRig(t, testserver.Start(always(down)), shared...), dialRig(t, testserver.Start(always(down)), shared...)
		broken.drainBudget()
		assert.Equal(t, 3, broken.attemptsOf(service+"Get"))
		assert.Equal(t, 3, other.attemptsOf(unaryMethod))
		assert.Equal(t, 1, broken.attemptsOf(unaryMethod))
	})
}

func TestClosedConnectionsLeaveNoState(t *testing.T) {
	shared := interceptors(noBackoff)
	var states []func() bool
	for range repeats(10) {
		runInSynctest(t, "a thousand", func(t *testing.T) {
			server := testserver.Start(failsFirstAttempts)
			defer server.Stop()
			for range 1000 {
				conn, err := server.Dial(shared...)
				require.NoError(t, err)
				require.NoError(t, conn.Invoke(t.Context(), unaryMethod, &testpb.Request{}, &testpb.Response{}))
				states = append(states, grpcretry.WatchState(conn))
				require.NoError(t, conn.Close())
			}
			require.Equal(t, 2000, server.Count())
		})
	}
	for i := 0; i < 100 && len(states) > 0; i++ {
		runtime.GC()
		states = slices.DeleteFunc(states, func(isLive func() bool) bool { return !isLive() })
	}
	assert.LessOrEqual(t, len(states), 1, "the interceptor remembers one connection's")
	runtime.KeepAlive(shared)
}

// This runs in real time, because a wait for a mutex stops a bubble's clock. The
// deadline only bounds a failure.
func TestASuccessTakesNoSharedLock(t *testing.T) {
	r := newRig(t, steps(down), noBackoff)
	require.NoError(t, r.call(), "a retry does take it, and leaves a budget to credit")
	lock := grpcretry.LockOf(r.conn)
	lock.Lock()
	defer lock.Unlock()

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
