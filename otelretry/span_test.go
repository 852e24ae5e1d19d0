package otelretry_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func unavailable(method string, attempt int64, delay float64, cause string) attrs {
	return labels(service+method,
		"grpcretry.attempt", attempt, "grpcretry.delay", delay, "grpcretry.cause", cause, "grpc.status", "UNAVAILABLE")
}

func TestSpanEvents(t *testing.T) {
	for method, call := range shapes {
		bubble(t, "retries of "+method, func(t *testing.T) {
			s := newSDK(t)
			r := newRig(t, steps(down, pushback("750")), s.dialOptions()...)
			events := s.traced(func(ctx context.Context) { require.NoError(t, call(r, ctx)) })
			r.saw(3)
			assert.Equal(t, []event{
				{"grpcretry.retry", unavailable(method, 1, 0.1, "backoff")},
				{"grpcretry.retry", unavailable(method, 2, 0.75, "pushback")},
			}, events)
		})
	}
	bubble(t, "hedge", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(stall), s.dialOptions()...)
		events := s.traced(func(ctx context.Context) { require.NoError(t, r.unary(ctx, grpcretry.WithHedging(10*ms))) })
		r.saw(2)
		assert.Equal(t, []event{
			{"grpcretry.hedge", labels(service+"Unary", "grpcretry.attempt", int64(2), "grpcretry.delay", 0.01)},
		}, events)
	})
	bubble(t, "resumption", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(downAfter), s.dialOptions()...)
		events := s.traced(func(ctx context.Context) { require.NoError(t, r.list(ctx, resume)) })
		r.saw(2)
		assert.Equal(t, []event{{"grpcretry.resume", unavailable("ServerStream", 1, 0.1, "backoff")}}, events)
	})
	bubble(t, "reconnect", func(t *testing.T) {
		s := newSDK(t)
		r := newRig(t, steps(), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context()))
		r.Stop()
		synctest.Wait()
		time.AfterFunc(time.Second, r.Restart)
		events := s.traced(func(ctx context.Context) { require.NoError(t, r.unary(ctx)) })
		r.saw(2)
		assert.Equal(t, []event{{"grpcretry.retry", unavailable("Unary", 1, 7, "reconnect")}}, events)
	})
}

func TestSpanEventsUnderDo(t *testing.T) {
	for name, tc := range map[string]struct {
		err  error
		want []any
	}{
		"HTTP status":    {fmt.Errorf("get: %w", &grpcretry.UpstreamError{Code: 503}), []any{"http.response.status_code", int64(503)}},
		"wrapped status": {fmt.Errorf("get: %w", down.Err), []any{"grpc.status", "UNAVAILABLE"}},
		"unknown code":   {status.Error(99, ""), []any{"grpc.status", "99"}},
		"no code":        {errors.New("any text"), nil},
		"nil pointer":    {(*grpcretry.UpstreamError)(nil), nil},
	} {
		bubble(t, name, func(t *testing.T) {
			s, attempts := newSDK(t), 0
			anything := grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Retryable })
			events := s.traced(func(ctx context.Context) {
				require.NoError(t, grpcretry.Do(ctx, func(context.Context) error {
					if attempts++; attempts == 1 {
						return tc.err
					}
					return nil
				}, s.telemetry, anything, grpcretry.WithJitter(0)))
			})
			assert.Equal(t, 2, attempts)
			want := doLabels(append(tc.want, "grpcretry.attempt", int64(1), "grpcretry.delay", 0.1, "grpcretry.cause", "backoff")...)
			assert.Equal(t, []event{{"grpcretry.retry", want}}, events)
		})
	}
}

func TestNoContentIsRecorded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const secret = "hunter2"
		md := metadata.Pairs("token", secret)
		s := newSDK(t)
		r := newRig(t, always(testserver.Step{Err: status.Error(codes.Unavailable, secret), Header: md, Trailer: md}), s.dialOptions()...)
		events := s.traced(func(ctx context.Context) {
			_, err := r.Unary(metadata.NewOutgoingContext(ctx, md), &testpb.Request{Payload: []byte(secret)})
			require.ErrorContains(t, err, secret)
		})
		r.saw(3)
		require.Len(t, events, 2)
		require.Len(t, s.points(), 4)
		assert.NotContains(t, fmt.Sprint(events, s.points()), secret)
	})
}
