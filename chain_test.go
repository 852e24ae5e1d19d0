package grpcretry_test

// These tests count the attempts along a chain of services that have the server interceptors.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestRetriesDoNotMultiplyAlongAChain(t *testing.T) {
	for name, handle := range handlings {
		for hops := 2; hops <= 5; hops++ {
			eachHandlerShape(t, fmt.Sprint(name, ", ", hops), func(t *testing.T, call shape) {
				last := newRig(t, always(down))
				edge := last
				for range hops - 1 {
					next := edge
					edge, _ = hop(t, func(ctx context.Context) error { return handle(call(ctx, next)) })
				}
				assertGaveUp(t, call(t.Context(), edge), grpcretry.ErrAlreadyRetried, 2, codes.Unavailable)
				last.saw(3 * hops)
				assertGaveUp(t, call(t.Context(), edge), grpcretry.ErrAlreadyRetried, 1, codes.Unavailable)
				last.saw(3*hops + 3)
			})
		}
	}
	for _, rate := range []int{1, 20, 300} {
		runInSynctest(t, fmt.Sprint(rate, " a second"), func(t *testing.T) {
			last := newRig(t, always(down))
			second, _ := hop(t, calling(last))
			edge, first := hop(t, calling(second))
			var calls sync.WaitGroup
			for range 5 * rate {
				calls.Go(func() { assert.ErrorIs(t, edge.call(), grpcretry.ErrAlreadyRetried) })
				time.Sleep(time.Second / time.Duration(rate))
			}
			calls.Wait()
			assert.LessOrEqual(t, int(first.calls.Load()), 5*rate+rate, "only the first second's calls make one more attempt")
			assert.LessOrEqual(t, last.Count(), 3*5*rate+2*3, "three a call, and three for each further hop on the first")
		})
	}
}

func TestACallAllowedOneAttemptIsRetriedByTheCaller(t *testing.T) {
	eachHandlerShape(t, "WithMaxAttempts(1)", func(t *testing.T, call shape) {
		last := newRig(t, steps(down, down), grpcretry.WithMaxAttempts(1))
		edge, _ := hop(t, calling(last))
		require.NoError(t, call(t.Context(), edge))
		last.saw(3)
	})
}

func TestAFlakyHopIsStillRetried(t *testing.T) {
	skipIfShort(t)
	for flaky := range 3 {
		inParallel(t, fmt.Sprint("hop ", flaky), func(t *testing.T) {
			const calls = 4000
			dice := rand.New(rand.NewPCG(1, 2))
			work := func(context.Context) error { return nil }
			var middles [3]*middle
			for i := range middles {
				var next *rig
				rest := work
				next, middles[i] = hop(t, func(ctx context.Context) error {
					if i == flaky && dice.Float64() < 0.3 {
						return down.Err
					}
					return rest(ctx)
				})
				work = calling(next)
			}
			failed := 0
			for range calls {
				if work(t.Context()) != nil {
					failed++
				}
			}
			// Three attempts lose 2.7% of calls. Further up the chain, those get one more attempt.
			lost, attempts := 0.005, 1.39*1.027
			if flaky == len(middles)-1 {
				lost, attempts = 0.035, 1.39
			}
			assert.LessOrEqual(t, float64(failed)/calls, lost)
			assert.InDelta(t, attempts*calls, middles[flaky].calls.Load(), 0.04*calls)
		})
	}
}

func TestARestartingMiddleIsStillRetried(t *testing.T) {
	runInSynctest(t, "in the midst of a call", func(t *testing.T) {
		last := newRig(t, steps(down, down))
		edge := dialRig(t, testserver.Start(always(testserver.ForwardTo(last)), serverInterceptors...), interceptors()...)
		time.AfterFunc(150*ms, edge.Stop)
		time.AfterFunc(time.Second, edge.Restart)
		require.NoError(t, edge.call())
		edge.saw(2)
		last.saw(3)
	})
}

func TestBuiltInRetryObeysTheSignal(t *testing.T) {
	eachHandlerShape(t, "with no interceptor", func(t *testing.T, call shape) {
		last := newRig(t, always(down))
		edge, _ := hop(t, calling(last), builtInRetry)
		require.Error(t, call(t.Context(), edge))
		last.saw(3)
	})
}

func TestADelayThatTheMiddleCannotWaitOutReachesTheEdge(t *testing.T) {
	for why, opt := range map[string]grpcretry.Option{
		"deadline": grpcretry.WithCallTimeout(time.Second), "limit": grpcretry.WithMaxPushback(time.Second), "disabled": grpcretry.Disable(),
	} {
		for form, delay := range map[string]step{"trailer": pushback("5000"), "RetryInfo": retryInfo(5 * time.Second)} {
			eachHandlerShape(t, why+", "+form, func(t *testing.T, call shape) {
				last := newRig(t, steps(delay))
				second, _ := hop(t, calling(last, opt))
				edge, _ := hop(t, func(ctx context.Context) error {
					if err := calling(second, opt)(ctx); err != nil {
						return handlings["flattened"](err)
					}
					return nil
				})
				require.NoError(t, call(t.Context(), edge))
				last.sawAt(0, 5*time.Second)
			})
		}
	}
	eachHandlerShape(t, "through a proxy that forwards the trailer", func(t *testing.T, call shape) {
		last := newRig(t, steps(pushback("5000")), grpcretry.Disable())
		edge, _ := hop(t, forwarding(last))
		require.NoError(t, call(t.Context(), edge))
		last.sawAt(0, 5*time.Second)
	})
	runInSynctest(t, "from Do", func(t *testing.T) {
		var tries journal[time.Time]
		edge, _ := hop(t, func(ctx context.Context) error {
			return grpcretry.Do(ctx, func(context.Context) error {
				tries.add(time.Now())
				return &grpcretry.UpstreamError{Code: 429, RetryAfter: 5 * time.Second}
			}, grpcretry.WithCallTimeout(time.Second))
		})
		assertGaveUp(t, edge.call(), grpcretry.ErrMaxAttempts, 3, codes.ResourceExhausted)
		assert.Len(t, tries.all(), 3)
		assert.Equal(t, 10*time.Second, edge.elapsed())
	})
}

func TestAHandlersOwnDelayIsObeyedBesideAlreadyRetried(t *testing.T) {
	for name, own := range map[string]func(context.Context) error{
		"trailer": func(ctx context.Context) error {
			return errors.Join(grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "2000")), down.Err)
		},
		"RetryInfo":  func(context.Context) error { return retryInfo(2 * time.Second).Err },
		"RetryAfter": func(context.Context) error { return &grpcretry.UpstreamError{Code: 503, RetryAfter: 2 * time.Second} },
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			last := newRig(t, always(down), noJitter, grpcretry.WithMaxAttempts(2))
			edge, _ := hop(t, func(ctx context.Context) error {
				require.Error(t, calling(last)(ctx))
				return own(ctx)
			})
			require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrAlreadyRetried)
			last.sawAt(0, 100*ms, 2100*ms, 2200*ms)
		})
	}
}

func TestAWatchOutlivesItsServersDownstream(t *testing.T) {
	endless := []grpc.CallOption{resume, grpcretry.WithMaxAttempts(math.MaxInt), grpcretry.WithoutBudget()}
	chain := func(t *testing.T, script testserver.Script, opts ...grpc.CallOption) (edge, last *rig) {
		last = newRig(t, script, noJitter)
		second, _ := hop(t, calling(last, opts...))
		edge, _ = hop(t, calling(second))
		return edge, last
	}
	runInSynctest(t, "the endless recipe, for minutes", func(t *testing.T) {
		edge, last := chain(t, failsFor(5*time.Minute, down))
		require.NoError(t, shapes["server stream"](t.Context(), edge, endless...))
		assert.GreaterOrEqual(t, edge.elapsed(), 5*time.Minute)
		assert.Less(t, last.Count(), 100)
	})
	runInSynctest(t, "WithResume alone, for the window", func(t *testing.T) {
		outage := failsFor(6*time.Second, down)
		edge, last := chain(t, func(a testserver.Attempt) step {
			if a.Number == 1 { // only a server that has worked is waited for
				return step{}
			}
			return outage(a)
		})
		require.NoError(t, edge.call())
		require.NoError(t, shapes["server stream"](t.Context(), edge, resume))
		assertBetween(t, edge.elapsed(), 6*time.Second, 8*time.Second)
		last.saw(20)
	})
	runInSynctest(t, "through a proxy that forwards the trailer", func(t *testing.T) {
		second, last := chain(t, failsFor(time.Minute, down))
		edge, _ := hop(t, forwarding(second))
		require.NoError(t, shapes["server stream"](t.Context(), edge, endless...))
		assert.GreaterOrEqual(t, edge.elapsed(), time.Minute)
		assert.Less(t, last.Count(), 100)
	})
	runInSynctest(t, "an hour after a side call was told -1", func(t *testing.T) {
		last := newRig(t, steps(pushback("-1")))
		edge, _ := hop(t, func(ctx context.Context) error {
			if calling(last)(ctx) == nil {
				return nil
			}
			time.Sleep(time.Hour)
			return status.Error(codes.Unavailable, "shutting down")
		})
		require.NoError(t, shapes["server stream"](t.Context(), edge, resume))
		last.saw(2)
	})
	runInSynctest(t, "but does not repeat an at-most-once call", func(t *testing.T) {
		edge, last := chain(t, always(down), atMostOnce)
		require.ErrorIs(t, shapes["server stream"](t.Context(), edge, endless...), grpcretry.ErrPushback)
		last.saw(1)
	})
}
