package interop

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A cuttingBackend drops its connections inside a call, as a process that dies
// does. Unlike one, it remembers what it ran and serves again at once, so that
// any repeat of the call is seen, even one that grpc or a proxy makes.
type cuttingBackend struct {
	testpb.UnimplementedTestServiceServer
	net.Listener
	addr string

	clientHasHeaders chan struct{}

	mu           sync.Mutex
	conns        []net.Conn
	runs         map[int64]int // by request id
	deaths       int           // each call dies in so many runs
	afterHeaders bool
}

func startCuttingBackend(t *testing.T) *cuttingBackend {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	b := &cuttingBackend{
		Listener: listener, addr: listener.Addr().String(),
		clientHasHeaders: make(chan struct{}, 1), runs: map[int64]int{},
	}
	server := grpc.NewServer()
	testpb.RegisterTestServiceServer(server, b)
	go server.Serve(b) //nolint:errcheck // It fails only once stopped.
	t.Cleanup(server.Stop)
	return b
}

func (b *cuttingBackend) Accept() (net.Conn, error) {
	conn, err := b.Listener.Accept()
	if err == nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.conns = append(b.conns, conn)
	}
	return conn, err
}

// die sets how each call's first runs end. To die after headers, the backend
// must be the client's stats handler, so that it knows when they have arrived.
func (b *cuttingBackend) die(times int, afterHeaders bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.deaths, b.afterHeaders = times, afterHeaders
}

func (b *cuttingBackend) runsOf(id int64) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.runs[id]
}

func (b *cuttingBackend) Unary(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	b.mu.Lock()
	b.runs[req.GetId()]++
	dies, afterHeaders := b.runs[req.GetId()] <= b.deaths, b.afterHeaders
	b.mu.Unlock()

	if dies && afterHeaders && grpc.SendHeader(ctx, nil) == nil {
		select {
		case <-b.clientHasHeaders:
		case <-ctx.Done():
		}
	}
	if dies {
		b.cut()
		<-ctx.Done() // until the proxy hangs up
	}
	return &testpb.Response{Id: req.GetId()}, nil
}

func (b *cuttingBackend) ServerStream(req *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	resp, err := b.Unary(stream.Context(), req)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

func (b *cuttingBackend) cut() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, conn := range b.conns {
		// Close would send a reset if a frame were unread, and Traefik answers that with 502, not 500.
		_ = conn.(*net.TCPConn).CloseWrite()
	}
	b.conns = nil
}

func (b *cuttingBackend) HandleRPC(_ context.Context, event stats.RPCStats) {
	if _, ok := event.(*stats.InHeader); ok {
		select {
		case b.clientHasHeaders <- struct{}{}:
		default:
		}
	}
}

func (*cuttingBackend) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*cuttingBackend) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*cuttingBackend) HandleConn(context.Context, stats.ConnStats)                       {}
