package grpcretry_test

import (
	"context"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/grpcretry/grpcretry"
)

func retryInfo(d time.Duration) step {
	return fail(codes.ResourceExhausted, &errdetails.RetryInfo{RetryDelay: durationpb.New(d)})
}

func TestBackoffSchedule(t *testing.T) {
	for name, c := range map[string]struct {
		opts options
		want []time.Duration
	}{
		"default":    {nil, []time.Duration{0, 100 * ms, 300 * ms, 700 * ms, 1500 * ms, 3100 * ms, 6300 * ms, 11300 * ms, 16300 * ms}},
		"multiplier": {options{grpcretry.WithMultiplier(3), grpcretry.WithBackoff(ms, 5*ms)}, []time.Duration{0, ms, 4 * ms, 9 * ms}},
		"overflow":   {options{grpcretry.WithMultiplier(math.MaxFloat64)}, []time.Duration{0, 100 * ms, 5100 * ms, 10100 * ms, 15100 * ms}},
		"zero":       {options{grpcretry.WithMultiplier(math.MaxFloat64), grpcretry.WithBackoff(0, time.Second)}, make([]time.Duration, 5)},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, always(down), append(c.opts, noJitter, grpcretry.WithMaxAttempts(len(c.want)))...)
			require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
			r.sawAt(c.want...)
		})
	}
	runInSynctest(t, "the longest wait does not wrap around", func(t *testing.T) {
		r := newRig(t, always(down), grpcretry.WithBackoff(math.MaxInt64, math.MaxInt64))
		for range 20 {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(time.Hour, cancel)
			assertGaveUp(t, shapes["unary"](ctx, r), context.Canceled, 1, codes.Canceled)
		}
		r.saw(20)
	})
}

func TestWaitsAreSpread(t *testing.T) {
	for name, c := range map[string]struct {
		failure   step
		deadline  time.Duration
		low, high time.Duration
	}{
		"backoff":                  {down, time.Hour, 80 * ms, 120 * ms},
		"pushback":                 {pushback("700"), time.Hour, 700 * ms, 840 * ms},
		"RetryInfo":                {retryInfo(2 * time.Second), time.Hour, 2000 * ms, 2400 * ms},
		"pushback near a deadline": {pushback("700"), 720 * ms, 700 * ms, 710 * ms},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(slices.Repeat([]step{c.failure, {}}, 200)...))
			var waits []time.Duration
			for range 200 {
				start := time.Now()
				require.NoError(t, r.call(grpcretry.WithCallTimeout(c.deadline)))
				waits = append(waits, time.Since(start))
			}
			fifth := (c.high - c.low) / 5
			assertBetween(t, slices.Min(waits), c.low, c.low+fifth)
			assertBetween(t, slices.Max(waits), c.high-fifth, c.high)
			r.saw(400)
		})
	}
}

func TestPushbackReplacesAndRestartsTheBackoff(t *testing.T) {
	both := retryInfo(time.Hour)
	both.Trailer = pushback("0").Trailer
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(down, down, pushback("700"), down, retryInfo(2*time.Second), both, retryInfo(-1)), noJitter, grpcretry.WithMaxAttempts(8))
		require.NoError(t, call(t.Context(), r))
		r.sawAt(0, 100*ms, 300*ms, 1000*ms, 1100*ms, 3100*ms, 3100*ms, 3200*ms)
	})
}

func TestPushbackThatEndsTheCall(t *testing.T) {
	for _, values := range [][]string{{"-1"}, {"soon"}, {""}, {"1.5"}, {"86400000"}, {"60001"}, {"9223372036854775807"}, {"99999999999999999999"}} {
		eachShape(t, func(t *testing.T, call shape) {
			r := newRig(t, always(pushback(values...)))
			assertGaveUp(t, call(t.Context(), r), grpcretry.ErrPushback, 1, codes.Unavailable)
			assert.Zero(t, r.elapsed())
			r.saw(1)
		})
	}
	runInSynctest(t, "limits", func(t *testing.T) {
		r := newRig(t, always(retryInfo(time.Second)))
		assertGaveUp(t, r.call(grpcretry.WithMaxPushback(999*ms)), grpcretry.ErrPushback, 1, codes.ResourceExhausted)
		assertGaveUp(t, r.call(grpcretry.WithCallTimeout(time.Second)), grpcretry.ErrDeadlineTooNear, 1, codes.ResourceExhausted)
		r.sawAt(0, 0)
	})
	runInSynctest(t, "but not a minute exactly", func(t *testing.T) {
		r := newRig(t, steps(pushback("60000")), noJitter)
		require.NoError(t, r.call())
		r.sawAt(0, time.Minute)
	})
	runInSynctest(t, "a terminal code stays terminal", func(t *testing.T) {
		r := newRig(t, always(step{Err: fail(codes.NotFound).Err, Trailer: pushback("5").Trailer}))
		assertUntouched(t, r.call(), codes.NotFound)
		r.saw(1)
	})
}

func TestRetryInfoIsALeastWait(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(retryInfo(0), retryInfo(300*ms), retryInfo(300*ms), down), noJitter, grpcretry.WithMaxAttempts(5))
		require.NoError(t, call(t.Context(), r))
		r.sawAt(0, 100*ms, 400*ms, 800*ms, 1600*ms)
	})
	runInSynctest(t, "so zero is no busy loop", func(t *testing.T) {
		r := newRig(t, always(retryInfo(0)), noJitter, grpcretry.WithMaxAttempts(math.MaxInt), grpcretry.WithoutBudget())
		require.ErrorIs(t, r.call(grpcretry.WithCallTimeout(time.Minute)), grpcretry.ErrDeadlineTooNear)
		r.saw(17)
	})
}
