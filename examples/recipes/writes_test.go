package recipes

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// numberedWrites gives each call an id of its own.
func numberedWrites() caller {
	var id atomic.Int64
	return func(ctx context.Context, client pb.TestServiceClient) error {
		_, err := client.Unary(ctx, &pb.Request{Id: id.Add(1)})
		return err
	}
}

// losesEveryFifthReply runs each write.
func losesEveryFifthReply(a testserver.Attempt) testserver.Step {
	if a.Number%5 != 0 {
		return testserver.Step{}
	}
	return testserver.Step{Handle: func(s testserver.Stream) error {
		_, _ = s.Recv()
		return down.Err
	}}
}

func TestWritesRunOnce(t *testing.T) {
	for name, opts := range map[string][]grpc.DialOption{"at most once": safeWrites(), "one attempt": beneathRetries()} {
		underLoads(t, name+", with lost replies", func(t *testing.T, l load) {
			server := start(t, losesEveryFifthReply)
			r := l.connect(t, server, opts...).run(10*time.Second, numberedWrites())
			assert.Equal(t, r.calls/5, r.failed)
			assert.Equal(t, r.calls, server.Count())
		})
		underLoads(t, name+", through a restart", func(t *testing.T, l load) {
			server := stopped.start(t, healthy, 3*time.Second)
			r := l.connect(t, server, opts...).run(10*time.Second, numberedWrites())
			assert.Zero(t, r.failed)
			assert.Equal(t, r.calls, server.Count())
		})
	}
}

func TestIdempotencyKey(t *testing.T) {
	opts := append([]grpc.DialOption{grpc.WithChainUnaryInterceptor(withIdempotencyKey)}, grpcretry.DialOptions()...)
	underLoads(t, "one key for each call", func(t *testing.T, l load) {
		server := start(t, losesEveryFifthReply)
		r := l.connect(t, server, opts...).run(10*time.Second, numberedWrites())
		assert.Greater(t, attemptsPerCall(t, server, r), 1.15)

		callOfKey := map[string]int64{}
		for _, a := range server.Attempts() {
			keys, call := a.Metadata["idempotency-key"], a.Requests[0].GetId()
			require.Len(t, keys, 1)
			if earlier, seen := callOfKey[keys[0]]; seen {
				require.Equal(t, earlier, call)
			}
			callOfKey[keys[0]] = call
		}
		assert.Len(t, callOfKey, r.calls)
	})
	synctest.Test(t, func(t *testing.T) {
		server := start(t, testserver.Steps(down))
		require.NoError(t, get(metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "mine"), connect(t, server, opts...)))
		require.Equal(t, 2, server.Count())
		assert.Equal(t, []string{"mine"}, server.Attempts()[1].Metadata["idempotency-key"])
	})
}

func TestBeneathAnSDK(t *testing.T) {
	const sdkAttempts = 4
	sdk := grpc.WithUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) (err error) {
		for range sdkAttempts {
			if err = invoke(ctx, method, req, reply, cc, opts...); status.Code(err) != codes.Unavailable {
				break
			}
			time.Sleep(50 * time.Millisecond)
		}
		return err
	})
	underLoads(t, "adds no attempt", func(t *testing.T, l load) {
		server := start(t, testserver.Always(down))
		r := l.connect(t, server, append(beneathRetries(), sdk)...).run(5*time.Second, get)
		assert.Equal(t, sdkAttempts*r.calls, server.Count())
	})
	underLoads(t, "adds the wait for a restart", func(t *testing.T, l load) {
		server := stopped.start(t, healthy, 3*time.Second)
		r := l.connect(t, server, append(beneathRetries(), sdk)...).run(10*time.Second, get)
		assert.Zero(t, r.failed)
		assert.Equal(t, r.calls, server.Count())
	})
	assert.Equal(t, 3*sdkAttempts, failing(t, down, "/a.B/C", append(grpcretry.DialOptions(), sdk)...), "the defaults multiply")
	assert.Equal(t, 3, failing(t, down, "/a.B/C", sdk, grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor())), "the SDK's interceptor is lost")
}
