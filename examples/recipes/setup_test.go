package recipes

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var (
	plaintext = grpc.WithTransportCredentials(insecure.NewCredentials())
	noBackoff = grpcretry.WithBackoff(0, 0)
)

// A service answers unary calls and server streams with the result of handle.
type service struct {
	pb.UnimplementedTestServiceServer
	handle   func(context.Context) error
	attempts atomic.Int64
	address  string
}

func (s *service) Get(ctx context.Context, _ *pb.Request) (*pb.Response, error) {
	s.attempts.Add(1)
	return &pb.Response{}, s.handle(ctx)
}

func (s *service) ServerStream(_ *pb.Request, stream grpc.ServerStreamingServer[pb.Response]) error {
	s.attempts.Add(1)
	return s.handle(stream.Context())
}

// serve listens on loopback, since the README's snippets take no dialer.
func serve(t *testing.T, handle func(context.Context) error) *service {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s, server := &service{handle: handle, address: listener.Addr().String()}, newServer()
	pb.RegisterTestServiceServer(server, s)
	go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
	t.Cleanup(server.Stop)
	return s
}

type dialFunc = func(string, grpc.DialOption) (*grpc.ClientConn, error)

func open(t *testing.T, dial dialFunc, target string) pb.TestServiceClient {
	t.Helper()
	conn, err := dial(target, plaintext)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewTestServiceClient(conn)
}

func TestClientsAndServers(t *testing.T) {
	unary := func(ctx context.Context, client pb.TestServiceClient) error {
		_, err := client.Get(ctx, &pb.Request{}, noBackoff)
		return err
	}
	stream := func(ctx context.Context, client pb.TestServiceClient) error {
		stream, err := client.ServerStream(ctx, &pb.Request{}, noBackoff)
		if err == nil {
			_, err = stream.Recv()
		}
		return err
	}
	for name, tc := range map[string]struct {
		dial dialFunc
		call caller
	}{
		"DialOptions, unary":   {newClient, unary},
		"DialOptions, stream":  {newClient, stream},
		"interceptors, unary":  {dial, unary},
		"interceptors, stream": {dial, stream},
	} {
		t.Run(name, func(t *testing.T) {
			last := serve(t, func(context.Context) error { return down.Err })
			next := open(t, tc.dial, last.address)
			middle := serve(t, func(ctx context.Context) error { return tc.call(ctx, next) })
			edge := open(t, tc.dial, middle.address)
			attempts := func() []int64 { return []int64{middle.attempts.Swap(0), last.attempts.Swap(0)} }

			assert.Equal(t, codes.Unavailable, status.Code(tc.call(t.Context(), edge)))
			assert.Equal(t, []int64{2, 6}, attempts(), "the first call tries once more, in case one replica is at fault")
			assert.Equal(t, codes.Unavailable, status.Code(tc.call(t.Context(), edge)))
			assert.Equal(t, []int64{1, 3}, attempts(), "after that, only the nearest hop retries")
		})
	}
}

func TestClientOfReplicas(t *testing.T) {
	sick := serve(t, func(context.Context) error { return down.Err })
	well := serve(t, func(context.Context) error { return nil })
	addresses := manual.NewBuilderWithScheme("recipe")
	addresses.InitialState(replicas.State(sick.address, well.address))
	resolver.Register(addresses)
	client := open(t, newClientOfReplicas, "recipe:///")
	// Until both have connected, a retry has no other replica to go to.
	connecting, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	for sick.attempts.Load() == 0 || well.attempts.Load() == 0 {
		_, err := client.Get(connecting, &pb.Request{}, grpcretry.Disable())
		require.Contains(t, []codes.Code{codes.OK, codes.Unavailable}, status.Code(err))
	}

	sick.attempts.Store(0)
	well.attempts.Store(0)
	for range 200 {
		_, err := client.Get(t.Context(), &pb.Request{}, noBackoff)
		require.NoError(t, err)
	}
	assert.EqualValues(t, 200, well.attempts.Load())
	assert.Less(t, sick.attempts.Load(), int64(50), "round robin would send it 100 or more")
}

func TestPushbackUnderLoad(t *testing.T) {
	underLoads(t, "a quota that is closed for 3 s", func(t *testing.T, l load) {
		opens := time.Now().Add(3 * time.Second)
		server := start(t, func(a testserver.Attempt) testserver.Step {
			if !a.At.Before(opens) {
				return testserver.Step{}
			}
			return testserver.Step{Handle: func(s testserver.Stream) error { return comeBackIn(s.Context(), opens.Sub(a.At)) }}
		})
		r := l.connect(t, server, grpcretry.DialOptions()...).run(3*time.Second, get)
		assert.Zero(t, r.failed)
		assert.Equal(t, 2*r.calls, server.Count())
	})
}
