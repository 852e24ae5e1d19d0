package otelretry_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestReasons(t *testing.T) {
	with := func(opts ...grpc.CallOption) func(*rig) error {
		return func(r *rig) error { return r.list(r.t.Context(), opts...) }
	}
	for reason, tc := range map[string]struct {
		script   testserver.Script
		call     func(*rig) error
		attempts int
	}{
		"max_attempts":      {always(down), with(), 3},
		"deadline_too_near": {always(down), with(grpcretry.WithCallTimeout(50 * ms)), 1},
		"deadline_exceeded": {steps(down, stall), with(grpcretry.WithCallTimeout(time.Second)), 2},
		"pushback":          {always(pushback("-1")), with(), 1},
		"maybe_sent":        {always(down), with(grpcretry.AtMostOnce(true)), 1},
		"disabled":          {always(down), with(grpcretry.Disable()), 1},
		"committed":         {always(downAfter), with(), 1},
		"canceled": {always(down), func(r *rig) error {
			ctx, cancel := context.WithCancelCause(r.t.Context())
			time.AfterFunc(50*ms, func() { cancel(errors.New("a cause of any text")) })
			return r.list(ctx)
		}, 1},
		"conn_closed": {always(down), func(r *rig) error {
			time.AfterFunc(50*ms, func() { _ = r.conn.Close() })
			return r.list(r.t.Context())
		}, 1},
	} {
		bubble(t, reason, func(t *testing.T) {
			s := newSDK(t)
			r := newRig(t, tc.script, s.dialOptions()...)
			require.Error(t, tc.call(r))
			r.saw(tc.attempts)
			assert.Equal(t, []point{{labels(service+"ServerStream", "grpcretry.reason", reason), 1, 0}}, s.points()[givenUp])
		})
	}

	bubble(t, "budget_exhausted", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, always(down), grpcretry.DialOptions(s.telemetry, grpcretry.WithBudget(0, 0))...)
		require.ErrorIs(t, r.unary(t.Context()), grpcretry.ErrBudgetExhausted)
		r.saw(1)
		assert.Equal(t, []point{{labels(service+"Unary", "grpcretry.reason", "budget_exhausted"), 1, 0}}, s.points()[givenUp])
	})
	bubble(t, "other", func(t *testing.T) {
		s := newSDK(t)
		ctx, attempts := &oddContext{Context: t.Context()}, 0
		require.Error(t, grpcretry.Do(ctx, func(context.Context) error {
			attempts++
			ctx.err = errors.New("any text")
			return down.Err
		}, s.telemetry))
		assert.Equal(t, 1, attempts)
		assert.Equal(t, []point{{doLabels("grpcretry.reason", "other"), 1, 0}}, s.points()[givenUp])
	})
}

// oddContext ends with an error of its own.
type oddContext struct {
	context.Context
	err error
}

func (c *oddContext) Err() error { return c.err }

func doLabels(pairs ...any) attrs { return labels("other", append(pairs, "grpc.target", "none")...) }

func TestDynamicMethodsShareOneSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, always(down), s.dialOptions()...)
		for i := range 5 {
			err := r.conn.Invoke(t.Context(), "/proxied.Service/M"+strconv.Itoa(i), new(testpb.Request), new(testpb.Response))
			require.ErrorIs(t, err, grpcretry.ErrMaxAttempts)
		}
		r.saw(15)
		assert.Equal(t, []point{{labels("other"), 5, 10}}, s.points()[retries])
	})
}

func TestDoIsSetApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, attempts := newSDK(t), 0
		err := grpcretry.Do(t.Context(), func(context.Context) error {
			attempts++
			return grpcretry.ErrRateLimited
		}, s.telemetry, grpcretry.WithJitter(0))
		require.ErrorIs(t, err, grpcretry.ErrMaxAttempts)
		assert.Equal(t, 3, attempts)
		assert.Equal(t, points{
			retries:    {{doLabels(), 1, 2}},
			retryDelay: {{doLabels(), 1, 0.3}},
			givenUp:    {{doLabels("grpcretry.reason", "max_attempts"), 1, 0}},
		}, s.atEnd())
	})
}

func TestViewDropsTarget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t, withoutTarget())
		r := newRig(t, steps(down), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context()))
		r.saw(2)
		assert.Equal(t, []point{{attrs{"grpc.method": service + "Unary"}, 1, 1}}, s.points()[retries])
	})
}
