package otelretry_test

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats/opentelemetry"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

const pushbackKey = "grpc-retry-pushback-ms"

// A middle is a service that sets its own pushback, and then calls the next.
type middle struct {
	testpb.UnimplementedTestServiceServer
	next *rig
}

func (m middle) Unary(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	if err := grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "2000")); err != nil {
		return nil, err
	}
	return &testpb.Response{}, m.next.unary(ctx)
}

// grpc's plugin wraps the transport stream of a unary call, through which trailers are set.
func TestTheServerPluginDoesNotChangePushback(t *testing.T) {
	intercept := grpc.ChainUnaryInterceptor(grpcretry.UnaryServerInterceptor())
	for name, order := range map[string]func(plugin grpc.ServerOption) []grpc.ServerOption{
		"no plugin":    func(grpc.ServerOption) []grpc.ServerOption { return []grpc.ServerOption{intercept} },
		"plugin first": func(plugin grpc.ServerOption) []grpc.ServerOption { return []grpc.ServerOption{plugin, intercept} },
		"plugin last":  func(plugin grpc.ServerOption) []grpc.ServerOption { return []grpc.ServerOption{intercept, plugin} },
	} {
		bubble(t, name, func(t *testing.T) {
			last := newRig(t, always(down), grpcretry.DialOptions()...)
			plugin := opentelemetry.ServerOption(opentelemetry.Options{MetricsOptions: opentelemetry.MetricsOptions{MeterProvider: newSDK(t).meters}})
			server, listener := grpc.NewServer(order(plugin)...), bufconn.Listen(1<<16)
			testpb.RegisterTestServiceServer(server, middle{next: last})
			go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
			defer server.Stop()
			edge := newRig(t, steps(), grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))

			var trailer metadata.MD
			require.Error(t, edge.unary(t.Context(), grpc.Trailer(&trailer)))
			assert.Equal(t, []string{"2000", "-2"}, trailer[pushbackKey])
			last.saw(3)
		})
	}
}
