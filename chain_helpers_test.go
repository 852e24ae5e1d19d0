package grpcretry_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const pushbackKey = "grpc-retry-pushback-ms"

var serverInterceptors = []grpc.ServerOption{
	grpc.ChainUnaryInterceptor(grpcretry.UnaryServerInterceptor()),
	grpc.ChainStreamInterceptor(grpcretry.StreamServerInterceptor()),
}

// A middle is a generated service, so that both interceptors get their turn.
type middle struct {
	testpb.UnimplementedTestServiceServer
	work  func(context.Context) error
	calls atomic.Int32
}

func (m *middle) Unary(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	m.calls.Add(1)
	return &testpb.Response{}, m.work(ctx)
}

func (m *middle) ServerStream(_ *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	resp, err := m.Unary(stream.Context(), nil)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

func (m *middle) serve(tb testing.TB, opts ...grpc.ServerOption) grpc.DialOption {
	tb.Helper()
	server, listener := grpc.NewServer(opts...), bufconn.Listen(1<<16)
	testpb.RegisterTestServiceServer(server, m)
	go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
	tb.Cleanup(server.Stop)
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) })
}

// hop returns a client of a new service that does the work. It retries by default.
func hop(t *testing.T, work func(context.Context) error, dial ...grpc.DialOption) (*rig, *middle) {
	t.Helper()
	if len(dial) == 0 {
		dial = interceptors(noJitter)
	}
	m := &middle{work: work}
	return dialRig(t, testserver.Start(steps()), append(dial, m.serve(t, serverInterceptors...))...), m
}

func calling(next *rig, opts ...grpc.CallOption) func(context.Context) error {
	return func(ctx context.Context) error { return shapes["unary"](ctx, next, opts...) }
}

func eachHandlerShape(t *testing.T, name string, test func(*testing.T, shape)) {
	t.Helper()
	for _, kind := range []string{"unary", "server stream"} {
		runInSynctest(t, name+", "+kind, func(t *testing.T) { test(t, shapes[kind]) })
	}
}

var handlings = map[string]func(error) error{
	"as it is":  func(err error) error { return err },
	"wrapped":   func(err error) error { return fmt.Errorf("stock: %w", err) },
	"converted": func(err error) error { return status.Convert(err).Err() },
	"flattened": func(err error) error { return status.Errorf(codes.Unavailable, "stock: %v", err) },
}

// forwarding calls the next service as a proxy does, and copies its trailer to the reply.
func forwarding(next *rig, opts ...grpc.CallOption) func(context.Context) error {
	return func(ctx context.Context) error {
		var trailer metadata.MD
		err := calling(next, append(opts, grpc.Trailer(&trailer))...)(ctx)
		_ = grpc.SetTrailer(ctx, trailer)
		return err
	}
}

// replyOf calls a service that does the work, once, and returns its status and pushback.
func replyOf(t *testing.T, call shape, work func(context.Context) error) (*status.Status, []string) {
	t.Helper()
	edge, m := hop(t, work, grpc.EmptyDialOption{})
	var trailer metadata.MD
	err := call(t.Context(), edge, grpc.Trailer(&trailer))
	assert.EqualValues(t, 1, m.calls.Load())
	return status.Convert(err), trailer[pushbackKey]
}

// errTruncatedJSON is an error that looks like a lost connection.
var errTruncatedJSON = json.NewDecoder(strings.NewReader(`{"id":`)).Decode(new(any))
