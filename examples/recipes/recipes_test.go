package recipes

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var down = testserver.Fail(codes.Unavailable)

// attempts returns how many the server saw while use ran.
func attempts(t *testing.T, script testserver.Script, opts []grpc.DialOption, use func(*testing.T, *grpc.ClientConn)) (count int) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		server := testserver.Start(script)
		defer server.Stop()
		conn, err := server.Dial(opts...)
		require.NoError(t, err)
		use(t, conn)
		require.NoError(t, conn.Close())
		count = server.Count()
	})
	return count
}

func failing(t *testing.T, step testserver.Step, method string, opts ...grpc.DialOption) int {
	t.Helper()
	return attempts(t, testserver.Always(step), opts, func(t *testing.T, conn *grpc.ClientConn) {
		require.Error(t, conn.Invoke(t.Context(), method, &pb.Request{}, &pb.Response{}))
	})
}

func TestDial(t *testing.T) {
	conn, err := dial(testserver.Target, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	// Only the interceptor refuses this option, and it does so without dialing.
	assert.ErrorContains(t, conn.Invoke(t.Context(), "/a.B/C", nil, nil, grpcretry.WithMaxAttempts(0)), "WithMaxAttempts")
	require.NoError(t, conn.Close())
}

func TestSetUps(t *testing.T) {
	opts, err := scoped()
	require.NoError(t, err)
	assert.Equal(t, 5, failing(t, down, "/shop.v1.Catalog/Get", opts...))
	assert.Equal(t, 1, failing(t, down, "/shop.v1.Catalog/Reindex", opts...))

	assert.Equal(t, 3, failing(t, down, pb.TestService_Get_FullMethodName, safeWrites()...))
	assert.Equal(t, 1, failing(t, down, pb.TestService_Unary_FullMethodName, safeWrites()...))

	overloaded := testserver.Step{Err: down.Err, Trailer: metadata.Pairs("x-envoy-overloaded", "true")}
	assert.Equal(t, 1, failing(t, overloaded, "/a.B/C", grpcretry.DialOptions(behindEnvoy())...))
	assert.Equal(t, 3, failing(t, down, "/a.B/C", grpcretry.DialOptions(behindEnvoy())...))

	path := filepath.Join(t.TempDir(), "config.json")
	config := `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 4, "retryableStatusCodes": [14]}}]}`
	require.NoError(t, os.WriteFile(path, []byte(config), 0o600))
	opts, err = fromFile(path)
	require.NoError(t, err)
	assert.Equal(t, 4, failing(t, down, "/a.B/C", opts...))
}

func TestOrder(t *testing.T) {
	var ran []string
	named := func(name string) grpc.UnaryClientInterceptor {
		return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			ran = append(ran, name)
			return invoke(ctx, method, req, reply, cc, opts...)
		}
	}
	assert.Equal(t, 3, failing(t, down, "/a.B/C", ordered(named("metrics"), named("auth"))))
	assert.Equal(t, []string{"metrics", "auth", "auth", "auth"}, ran)
}

func TestPushbackUntilTheDeadline(t *testing.T) {
	busy := testserver.Step{Handle: func(s testserver.Stream) error { return comeBackIn(s.Context(), 7*time.Second) }}
	assert.Equal(t, 9, attempts(t, testserver.Always(busy), grpcretry.DialOptions(grpcretry.WithJitter(0)), func(t *testing.T, conn *grpc.ClientConn) {
		_, err := untilTheDeadline(t.Context(), pb.NewTestServiceClient(conn), &pb.Request{})
		require.ErrorIs(t, err, grpcretry.ErrDeadlineTooNear)
	}))
}

func TestWatchForEver(t *testing.T) {
	script := append([]testserver.Step{{Err: down.Err, After: 1}}, slices.Repeat([]testserver.Step{down}, 500)...)
	assert.Equal(t, 502, attempts(t, testserver.Steps(script...), grpcretry.DialOptions(), func(t *testing.T, conn *grpc.ClientConn) {
		stream, err := watchForEver(t.Context(), pb.NewTestServiceClient(conn), &pb.Request{Last: 2})
		require.NoError(t, err)
		for want := range int64(2) {
			got, err := stream.Recv()
			require.NoError(t, err)
			assert.Equal(t, want+1, got.GetId())
		}
		_, err = stream.Recv()
		assert.Equal(t, io.EOF, err)
	}))
}
