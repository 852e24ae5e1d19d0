package otelretry_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats/opentelemetry"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestInstrumentsFollowA96(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, always(testserver.Step{Delay: 15 * ms, Err: down.Err}), s.dialOptions()...)
		require.ErrorIs(t, r.unary(t.Context(), grpcretry.WithHedging(10*ms), grpcretry.WithMaxAttempts(2)), grpcretry.ErrMaxAttempts)
		require.ErrorIs(t, r.unary(t.Context()), grpcretry.ErrMaxAttempts)
		r.saw(2 + 3)

		type instrument struct {
			unit   string
			bounds []float64
		}
		got := map[string]instrument{}
		for _, m := range s.collect() {
			i := instrument{unit: m.Unit}
			switch data := m.Data.(type) {
			case metricdata.Histogram[int64]:
				i.bounds = data.DataPoints[0].Bounds
			case metricdata.Histogram[float64]:
				i.bounds = data.DataPoints[0].Bounds
			}
			got[m.Name] = i
		}
		assert.Equal(t, map[string]instrument{
			retries:    {"{retry}", []float64{1, 2, 3, 4, 5}},
			hedges:     {"{hedge}", []float64{1, 2, 3, 4, 5}},
			retryDelay: {"s", opentelemetry.DefaultLatencyBounds},
			givenUp:    {"{call}", nil},

			liveRetries: {"{retry}", nil},
			liveHedges:  {"{hedge}", nil},
		}, got)
	})
}

func TestRetriesOfEachShape(t *testing.T) {
	for method, call := range shapes {
		bubble(t, method, func(t *testing.T) {
			s := newSDK(t)
			r := newRig(t, steps(down, down), s.dialOptions()...)
			require.NoError(t, call(r, t.Context()))
			r.saw(3)
			l := labels(service + method)
			assert.Equal(t, points{retries: {{l, 1, 2}}, retryDelay: {{l, 1, 0.3}}}, s.atEnd())
		})
	}
}

func TestOneAttemptRecordsNothing(t *testing.T) {
	for method, call := range shapes {
		bubble(t, method, func(t *testing.T) {
			s := newSDK(t)
			r := newRig(t, steps(testserver.Fail(codes.InvalidArgument)), s.dialOptions()...)
			assert.Empty(t, s.traced(func(ctx context.Context) {
				assert.Equal(t, codes.InvalidArgument, status.Code(call(r, ctx)))
				assert.NoError(t, call(r, ctx))
			}))
			r.saw(2)
			assert.Empty(t, s.points())
		})
	}
}

func TestWhatCounts(t *testing.T) {
	l := labels(service + "Unary")

	bubble(t, "a hedge is not a retry", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(stall, stall), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context(), grpcretry.WithHedging(10*ms)))
		r.saw(3)
		assert.Equal(t, points{hedges: {{l, 1, 2}}, retryDelay: {{l, 1, 0}}}, s.atEnd())
	})
	bubble(t, "a retry and then a hedge", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(down, stall), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context(), grpcretry.WithHedging(10*ms)))
		r.saw(3)
		assert.Equal(t, points{retries: {{l, 1, 1}}, hedges: {{l, 1, 1}}, retryDelay: {{l, 1, 0.1}}}, s.atEnd())
	})
	bubble(t, "resumptions are retries, though the attempt count starts over", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(downAfter, downAfter), s.dialOptions()...)
		require.NoError(t, r.list(t.Context(), resume))
		r.saw(3)
		l := labels(service + "ServerStream")
		assert.Equal(t, points{retries: {{l, 1, 2}}, retryDelay: {{l, 1, 0.2}}}, s.atEnd())
	})
	bubble(t, "a reconnect wait is delay but no retry", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context()))
		r.Stop()
		synctest.Wait()
		time.AfterFunc(time.Second, r.Restart)
		start := time.Now()
		require.NoError(t, r.unary(t.Context()))
		r.saw(2)
		assert.Equal(t, points{retryDelay: {{l, 1, time.Since(start).Seconds()}}}, s.atEnd())
	})
	bubble(t, "a terminal failure after a retry is not giving up", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(down, testserver.Fail(codes.NotFound)), s.dialOptions()...)
		require.Equal(t, codes.NotFound, status.Code(r.unary(t.Context())))
		r.saw(2)
		assert.Equal(t, points{retries: {{l, 1, 1}}, retryDelay: {{l, 1, 0.1}}}, s.atEnd())
	})
	bubble(t, "giving up at once is neither retry nor delay", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(pushback("-1")), s.dialOptions()...)
		require.ErrorIs(t, r.unary(t.Context()), grpcretry.ErrPushback)
		r.saw(1)
		assert.Equal(t, points{givenUp: {{labels(service+"Unary", "grpcretry.reason", "pushback"), 1, 0}}}, s.atEnd())
	})
}
