package grpcretry_test

// These tests check how a client reads the pushback that the server interceptors send.

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
)

func TestAlreadyRetriedAllowsOneMoreAttempt(t *testing.T) {
	retried := pushback("-2")
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(retried, step{}, retried, step{}, retried, down), noJitter)
		require.NoError(t, call(t.Context(), r))
		require.NoError(t, call(t.Context(), r), "a call that was saved leaves the score at zero")
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrAlreadyRetried, 2, codes.Unavailable)
		r.saw(6)
	})
	runInSynctest(t, "only while the score is zero", func(t *testing.T) {
		r := newRig(t, always(retried))
		assertGaveUp(t, r.call(), grpcretry.ErrAlreadyRetried, 2, codes.Unavailable)
		assertGaveUp(t, r.call(), grpcretry.ErrAlreadyRetried, 1, codes.Unavailable)
		assert.Equal(t, 2, r.attemptsOf(service+"Get"), "each method has its own score")
		time.Sleep(time.Minute)
		assertGaveUp(t, r.call(), grpcretry.ErrAlreadyRetried, 2, codes.Unavailable)
		r.saw(7)
	})
	runInSynctest(t, "within the attempt limit", func(t *testing.T) {
		r := newRig(t, steps(down, down, retried))
		assertGaveUp(t, r.call(), grpcretry.ErrAlreadyRetried, 3, codes.Unavailable)
		r.saw(3)
	})
}

func TestSeveralPushbackValues(t *testing.T) {
	withRetryInfo := step{Err: retryInfo(2 * time.Second).Err, Trailer: pushback("-2").Trailer}
	for name, c := range map[string]struct {
		failure step
		reason  error
		at      []time.Duration
	}{
		"-1 after a delay":        {pushback("10", "-1"), grpcretry.ErrPushback, []time.Duration{0}},
		"-1 after -2":             {pushback("-2", "-1"), grpcretry.ErrPushback, []time.Duration{0}},
		"-1 before -2":            {pushback("-1", "-2"), grpcretry.ErrPushback, []time.Duration{0}},
		"nonsense beside -2":      {pushback("-2", "soon"), grpcretry.ErrPushback, []time.Duration{0}},
		"-2 twice":                {pushback("-2", "-2"), grpcretry.ErrAlreadyRetried, []time.Duration{0, 100 * ms}},
		"-2 and a delay":          {pushback("2000", "-2"), grpcretry.ErrAlreadyRetried, []time.Duration{0, 2 * time.Second}},
		"-2 and a short delay":    {pushback("-2", "10"), grpcretry.ErrAlreadyRetried, []time.Duration{0, 100 * ms}},
		"-2 and too long a delay": {pushback("-2", "90000"), grpcretry.ErrPushback, []time.Duration{0}},
		"-2 and a RetryInfo":      {withRetryInfo, grpcretry.ErrAlreadyRetried, []time.Duration{0, 2 * time.Second}},
		"two delays":              {pushback("700", "10"), grpcretry.ErrMaxAttempts, []time.Duration{0, 700 * ms, 1400 * ms}},
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			r := newRig(t, always(c.failure), noJitter)
			require.ErrorIs(t, call(t.Context(), r), c.reason)
			r.sawAt(c.at...)
		})
	}
}
