package grpcretry_test

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// A jammedConn holds a write for a second and then fails it, just before its reads fail too.
type jammedConn struct {
	net.Conn
	jam *atomic.Bool
}

func (c jammedConn) Write(p []byte) (int, error) {
	if !c.jam.Swap(false) {
		return c.Conn.Write(p)
	}
	time.Sleep(time.Second)
	time.AfterFunc(ms, func() { _ = c.Close() })
	return 0, net.ErrClosed
}

// orphan returns an upload whose connection dies, just over a second from now,
// with its headers still queued.
func orphan(t *testing.T, opts ...grpc.DialOption) (*rig, upload) {
	t.Helper()
	server, jam := testserver.Start(steps()), new(atomic.Bool)
	r := dialRig(t, server, append(opts, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := server.DialContext(ctx, address)
		return jammedConn{conn, jam}, err
	}))...)
	r.conn.Connect()
	synctest.Wait()
	jam.Store(true)
	for range 2 { // The first jams the writer, and the second ends it.
		r.upload()
		synctest.Wait()
	}
	stream, err := r.ClientStream(within(t, time.Minute))
	require.NoError(t, err)
	return r, stream
}

func TestAnUploadThatGRPCWouldReviveIsNotTruncated(t *testing.T) {
	late := func(stream upload) (*testpb.Response, error) {
		time.Sleep(2 * time.Second)
		_ = sendAll(stream, 3, 1, 0) // Recv has the outcome
		return stream.CloseAndRecv()
	}
	runInSynctest(t, "grpc-go alone", func(t *testing.T) {
		r, stream := orphan(t)
		resp, err := late(stream)
		skipIfFixed(t, err == nil && len(resp.GetIds()) < 3)
		r.saw(1)
	})
	runInSynctest(t, "retried", func(t *testing.T) {
		r, stream := orphan(t, interceptors()...)
		resp, err := late(stream)
		require.NoError(t, err)
		assert.Equal(t, upTo(3), resp.GetIds())
		r.saw(1)
	})
	runInSynctest(t, "disabled", func(t *testing.T) {
		r, stream := orphan(t, interceptors(grpcretry.Disable())...)
		_, err := late(stream)
		assertUntouched(t, err, codes.Unavailable)
		r.saw(0)
	})
	// The sender is blocked by flow control when the connection dies, so it races the receiver.
	for range 50 {
		runInSynctest(t, "beside a receiver", func(t *testing.T) {
			r, stream := orphan(t, interceptors()...)
			var sender sync.WaitGroup
			defer sender.Wait()
			sender.Go(func() {
				assert.NoError(t, sendAll(stream, 5, 40<<10, 0))
				assert.NoError(t, stream.CloseSend())
			})
			var resp testpb.Response
			require.NoError(t, stream.RecvMsg(&resp))
			assert.Equal(t, upTo(5), resp.GetIds())
			r.saw(1)
		})
	}
}

// goAway plays a server that shuts down just as a stream arrives, and disowns it.
func goAway() net.Conn {
	client, server := net.Pipe()
	go io.Copy(io.Discard, server) //nolint:errcheck // It ends with the pipe.
	go func() {
		_, _ = server.Write([]byte{0, 0, 0, 4, 0, 0, 0, 0, 0}) // SETTINGS
		time.Sleep(ms)
		_, _ = server.Write(append([]byte{0, 0, 8, 7}, make([]byte, 13)...)) // GOAWAY after stream 0
	}()
	return client
}

// grpc's transparent retry then runs inside SendMsg, which returns a status in place of io.EOF.
func TestSendRetriesAStatusFromGRPCsTransparentRetry(t *testing.T) {
	for _, clientStreams := range []bool{true, false} {
		runInSynctest(t, "with no server to go to", func(t *testing.T) {
			server, dials := testserver.Start(steps()), new(atomic.Int32)
			r := dialRig(t, server, append(interceptors(), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				if dials.Add(1) == 1 {
					return goAway(), nil
				}
				return server.DialContext(ctx, address)
			}))...)
			r.stopFor(300 * ms)
			desc := &grpc.StreamDesc{ServerStreams: true, ClientStreams: clientStreams}
			stream, err := r.conn.NewStream(t.Context(), desc, testpb.TestService_ServerStream_FullMethodName)
			require.NoError(t, err)
			time.Sleep(2 * ms)
			require.NoError(t, stream.SendMsg(&testpb.Request{Last: 1}))
			require.NoError(t, stream.RecvMsg(&testpb.Response{}))
			r.saw(1)
		})
	}
}
