package grpcretry_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
)

func TestDo(t *testing.T) {
	terminal, slow := errors.New("no such row"), errors.New("waits for its context")
	busy := &grpcretry.UpstreamError{Code: 429, RetryAfter: 3 * time.Second}
	limited := grpcretry.ErrRateLimited
	second := grpcretry.WithAttemptTimeout(time.Second)

	for name, c := range map[string]struct {
		results []error // each must be asked for
		opt     grpcretry.Option
		took    time.Duration
		want    []error
		code    codes.Code
	}{
		"recovers":        {[]error{limited, busy, nil}, noJitter, 3100 * ms, nil, codes.OK},
		"terminal":        {[]error{limited, terminal}, noJitter, 100 * ms, []error{terminal}, codes.Unknown},
		"gives up":        {[]error{limited, limited, busy}, noJitter, 300 * ms, []error{grpcretry.ErrMaxAttempts, busy}, codes.Unknown},
		"at most once":    {[]error{limited}, grpcretry.AtMostOnce(true), 0, []error{grpcretry.ErrMaybeSent, limited}, codes.Unknown},
		"has no budget":   {[]error{limited, limited, nil}, grpcretry.WithBudget(0, 0), 300 * ms, nil, codes.OK},
		"attempt timeout": {[]error{slow, slow, slow}, second, 3300 * ms, []error{grpcretry.ErrMaxAttempts, context.DeadlineExceeded, slow}, codes.DeadlineExceeded},
		"call timeout":    {[]error{limited, slow}, grpcretry.WithCallTimeout(time.Second), time.Second, []error{context.DeadlineExceeded, limited}, codes.DeadlineExceeded},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			start, calls := time.Now(), 0
			err := grpcretry.Do(t.Context(), func(ctx context.Context) error {
				if calls++; errors.Is(c.results[calls-1], slow) {
					<-ctx.Done()
				}
				return c.results[calls-1]
			}, noJitter, c.opt)
			assert.Equal(t, len(c.results), calls)
			assert.Equal(t, c.took, time.Since(start))
			assert.Equal(t, c.code, status.Code(err))
			for _, want := range c.want {
				assert.ErrorIs(t, err, want)
			}
		})
	}
}

func TestDoReturnsASuccessThatCameLate(t *testing.T) {
	runInSynctest(t, "past both timeouts", func(t *testing.T) {
		require.NoError(t, grpcretry.Do(within(t, ms), func(context.Context) error {
			time.Sleep(time.Second)
			return nil
		}, grpcretry.WithAttemptTimeout(ms)))
	})
}

func TestDoRefusesBadInput(t *testing.T) {
	assert.ErrorContains(t, grpcretry.Do(t.Context(), nil), "Do(nil)")
	err := grpcretry.Do(t.Context(), func(context.Context) error { return nil }, grpcretry.WithMaxAttempts(0))
	assert.ErrorContains(t, err, "WithMaxAttempts(0)")
}

func TestNestedLoopsDoNotMultiply(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, always(down))
		err := grpcretry.Do(t.Context(), func(ctx context.Context) error { return call(ctx, r) }, grpcretry.WithRetryCodes(codes.Unavailable))
		assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		r.saw(3)
	})
}

func TestARetryableFailureAtTheDeadlineStaysReachable(t *testing.T) {
	runInSynctest(t, "on the first attempt", func(t *testing.T) {
		err := grpcretry.Do(within(t, ms), func(ctx context.Context) error {
			<-ctx.Done()
			return down.Err
		})
		assertGaveUp(t, err, context.DeadlineExceeded, 1, codes.DeadlineExceeded)
		assert.ErrorIs(t, err, down.Err)
	})
}

func TestDoGoesByTheRequestsMadeInsideIt(t *testing.T) {
	once := grpcretry.WithMaxAttempts(1)
	tooMany := func(seconds string) http.HandlerFunc { return reply(429, "", "Retry-After", seconds) }
	for name, c := range map[string]struct {
		method string
		answer http.HandlerFunc // to the first nine requests
		opt    grpcretry.Option
		reason error
		at     []time.Duration
	}{
		"one that was given up on": {"GET", reply500, noJitter, grpcretry.ErrAlreadyRetried, []time.Duration{0, 100 * ms, 300 * ms}},
		"one that was not retried": {"GET", reply500, once, grpcretry.ErrMaxAttempts, []time.Duration{0, 100 * ms, 300 * ms}},
		"too long a delay":         {"GET", tooMany("3600"), noJitter, grpcretry.ErrPushback, []time.Duration{0}},
		"a delay that Do can wait": {"GET", tooMany("5"), once, grpcretry.ErrMaxAttempts, []time.Duration{0, 5 * time.Second, 10 * time.Second}},
		"a GET whose body breaks":  {"GET", brokenBody, noJitter, grpcretry.ErrMaxAttempts, []time.Duration{0, 100 * ms, 300 * ms}},
		"a POST whose body breaks": {"POST", brokenBody, noJitter, grpcretry.ErrMaybeSent, []time.Duration{0}},
		"a POST that got 500":      {"POST", reply500, noJitter, grpcretry.ErrMaybeSent, []time.Duration{0}},
		"a POST that got 429":      {"POST", reply(429, ""), once, grpcretry.ErrMaxAttempts, []time.Duration{0, 100 * ms, 300 * ms}},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			site := newSite(t, false, slices.Repeat(play(c.answer), 9), c.opt)
			require.ErrorIs(t, grpcretry.Do(t.Context(), func(ctx context.Context) error {
				return errorOf(fetch(site.client, newRequest(ctx, c.method, nil)))
			}, noJitter), c.reason)
			site.sawAt(c.at...)
		})
	}
}

func TestDoGoesByTheCallsMadeInsideItAndNotTheirErrors(t *testing.T) {
	for name, c := range map[string]struct {
		failure  step
		reason   error
		attempts int
	}{
		"given up on": {down, grpcretry.ErrAlreadyRetried, 3},
		"told -1":     {pushback("-1"), grpcretry.ErrPushback, 1},
		"told -2":     {pushback("-2"), grpcretry.ErrAlreadyRetried, 2},
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			r := newRig(t, always(c.failure))
			err := mustNew(t).Do(t.Context(), func(ctx context.Context) error { return handlings["flattened"](call(ctx, r)) })
			assertGaveUp(t, err, c.reason, 1, codes.Unavailable)
			r.saw(c.attempts)
		})
	}
}
