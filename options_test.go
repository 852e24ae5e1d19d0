package grpcretry_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// attemptsOf makes a call that fails, and returns how many attempts it sent.
func (r *rig) attemptsOf(method string, opts ...grpc.CallOption) int {
	r.t.Helper()
	before := r.Count()
	require.Error(r.t, r.conn.Invoke(r.t.Context(), method, &testpb.Request{}, &testpb.Response{}, opts...))
	return r.Count() - before
}

func TestTheNarrowerScopeWins(t *testing.T) {
	n := grpcretry.WithMaxAttempts
	const get = service + "Get"
	widening := options{
		grpcretry.ForMethod(get, n(8)),
		grpcretry.ForMethod(service, grpcretry.ForIdempotent(n(7))),
		grpcretry.ForMethod(service, n(6)),
		grpcretry.ForIdempotent(n(5)),
		n(4),
	}
	for i := range widening {
		runInSynctest(t, fmt.Sprint("from ", i), func(t *testing.T) {
			opts := slices.Clone(widening[i:])
			for range 2 {
				r := newRig(t, always(down), opts...)
				assert.Equal(t, 8-i, r.attemptsOf(get))
				assert.Equal(t, 4, r.attemptsOf("/other.Service/Get"))
				assert.Equal(t, 2, r.attemptsOf(get, n(2)))
				assert.Equal(t, 1, r.attemptsOf(get, grpcretry.ForMethod(get, n(1)), n(2)))
				assert.Equal(t, 8-i, r.attemptsOf(get), "a call option does not stick")
				slices.Reverse(opts)
			}
		})
	}
	runInSynctest(t, "default call options are the call's", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(down)), append(interceptors(widening...), grpc.WithDefaultCallOptions(n(2)))...)
		assert.Equal(t, 2, r.attemptsOf(get))
	})
	runInSynctest(t, "settings merge one by one", func(t *testing.T) {
		r := newRig(t, always(down), noJitter, grpcretry.ForMethod(service, grpcretry.WithBackoff(ms, ms)))
		r.attemptsOf(get, n(2))
		r.sawAt(0, ms)
	})
	runInSynctest(t, "the last wins within a scope", func(t *testing.T) {
		never := grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Terminal })
		r := newRig(t, always(down))
		assert.Equal(t, 2, r.attemptsOf(get, grpcretry.Disable(), n(2)))
		assert.Equal(t, 1, r.attemptsOf(get, n(2), grpcretry.Disable()))
		assert.Equal(t, 3, r.attemptsOf(get, never, grpcretry.WithRetryCodes(codes.Unavailable)))
		assert.Equal(t, 1, r.attemptsOf(get, grpcretry.WithRetryCodes(codes.Unavailable), never))
	})
	runInSynctest(t, "more methods than are remembered", func(t *testing.T) {
		r := newRig(t, always(down), grpcretry.Disable(), grpcretry.ForMethod("/a.B/", n(2)))
		for i := range memo.Limit {
			require.Equal(t, 1, r.attemptsOf(fmt.Sprint("/a.C/M", i)))
		}
		assert.Equal(t, 2, r.attemptsOf("/a.B/M"))
	})
}

func TestInvalidOptionsFailBeforeSending(t *testing.T) {
	for want, opt := range map[string]grpcretry.Option{
		"nil":                            nil,
		"WithMaxAttempts(0)":             grpcretry.WithMaxAttempts(0),
		"WithBackoff(-1ns, 0s)":          grpcretry.WithBackoff(-1, 0),
		"WithBackoff(2ms, 1ms)":          grpcretry.WithBackoff(2*ms, ms),
		"WithMultiplier(0.5)":            grpcretry.WithMultiplier(0.5),
		"WithMultiplier(+Inf)":           grpcretry.WithMultiplier(math.Inf(1)),
		"WithJitter(NaN)":                grpcretry.WithJitter(math.NaN()),
		"WithJitter(1.1)":                grpcretry.WithJitter(1.1),
		"WithRetryCodes([OK])":           grpcretry.WithRetryCodes(codes.OK),
		"WithClassifier(nil)":            grpcretry.WithClassifier(nil),
		"WithCallTimeout(-1ms)":          grpcretry.WithCallTimeout(-ms),
		"WithAttemptTimeout(-1ms)":       grpcretry.WithAttemptTimeout(-ms),
		"WithFirstResponseTimeout(-1ms)": grpcretry.WithFirstResponseTimeout(-ms),
		"WithMaxPushback(-1ms)":          grpcretry.WithMaxPushback(-ms),
		"WithReconnectWait(-1ms)":        grpcretry.WithReconnectWait(-ms),
		"WithReplayLimit(-1)":            grpcretry.WithReplayLimit(-1),
		"WithBudget(-1, 5)":              grpcretry.WithBudget(-1, 5),
		"WithBudget(0.1, -5)":            grpcretry.WithBudget(0.1, -5),
		"WithHedging(-1ms)":              grpcretry.WithHedging(-ms),
		"WithAdaptiveHedging(1)":         grpcretry.WithAdaptiveHedging(1),
		"WithResume(nil)":                grpcretry.WithResume[testpb.Request, testpb.Response](nil),
		"WithObserver(nil)":              grpcretry.WithObserver(nil),
		"WithLogger(nil)":                grpcretry.WithLogger(nil),
		`ForMethod("a.B/C")`:             grpcretry.ForMethod("a.B/C"),
		`ForMethod("/a.B")`:              grpcretry.ForIdempotent(grpcretry.ForMethod("/a.B")),
		`ForMethod("/a.B/*")`:            grpcretry.ForMethod("/x.Y/", grpcretry.ForMethod("/a.B/*")),
		`ForMethod("/a.B/C") inside`:     grpcretry.ForMethod("/x.Y/", grpcretry.ForMethod("/a.B/C", noJitter)),
		`TestService/Unray")`:            grpcretry.ForMethod(service + "Unray"),
	} {
		t.Run(want, func(t *testing.T) {
			invalid := grpcretry.Validate(noJitter, opt)
			require.ErrorContains(t, invalid, want)
			require.ErrorContains(t, invalid, ": want ")
			require.Equal(t, codes.Internal, status.Code(invalid))
			eachShape(t, func(t *testing.T, call shape) {
				shared, perCall := newRig(t, steps(), opt, grpcretry.WithMaxAttempts(2)), newRig(t, steps())
				finishes, option := onFinish()
				assert.Equal(t, invalid, call(t.Context(), shared, option))
				assert.Equal(t, invalid, call(t.Context(), perCall, opt, option))
				assert.Equal(t, []error{invalid, invalid}, finishes.all())
				shared.saw(0)
				perCall.saw(0)
			})
		})
	}
	runInSynctest(t, "only where they apply", func(t *testing.T) {
		opt := grpcretry.ForMethod(service+"Get", grpcretry.WithMaxAttempts(0))
		require.Error(t, grpcretry.Validate(opt))
		r := newRig(t, always(down), opt)
		assert.Zero(t, r.attemptsOf(service+"Get"))
		assert.Equal(t, 3, r.attemptsOf(unaryMethod))
	})
	runInSynctest(t, "a budget per call", func(t *testing.T) {
		opt := grpcretry.WithBudget(0.1, 10)
		require.NoError(t, grpcretry.Validate(opt))
		r := newRig(t, steps())
		require.ErrorContains(t, r.call(opt), "WithBudget")
		r.saw(0)
	})
}

func TestZeroTurnsATimeoutOff(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, always(step{Delay: time.Hour}),
			grpcretry.WithCallTimeout(ms), grpcretry.WithAttemptTimeout(ms), grpcretry.WithFirstResponseTimeout(ms))
		require.NoError(t, call(t.Context(), r,
			grpcretry.WithCallTimeout(0), grpcretry.WithAttemptTimeout(0), grpcretry.WithFirstResponseTimeout(0)))
		r.saw(1)
	})
}

func TestLongNamesDoNotShareAPolicy(t *testing.T) {
	runInSynctest(t, "though only their start is remembered", func(t *testing.T) {
		long := "/a.B/" + strings.Repeat("x", memo.MaxName)
		r := newRig(t, always(down), grpcretry.ForMethod(long+"Write", atMostOnce))
		assert.Equal(t, 3, r.attemptsOf(long+"Read"))
		assert.Equal(t, 1, r.attemptsOf(long+"Write"))
	})
}
