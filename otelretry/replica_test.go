package otelretry_test

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

// The logger is tested here too: importing steer would change every call in grpcretry's own tests.
func TestReplicaChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const connections, target = 3, "replicas:///service"
		start := time.Now()
		fleet := replicas.Start(3, func(replica int, a testserver.Attempt) testserver.Step {
			if since := a.At.Sub(start); replica == 0 && since >= time.Second && since < 3*time.Second {
				return replicas.Fail
			}
			return replicas.Answer
		})
		defer fleet.Stop()

		s := newSDK(t)
		var log strings.Builder
		opts := grpcretry.DialOptions(s.telemetry, grpcretry.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		var clients []testpb.TestServiceClient
		for range connections {
			conn, _, err := fleet.Dial(fleet.Addresses(), append(opts, steer.DialOption())...)
			require.NoError(t, err)
			defer conn.Close() //nolint:errcheck // It fails only if already closed.
			clients = append(clients, testpb.NewTestServiceClient(conn))
		}
		var calls []replicas.Call
		events := s.traced(func(ctx context.Context) {
			calls = replicas.Load(100, 9*time.Second, func(_ context.Context, i int) error {
				_, err := clients[i%connections].Unary(ctx, &testpb.Request{})
				return err
			})
		})

		got, counts := s.points(), fleet.Counts()
		require.Len(t, got[liveRetries], 1)
		assert.Equal(t, len(calls)+got[liveRetries][0].count, counts[0]+counts[1]+counts[2], "attempts at the servers")
		assert.Equal(t, []point{{attrs{"grpc.target": target, "grpcretry.symptom": "failing"}, connections, 0}}, got[avoided])
		assert.Equal(t, []point{{attrs{"grpc.target": target}, connections, 0}}, got[restored])

		where := []any{"grpc.target", target, "grpcretry.replica", replicas.Address(0)}
		assert.Contains(t, events, event{"grpcretry.avoid", labels(service+"Unary", append(where, "grpcretry.symptom", "failing")...)})
		assert.Contains(t, events, event{"grpcretry.restore", labels(service+"Unary", where...)})

		const whose = ` method=\S+ target=` + target + ` replica=replica-0`
		assert.Regexp(t, `^\S+ level=WARN msg="grpcretry: replica avoided"`+whose+` symptom=failing\n`+
			`\S+ level=INFO msg="grpcretry: replica restored"`+whose+`\n$`, log.String(), "one record for all connections")
	})
}
