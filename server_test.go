package grpcretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const pushbackKey = "grpc-retry-pushback-ms"

var serverInterceptors = []grpc.ServerOption{
	grpc.ChainUnaryInterceptor(grpcretry.UnaryServerInterceptor()),
	grpc.ChainStreamInterceptor(grpcretry.StreamServerInterceptor()),
}

// A middle is a generated service, so that both interceptors get their turn.
type middle struct {
	testpb.UnimplementedTestServiceServer
	work  func(context.Context) error
	calls atomic.Int32
}

func (m *middle) Unary(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	m.calls.Add(1)
	return &testpb.Response{}, m.work(ctx)
}

func (m *middle) ServerStream(_ *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	resp, err := m.Unary(stream.Context(), nil)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

func (m *middle) serve(tb testing.TB, opts ...grpc.ServerOption) grpc.DialOption {
	tb.Helper()
	server, listener := grpc.NewServer(opts...), bufconn.Listen(1<<16)
	testpb.RegisterTestServiceServer(server, m)
	go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
	tb.Cleanup(server.Stop)
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) })
}

// hop returns a client of a new service that does the work. It retries by default.
func hop(t *testing.T, work func(context.Context) error, dial ...grpc.DialOption) (*rig, *middle) {
	t.Helper()
	if len(dial) == 0 {
		dial = interceptors(noJitter)
	}
	m := &middle{work: work}
	return dialRig(t, testserver.Start(steps()), append(dial, m.serve(t, serverInterceptors...))...), m
}

func calling(next *rig, opts ...grpc.CallOption) func(context.Context) error {
	return func(ctx context.Context) error { return shapes["unary"](ctx, next, opts...) }
}

func eachHandlerShape(t *testing.T, name string, test func(*testing.T, shape)) {
	t.Helper()
	for _, kind := range []string{"unary", "server stream"} {
		runInSynctest(t, name+", "+kind, func(t *testing.T) { test(t, shapes[kind]) })
	}
}

var handlings = map[string]func(error) error{
	"as it is":  func(err error) error { return err },
	"wrapped":   func(err error) error { return fmt.Errorf("stock: %w", err) },
	"converted": func(err error) error { return status.Convert(err).Err() },
	"flattened": func(err error) error { return status.Errorf(codes.Unavailable, "stock: %v", err) },
}

func TestRetriesStopAtTheNearestHop(t *testing.T) {
	for name, handle := range handlings {
		for hops := 2; hops <= 5; hops++ {
			eachHandlerShape(t, fmt.Sprint(name, ", ", hops), func(t *testing.T, call shape) {
				last := newRig(t, steps(down, down, down, retryInfo(ms), retryInfo(ms), retryInfo(ms)))
				edge := last
				for range hops - 1 {
					next := edge
					edge, _ = hop(t, func(ctx context.Context) error { return handle(call(ctx, next)) })
				}
				require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrPushback)
				last.saw(3)
				require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrPushback, "a RetryInfo that is passed on is not the handler's own")
				last.saw(6)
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
				calls.Go(func() { assert.ErrorIs(t, edge.call(), grpcretry.ErrPushback) })
				time.Sleep(time.Second / time.Duration(rate))
			}
			calls.Wait()
			assert.EqualValues(t, 5*rate, first.calls.Load())
			assert.LessOrEqual(t, last.Count(), 3*5*rate)
		})
	}
}

func TestWhatMakesAHandlerSayDoNotRetry(t *testing.T) {
	ownFailure := func(work func(context.Context, *rig)) func(context.Context, *rig) error {
		return func(ctx context.Context, last *rig) error {
			work(ctx, last)
			return down.Err
		}
	}
	after := func(opts ...grpc.CallOption) func(context.Context, *rig) error {
		return ownFailure(func(ctx context.Context, last *rig) { _ = calling(last, opts...)(ctx) })
	}
	for name, c := range map[string]struct {
		last            step
		work            func(context.Context, *rig) error
		handlers, lasts int
	}{
		"the downstream said so":       {pushback("-1"), after(), 1, 1},
		"to a call that never retries": {pushback("-1"), after(grpcretry.Disable()), 1, 1},
		"an at-most-once call failed":  {down, after(atMostOnce), 1, 1},
		"or succeeded":                 {step{}, after(atMostOnce), 1, 1},
		"Do gave up": {step{}, ownFailure(func(ctx context.Context, _ *rig) {
			_ = grpcretry.Do(ctx, func(context.Context) error { return grpcretry.ErrRateLimited })
		}), 1, 0},
		"a call inside Do gave up": {down, ownFailure(func(ctx context.Context, last *rig) { _ = grpcretry.Do(ctx, calling(last)) }), 1, 3},
		"calls on several goroutines": {down, ownFailure(func(ctx context.Context, last *rig) {
			burst(5, func() error { return calling(last)(ctx) })
		}), 1, 15},

		"not a failure of its own": {step{}, after(), 3, 3},
		"nor a terminal answer":    {fail(codes.NotFound), after(), 3, 3},
		"nor a call never retried": {down, after(grpcretry.Disable()), 3, 3},
		"nor a call that it cancels": {down, ownFailure(func(ctx context.Context, last *rig) {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(ms, cancel)
			_ = calling(last)(ctx)
		}), 3, 3},
		"nor its own shutdown": {down, ownFailure(func(ctx context.Context, last *rig) {
			time.AfterFunc(ms, func() { _ = last.conn.Close() })
			_ = calling(last)(ctx)
		}), 3, 1},
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			last := newRig(t, always(c.last))
			edge, m := hop(t, func(ctx context.Context) error { return c.work(ctx, last) })
			assert.Equal(t, codes.Unavailable, status.Code(call(t.Context(), edge)))
			assert.EqualValues(t, c.handlers, m.calls.Load())
			last.saw(c.lasts)
		})
	}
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
			assert.LessOrEqual(t, float64(failed)/calls, 0.035)
			assert.InDelta(t, 1.39*calls, middles[flaky].calls.Load(), 0.04*calls)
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

func TestAHandlersOwnPushbackWins(t *testing.T) {
	for name, own := range map[string]func(context.Context) error{
		"trailer": func(ctx context.Context) error {
			return errors.Join(grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "2000")), down.Err)
		},
		"RetryInfo":  func(context.Context) error { return retryInfo(2 * time.Second).Err },
		"RetryAfter": func(context.Context) error { return &grpcretry.UpstreamError{Code: 503, RetryAfter: 2 * time.Second} },
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			last := newRig(t, always(retryInfo(ms)), grpcretry.WithMaxAttempts(1))
			edge, _ := hop(t, func(ctx context.Context) error {
				require.Error(t, calling(last)(ctx))
				return own(ctx)
			})
			require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrMaxAttempts)
			last.sawAt(0, 2*time.Second, 4*time.Second)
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
		assert.Greater(t, edge.elapsed(), 5*time.Minute)
		assert.Less(t, last.Count(), 100)
	})
	runInSynctest(t, "WithResume alone, for the window", func(t *testing.T) {
		edge, last := chain(t, steps(step{}, down, down, down, down, down, down))
		require.NoError(t, edge.call())
		require.NoError(t, shapes["server stream"](t.Context(), edge, resume))
		assert.Greater(t, edge.elapsed(), 6*time.Second)
		last.saw(8)
	})
	runInSynctest(t, "but does not repeat an at-most-once call", func(t *testing.T) {
		edge, last := chain(t, always(down), atMostOnce)
		require.ErrorIs(t, shapes["server stream"](t.Context(), edge, endless...), grpcretry.ErrPushback)
		last.saw(1)
	})
}

func TestARetryableErrorGetsAStatus(t *testing.T) {
	for _, c := range []struct {
		err   error
		code  codes.Code
		delay time.Duration
	}{
		{grpcretry.ErrRateLimited, codes.ResourceExhausted, 0},
		{fmt.Errorf("search: %w", &grpcretry.UpstreamError{Code: 429, RetryAfter: time.Second}), codes.ResourceExhausted, time.Second},
		{&grpcretry.UpstreamError{Code: 503}, codes.Unavailable, 0},
		{fmt.Errorf("query: %w", io.ErrUnexpectedEOF), codes.Unavailable, 0},
		{&grpcretry.UpstreamError{Code: 404, RetryAfter: time.Second}, codes.Unknown, 0},
		{errors.New("no such row"), codes.Unknown, 0},
		{context.DeadlineExceeded, codes.DeadlineExceeded, 0},
		{errors.Join(fail(codes.Aborted).Err, grpcretry.ErrRateLimited), codes.Aborted, 0},
	} {
		eachHandlerShape(t, c.err.Error(), func(t *testing.T, call shape) {
			edge, m := hop(t, func(context.Context) error { return c.err }, grpc.EmptyDialOption{})
			var trailer metadata.MD
			st := status.Convert(call(t.Context(), edge, grpc.Trailer(&trailer)))
			assert.Equal(t, c.code, st.Code())
			assert.Equal(t, c.err.Error(), st.Message())
			var delay time.Duration
			for _, detail := range st.Details() {
				delay = detail.(*errdetails.RetryInfo).GetRetryDelay().AsDuration()
			}
			assert.Equal(t, c.delay, delay)
			assert.Empty(t, trailer[pushbackKey])
			assert.EqualValues(t, 1, m.calls.Load())
		})
	}
}

func TestASuccessGainsNoTrailer(t *testing.T) {
	eachHandlerShape(t, "though calls failed, or outlive the handler", func(t *testing.T, call shape) {
		last := newRig(t, always(down))
		var late sync.WaitGroup
		edge, _ := hop(t, func(ctx context.Context) error {
			late.Go(func() { assert.Error(t, calling(last)(context.WithoutCancel(ctx))) })
			assert.Error(t, calling(last, atMostOnce)(ctx))
			return grpc.SetSendCompressor(ctx, "identity")
		})
		for range 2 {
			var trailer metadata.MD
			require.NoError(t, call(t.Context(), edge, grpc.Trailer(&trailer)))
			assert.Empty(t, trailer)
		}
		late.Wait()
		last.saw(2 * 4)
	})
}

// BenchmarkServerAllocations fails if a success allocates more than twice.
func BenchmarkServerAllocations(b *testing.B) {
	unary, stream, inner := grpcretry.UnaryServerInterceptor(), grpcretry.StreamServerInterceptor(), &contextOnly{ctx: b.Context()}
	for name, call := range map[string]func(){
		"unary": func() {
			_, _ = unary(b.Context(), nil, nil, func(context.Context, any) (any, error) { return nil, nil })
		},
		"stream": func() { _ = stream(nil, inner, nil, func(any, grpc.ServerStream) error { return nil }) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				call()
			}
			assert.LessOrEqual(b, testing.AllocsPerRun(100, call), 2.0)
		})
	}
}

type contextOnly struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *contextOnly) Context() context.Context { return s.ctx }

func TestADelayThatIsPassedOnIsNotTheHandlersOwn(t *testing.T) {
	for name, c := range map[string]struct {
		failure step
		opt     grpcretry.Option
	}{
		"a terminal RetryInfo": {retryInfo(ms), grpcretry.WithRetryCodes(codes.Unavailable)},
		"a copied trailer":     {pushback("10"), noJitter},
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			last := newRig(t, always(c.failure), atMostOnce, c.opt)
			edge, _ := hop(t, func(ctx context.Context) error {
				var trailer metadata.MD
				err := calling(last, grpc.Trailer(&trailer))(ctx)
				return errors.Join(err, grpc.SetTrailer(ctx, trailer))
			})
			require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrPushback)
			last.saw(1)
		})
	}
}
