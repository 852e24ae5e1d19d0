package grpcretry_test

import (
	"cmp"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var atMostOnce = grpcretry.AtMostOnce(true)

func TestAtMostOnceRepeatsNothingThatMayHaveRun(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := dialRig(t, testserver.Start(always(stall)), append(interceptors(atMostOnce, grpcretry.WithHedging(ms)), builtInRetry)...)
		time.AfterFunc(time.Second, r.Cut)
		err := grpcretry.Do(t.Context(), func(ctx context.Context) error { return call(ctx, r) })
		assertGaveUp(t, err, grpcretry.ErrMaybeSent, 1, codes.Unavailable)
		r.saw(1)
	})
	runInSynctest(t, "a stream that has sent nothing, under a service config", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(down)), append(interceptors(atMostOnce), builtInRetry)...)
		assertGaveUp(t, assertReceives(t, r.bidi(), nil), grpcretry.ErrMaybeSent, 1, codes.Unavailable)
		r.saw(1)
	})
	runInSynctest(t, "a stream that Do never reads", func(t *testing.T) {
		r := newRig(t, always(down), atMostOnce)
		require.ErrorIs(t, grpcretry.Do(t.Context(), func(ctx context.Context) error {
			_, err := r.Bidi(ctx)
			return cmp.Or(err, grpcretry.ErrRateLimited)
		}), grpcretry.ErrMaybeSent)
		r.saw(1)
	})
	runInSynctest(t, "a call that Do does not wait for", func(t *testing.T) {
		r := newRig(t, always(stall), atMostOnce)
		require.ErrorIs(t, grpcretry.Do(t.Context(), func(ctx context.Context) error {
			go func() { assert.Error(t, shapes["unary"](ctx, r)) }()
			time.Sleep(ms)
			return grpcretry.ErrRateLimited
		}), grpcretry.ErrMaybeSent)
		r.saw(1)
	})
	runInSynctest(t, "given inside a struct", func(t *testing.T) {
		r := newRig(t, always(down))
		assert.Equal(t, 1, r.attemptsOf(unaryMethod, struct{ grpcretry.Option }{atMostOnce}))
	})
	runInSynctest(t, "below a second interceptor", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(down)), append(interceptors(), grpcretry.DialOptions()...)...)
		require.ErrorIs(t, r.call(atMostOnce), grpcretry.ErrMaybeSent)
		r.saw(1)
	})
}

func TestAnEnclosingDoRespectsAtMostOnce(t *testing.T) {
	anything := grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Retryable })
	for name, c := range map[string]struct {
		step         step
		inner, outer grpcretry.Option
	}{
		"whatever its classifier says": {down, noJitter, anything},
		"when its attempt times out":   {stall, noJitter, grpcretry.WithAttemptTimeout(time.Second)},
		"when the error is untouched":  {down, grpcretry.Disable(), noJitter},
		"when a later step fails":      {step{}, noJitter, noJitter},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := newRig(t, always(c.step), atMostOnce, c.inner)
				err := grpcretry.Do(t.Context(), func(ctx context.Context) error {
					return cmp.Or(grpcretry.Do(ctx, func(ctx context.Context) error { return call(ctx, r) }), grpcretry.ErrRateLimited)
				}, c.outer)
				require.ErrorIs(t, err, grpcretry.ErrMaybeSent)
				r.saw(1)
			})
		})
	}
}

func TestAtMostOnceRetriesWhatWasNeverSent(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(), atMostOnce)
		r.stopFor(500 * ms)
		require.NoError(t, call(t.Context(), r, grpcretry.WithMaxAttempts(6)), "by ordinary attempts")
		r.stopFor(1500 * ms)
		require.NoError(t, call(t.Context(), r), "by waiting")
		r.saw(2)
	})
}

func TestWhenInDoubtItWasSent(t *testing.T) {
	runInSynctest(t, "a lower interceptor drops the options", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(down)), below(func(invoke invocation, _ []grpc.CallOption) error { return invoke() }, atMostOnce)...)
		require.ErrorIs(t, r.call(), grpcretry.ErrMaybeSent)
		r.saw(1)
	})
}

func TestAtMostOnceButForIdempotentMethods(t *testing.T) {
	runInSynctest(t, "the recipe", func(t *testing.T) {
		r := newRig(t, always(down), atMostOnce, grpcretry.ForIdempotent(grpcretry.AtMostOnce(false)))
		for method, want := range map[string]int{service + "Get": 3, service + "Set": 3, unaryMethod: 1, "/unknown.Service/Get": 1, "/grpcretry.test.v1.Request/id": 1} {
			assert.Equal(t, want, r.attemptsOf(method), method)
		}
	})
}
