package grpcretry_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestEventsOfARetriedCall(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		events, observer := observe()
		var heard journal[time.Duration]
		r := newRig(t, steps(down, pushback("700")), noJitter, observer)
		require.NoError(t, call(t.Context(), r, grpcretry.WithObserver(func(context.Context, grpcretry.Event) { heard.add(r.elapsed()) })))
		r.saw(3)

		got, method := events.all(), r.Attempts()[0].Method
		require.Equal(t, []string{"retry", "retry", "end"}, kinds(got))
		assert.Equal(t, []time.Duration{0, 100 * ms, 800 * ms}, heard.all(), "observers add up, and hear before the wait")
		assert.Equal(t, grpcretry.CauseBackoff, got[0].Cause)
		assert.Equal(t, grpcretry.CausePushback, got[1].Cause)
		assert.Equal(t, 700*ms, got[1].Delay)
		assert.Equal(t, 2, got[1].Attempt.Number)
		assert.ErrorIs(t, got[1].Attempt.Err, down.Err)
		assert.Equal(t, grpcretry.Event{
			Kind: grpcretry.EventEnd, Attempt: grpcretry.Attempt{Method: method}, Target: testserver.Target,
			StaticMethod: true, Attempts: 3, Waited: 800 * ms,
		}, got[2])
	})
}

func TestEventsOfASingleAttempt(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		events, observer := observe()
		r := newRig(t, steps(step{}, fail(codes.NotFound), stall, down, down), observer)
		require.NoError(t, call(t.Context(), r))
		require.Error(t, call(t.Context(), r))
		require.Error(t, call(within(t, ms), r))
		assert.Empty(t, events.all())

		errs := []error{call(within(t, ms), r), call(t.Context(), r, grpcretry.Disable())}
		got := events.all()
		require.Equal(t, []string{"end", "end"}, kinds(got))
		assert.Same(t, errs[0], got[0].Err)
		assert.Same(t, errs[1], got[1].Err)
		assert.Equal(t, []error{grpcretry.ErrDeadlineTooNear, grpcretry.ErrDisabled}, []error{got[0].Reason, got[1].Reason})
		r.saw(5)
	})
}
