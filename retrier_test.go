package grpcretry_test

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func mustNew(t *testing.T, opts ...grpcretry.Option) *grpcretry.Retrier {
	t.Helper()
	retrier, err := grpcretry.New(opts...)
	require.NoError(t, err)
	return retrier
}

func TestNewRefusesMistakes(t *testing.T) {
	slip := grpcretry.ForMethod("/grpcretry.test.v1.TestSrevice/Get", atMostOnce)
	for want, opt := range map[string]grpcretry.Option{
		"WithMaxAttempts(0)":                 grpcretry.WithMaxAttempts(0),
		"WithStartupWait(-1ms)":              grpcretry.WithStartupWait(-ms),
		"want grpcretry.test.v1.TestService": slip,
	} {
		retrier, err := grpcretry.New(opt)
		assert.ErrorContains(t, err, want)
		assert.Nil(t, retrier)
	}
	mustNew(t, grpcretry.ForMethod("/shop.v1.Orders/Create", atMostOnce), grpcretry.ForMethod("/grpcretry.test.v2.TestService/", atMostOnce))
	mustNew(t, parse(t, `{"methodConfig": [{"name": [{"service": "grpcretry.test.v1.TestSrevice"}], "timeout": "1s"}]}`))
}

func TestUpdate(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		retrier := mustNew(t, grpcretry.ForMethod(service, grpcretry.WithMaxAttempts(4)))
		r := dialRig(t, testserver.Start(always(down)),
			grpc.WithUnaryInterceptor(retrier.UnaryClientInterceptor()), grpc.WithStreamInterceptor(retrier.StreamClientInterceptor()))

		time.AfterFunc(ms, func() { assert.NoError(t, retrier.Update(grpcretry.Disable())) })
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrMaxAttempts, 4, codes.Unavailable)
		assertUntouched(t, call(t.Context(), r), codes.Unavailable)
		r.saw(4 + 1)

		require.Error(t, retrier.Update(grpcretry.WithMaxAttempts(9), nil))
		assertUntouched(t, call(t.Context(), r), codes.Unavailable)

		require.NoError(t, retrier.Update(parse(t, forAll(`"retryPolicy": {"maxAttempts": 2, "retryableStatusCodes": [14]}`))))
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrMaxAttempts, 2, codes.Unavailable)
		r.saw(5 + 1 + 2)
	})
	runInSynctest(t, "refills no budget", func(t *testing.T) {
		retrier := mustNew(t)
		r := dialRig(t, testserver.Start(always(down)), retrier.DialOptions()...)
		r.drainBudget()
		require.NoError(t, retrier.Update(grpcretry.WithBudget(0.2, 120)))
		assert.Equal(t, 1, r.attemptsOf(unaryMethod))
	})
	runInSynctest(t, "is atomic under load", func(t *testing.T) {
		sets := []options{{grpcretry.WithMaxAttempts(2), grpcretry.WithBackoff(ms, ms)}, {grpcretry.WithMaxAttempts(3), grpcretry.WithBackoff(5*ms, 5*ms)}}
		update := func(retrier *grpcretry.Retrier, i int) {
			assert.NoError(t, retrier.Update(noJitter, grpcretry.WithoutBudget(), grpcretry.ForMethod(service, sets[i%2]...)))
		}
		retrier := new(grpcretry.Retrier)
		update(retrier, 0)
		r := dialRig(t, testserver.Start(always(down)), retrier.DialOptions()...)
		var calls sync.WaitGroup
		var attempts journal[int]
		for i := range 500 {
			calls.Go(func() { update(retrier, i) })
			calls.Go(func() {
				start := time.Now()
				assert.Error(t, r.call())
				attempts.add(map[time.Duration]int{ms: 2, 10 * ms: 3}[time.Since(start)])
			})
		}
		calls.Wait()
		total := 0
		for _, n := range attempts.all() {
			total += n
		}
		r.saw(total)
	})
}

func TestDescribe(t *testing.T) {
	retrier := mustNew(t,
		grpcretry.ForMethod(service+"Set", atMostOnce, hedged, grpcretry.WithCallTimeout(time.Second)),
		grpcretry.ForMethod(service+"Get", hedged, grpcretry.WithMaxAttempts(math.MaxInt), grpcretry.WithoutBudget(), panickingClassifier),
		grpcretry.ForMethod("/a.B/", grpcretry.Disable()))
	const backoff = "backoff 100ms to 5s (times 2, jitter 0.2), max pushback 1m0s, "
	const defaults = "max attempts 3, retries [Unavailable ResourceExhausted], " + backoff + "budget ratio 0.1 reserve 100, reconnect wait 7s, replay limit 262144 B"
	for method, want := range map[string]string{
		"":                defaults,
		"no\nsuch method": defaults,
		service + "Set":   "at most once, " + defaults + ", call timeout 1s",
		service + "Get":   "unlimited attempts, own classifier, " + backoff + "no budget, reconnect wait 7s, replay limit 262144 B, hedges after 10ms",
		"/a.B/C":          "retries disabled",
		"a.B/C":           "retries disabled",
	} {
		assert.Equal(t, want, retrier.Describe(method), method)
	}
}

func TestOnlyARetriersDoHasABudget(t *testing.T) {
	runInSynctest(t, "over 1,000 failing calls", func(t *testing.T) {
		attempts := func(do func(context.Context, func(context.Context) error, ...grpcretry.Option) error, opts ...grpcretry.Option) (n int) {
			for range 1000 {
				require.Error(t, do(t.Context(), func(context.Context) error { n++; return grpcretry.ErrRateLimited }, opts...))
			}
			return n
		}
		retrier := mustNew(t)
		assert.Equal(t, 3000, attempts(grpcretry.Do))
		assert.Equal(t, 1020, attempts(retrier.Do))
		assert.Equal(t, 1020, attempts(mustNew(t).Do), "one for each")
		assert.Equal(t, 2000, attempts(retrier.Do, grpcretry.WithoutBudget(), grpcretry.WithMaxAttempts(2)))
		assert.Zero(t, attempts(retrier.Do, grpcretry.WithBudget(1, 1)), "which a call cannot size")
	})
}

func TestDoWaitsForNoServer(t *testing.T) {
	runInSynctest(t, "whatever a proxy says", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(step{Err: status.Error(codes.Unavailable, "no healthy upstream")})))
		require.Error(t, mustNew(t, noJitter, grpcretry.WithStartupWait(time.Minute)).Do(t.Context(), calling(r)))
		r.sawAt(0, 100*ms, 300*ms)
	})
}

func TestAVeryBusyClientKeepsItsRetriesOnAFlakyServer(t *testing.T) {
	skipIfShort(t)
	inParallel(t, "at 10,000 calls a second, half of all attempts fail", func(t *testing.T) {
		const calls = 50_000
		retrier := mustNew(t)
		var running sync.WaitGroup
		var attempts, failed atomic.Int32
		for i := range uint64(calls) {
			dice := rand.New(rand.NewPCG(i, 1))
			running.Go(func() {
				if retrier.Do(t.Context(), func(context.Context) error {
					attempts.Add(1)
					return pick(dice, nil, down.Err)
				}) != nil {
					failed.Add(1)
				}
			})
			time.Sleep(ms / 10)
		}
		running.Wait()
		assert.InDelta(t, 0.125*calls, failed.Load(), 0.025*calls)
		assert.InDelta(t, 1.75*calls, attempts.Load(), 0.06*calls)
	})
}
