package interop

import (
	"context"
	"net"
	"net/http"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A middle is a service whose downstream always fails.
type middle struct {
	testpb.UnimplementedTestServiceServer
	opt        grpcretry.Option
	failure    error
	ownDelay   bool // it sets pushback of its own
	downstream atomic.Int32
}

func (m *middle) Unary(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	if m.ownDelay {
		_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", "1"))
	}
	return nil, grpcretry.Do(ctx, func(context.Context) error {
		m.downstream.Add(1)
		return m.failure
	}, m.opt)
}

func TestGrpcJSObeysTheServerInterceptor(t *testing.T) {
	node := findGrpcJS(t)
	intercept := grpc.ChainUnaryInterceptor(grpcretry.UnaryServerInterceptor())
	thrice, atMostOnce := grpcretry.WithMaxAttempts(3), grpcretry.AtMostOnce(true)
	down := status.Error(codes.Unavailable, "down")
	busy := &grpcretry.UpstreamError{Code: http.StatusServiceUnavailable, RetryAfter: 200 * time.Millisecond}
	for name, tc := range map[string]struct {
		server   grpc.ServerOption
		middle   *middle
		attempts int
	}{
		"without it":                      {grpc.EmptyServerOption{}, &middle{opt: thrice, failure: down}, 9},
		"with it":                         {intercept, &middle{opt: thrice, failure: down}, 3},
		"with a delay beside -2":          {intercept, &middle{opt: thrice, failure: busy}, 3},
		"at most once":                    {intercept, &middle{opt: atMostOnce, failure: down}, 1},
		"one attempt, left to the caller": {intercept, &middle{opt: grpcretry.WithMaxAttempts(1), failure: down}, 3},
		// grpc-js reads only the first value, which is the handler's. docs/chains.md warns of it.
		"but not after the handler's own delay": {intercept, &middle{opt: atMostOnce, failure: down, ownDelay: true}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			server := grpc.NewServer(tc.server)
			testpb.RegisterTestServiceServer(server, tc.middle)
			go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
			defer server.Stop()

			out, err := exec.CommandContext(bounded(t), node, "grpcjs/client.js", listener.Addr().String()).CombinedOutput()
			require.NoError(t, err, "%s", out)
			assert.Equal(t, "UNAVAILABLE\n", string(out))
			assert.EqualValues(t, tc.attempts, tc.middle.downstream.Load())
		})
	}
}
