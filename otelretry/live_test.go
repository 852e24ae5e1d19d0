package otelretry_test

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var noBackend = testserver.Step{Err: status.Error(codes.Unavailable, "no healthy upstream")}

func counted(method, code, cause string, count int) point {
	return point{labels(service+method, "grpc.status", code, "grpcretry.cause", cause), count, 0}
}

// whileRunning returns the points of a call that is still running after d.
func (s *sdk) whileRunning(d time.Duration, call func(context.Context) error) points {
	ctx, cancel := context.WithCancel(s.t.Context())
	ended := make(chan error)
	go func() { ended <- call(ctx) }()
	time.Sleep(d)
	synctest.Wait()
	got := s.points()
	cancel()
	require.Equal(s.t, codes.Canceled, status.Code(<-ended))
	return got
}

func TestCountsBeforeTheCallEnds(t *testing.T) {
	for method, call := range shapes {
		bubble(t, "retries of "+method, func(t *testing.T) {
			s := newSDK(t)
			r := newRig(t, steps(down, down, testserver.Fail(codes.ResourceExhausted), pushback("50"), stall), s.dialOptions()...)
			got := s.whileRunning(time.Second, func(ctx context.Context) error { return call(r, ctx, grpcretry.WithMaxAttempts(5)) })
			r.saw(5)
			assert.Len(t, got, 1)
			assert.ElementsMatch(t, []point{
				counted(method, "UNAVAILABLE", "backoff", 2),
				counted(method, "RESOURCE_EXHAUSTED", "backoff", 1),
				counted(method, "UNAVAILABLE", "pushback", 1),
			}, got[liveRetries])
		})
	}
	bubble(t, "hedges", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, always(stall), s.dialOptions()...)
		got := s.whileRunning(time.Second, func(ctx context.Context) error { return r.unary(ctx, grpcretry.WithHedging(10*ms)) })
		r.saw(3)
		assert.Equal(t, points{liveHedges: {{labels(service + "Unary"), 2, 0}}}, got)
	})
	bubble(t, "a wait for a proxy's backend", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(testserver.Step{}, noBackend, noBackend, noBackend), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context()))
		got := s.whileRunning(400*time.Millisecond, func(ctx context.Context) error { return r.unary(ctx) })
		r.saw(4)
		assert.ElementsMatch(t, []point{counted("Unary", "UNAVAILABLE", "backoff", 2), counted("Unary", "UNAVAILABLE", "no_backend", 1)}, got[liveRetries])
	})
	bubble(t, "a wait for the budget", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, always(down), grpcretry.DialOptions(s.telemetry, grpcretry.WithBudget(0, 0), grpcretry.WithMaxAttempts(10))...)
		got := s.whileRunning(time.Second, func(ctx context.Context) error { return r.unary(ctx) })
		r.saw(1)
		assert.Equal(t, points{liveRetries: {counted("Unary", "UNAVAILABLE", "budget", 1)}}, got)
	})
}

func TestEndlessWatchMovesAMetric(t *testing.T) {
	// tenSecondsInto returns the points 10 s after breakIt, and the attempts by then.
	tenSecondsInto := func(t *testing.T, breakIt func(*rig)) (points, int) {
		s := newSDK(t)
		var broken atomic.Bool
		r := newRig(t, func(testserver.Attempt) testserver.Step {
			if broken.Load() {
				return noBackend
			}
			return testserver.Step{Handle: func(stream testserver.Stream) error {
				_ = stream.Send(&testpb.Response{Id: 1})
				return testserver.Sleep(stream.Context(), time.Hour)
			}}
		}, s.dialOptions()...)
		time.AfterFunc(time.Minute, func() {
			broken.Store(true)
			breakIt(r)
		})
		got := s.whileRunning(70*time.Second, func(ctx context.Context) error {
			return r.list(ctx, resume, grpcretry.WithMaxAttempts(math.MaxInt), grpcretry.WithoutBudget())
		})
		return got, r.Count()
	}
	bubble(t, "direct", func(t *testing.T) {
		got, attempts := tenSecondsInto(t, (*rig).Stop)
		assert.Equal(t, 1, attempts)
		assert.ElementsMatch(t, []point{
			counted("ServerStream", "UNAVAILABLE", "reconnect", 1),
			counted("ServerStream", "UNAVAILABLE", "backoff", 5),
		}, got[liveResumptions])
	})
	bubble(t, "behind a proxy", func(t *testing.T) {
		got, attempts := tenSecondsInto(t, (*rig).Cut)
		assert.Equal(t, 7, attempts)
		assert.Equal(t, points{liveResumptions: {counted("ServerStream", "UNAVAILABLE", "backoff", 7)}}, got)
	})
}

func TestUndefinedCodesShareOneSeries(t *testing.T) {
	anything := grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Retryable })
	bubble(t, "gRPC", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(testserver.Fail(17), testserver.Fail(99)), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context(), anything))
		r.saw(3)
		assert.Equal(t, []point{counted("Unary", "other", "backoff", 2)}, s.points()[liveRetries])
	})
	bubble(t, "HTTP", func(t *testing.T) {
		s, code := newSDK(t), 598
		require.Error(t, grpcretry.Do(t.Context(), func(context.Context) error {
			code++
			return &grpcretry.UpstreamError{Code: code}
		}, s.telemetry, anything, grpcretry.WithMaxAttempts(4)))
		assert.Equal(t, 598+4, code)
		assert.ElementsMatch(t, []point{
			{doLabels("http.response.status_code", int64(599), "grpcretry.cause", "backoff"), 1, 0},
			{doLabels("http.response.status_code", int64(0), "grpcretry.cause", "backoff"), 2, 0},
		}, s.points()[liveRetries])
	})
}
