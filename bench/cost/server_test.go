package cost

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A fault says how attempts end, once they have done their work.
type fault int

const (
	healthy    fault = iota
	terminal         // each with InvalidArgument
	flaky            // every other with Unavailable, so each serial call is retried once
	failedOnce       // only the first, which leaves the client with a budget to keep
)

var (
	errTerminal    = status.Error(codes.InvalidArgument, "refused")
	errUnavailable = status.Error(codes.Unavailable, "try again")
)

// server keeps nothing and reuses its messages, so that it hides little of a client's cost.
type server struct {
	testpb.UnimplementedTestServiceServer
	fault    fault
	failed   atomic.Bool  // the latest flaky attempt did, or the first
	uploaded atomic.Int64 // messages of client streams
}

func (s *server) outcome() error {
	switch {
	case s.fault == terminal:
		return errTerminal
	case s.fault == healthy, s.fault == failedOnce && s.failed.Load(), s.failed.CompareAndSwap(true, false):
		return nil
	}
	s.failed.Store(true)
	return errUnavailable
}

func (s *server) Unary(_ context.Context, req *testpb.Request) (*testpb.Response, error) {
	return &testpb.Response{Payload: req.GetPayload()}, s.outcome()
}

func (s *server) ServerStream(req *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	resp := &testpb.Response{Id: req.GetAfter(), Payload: req.GetPayload()}
	for resp.Id < req.GetLast() {
		resp.Id++
		if err := stream.Send(resp); err != nil {
			return err
		}
	}
	return s.outcome()
}

func (s *server) ClientStream(stream grpc.ClientStreamingServer[testpb.Request, testpb.Response]) error {
	err := s.serve(stream, func(*testpb.Request) error {
		s.uploaded.Add(1)
		return nil
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(&testpb.Response{})
}

func (s *server) Bidi(stream grpc.BidiStreamingServer[testpb.Request, testpb.Response]) error {
	var resp testpb.Response
	return s.serve(stream, func(req *testpb.Request) error {
		resp.Payload = req.GetPayload()
		return stream.Send(&resp)
	})
}

func (s *server) serve(stream grpc.ServerStream, handle func(*testpb.Request) error) (err error) {
	var req testpb.Request
	for err == nil {
		if err = stream.RecvMsg(&req); errors.Is(err, io.EOF) {
			return s.outcome()
		} else if err == nil {
			err = handle(&req)
		}
	}
	return err
}

// dial serves s on bufconn until the end of the test.
func (s *server) dial(tb testing.TB, opts ...grpc.DialOption) *grpc.ClientConn {
	listener, grpcServer := bufconn.Listen(256<<10), grpc.NewServer()
	testpb.RegisterTestServiceServer(grpcServer, s)
	go grpcServer.Serve(listener) //nolint:errcheck // It fails only once stopped.
	tb.Cleanup(grpcServer.Stop)

	conn, err := grpc.NewClient("passthrough:///bench", append(opts,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
	)...)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, conn.Close()) })
	return conn
}
