package interop

import (
	"context"
	"net"
	"os/exec"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A middle is a service whose downstream always fails.
type middle struct {
	testpb.UnimplementedTestServiceServer
	opt        grpcretry.Option
	downstream atomic.Int32
}

func (m *middle) Unary(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return nil, grpcretry.Do(ctx, func(context.Context) error {
		m.downstream.Add(1)
		return status.Error(codes.Unavailable, "down")
	}, m.opt)
}

func TestGrpcJSObeysTheServerInterceptor(t *testing.T) {
	node := findGrpcJS(t)
	intercept := grpc.ChainUnaryInterceptor(grpcretry.UnaryServerInterceptor())
	for name, tc := range map[string]struct {
		server   grpc.ServerOption
		opt      grpcretry.Option
		attempts int
	}{
		"without it":   {grpc.EmptyServerOption{}, grpcretry.WithMaxAttempts(3), 9},
		"with it":      {intercept, grpcretry.WithMaxAttempts(3), 3},
		"at most once": {intercept, grpcretry.AtMostOnce(true), 1},
	} {
		t.Run(name, func(t *testing.T) {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			server, m := grpc.NewServer(tc.server), &middle{opt: tc.opt}
			testpb.RegisterTestServiceServer(server, m)
			go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
			defer server.Stop()

			out, err := exec.CommandContext(bounded(t), node, "grpcjs/client.js", listener.Addr().String()).CombinedOutput()
			require.NoError(t, err, "%s", out)
			assert.Equal(t, "UNAVAILABLE\n", string(out))
			assert.EqualValues(t, tc.attempts, m.downstream.Load())
		})
	}
}
