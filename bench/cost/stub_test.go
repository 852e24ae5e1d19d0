package cost

import (
	"context"
	"io"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// stubConn runs interceptors over an invoker and a streamer that answer at once.
type stubConn struct {
	cc       *grpc.ClientConn // real, because grpcretry looks up its state by it
	unary    grpc.UnaryClientInterceptor
	stream   grpc.StreamClientInterceptor
	invoker  grpc.UnaryInvoker
	streamer grpc.Streamer
}

func (s *server) stub(tb testing.TB, c client.Client) *stubConn {
	conn := &stubConn{
		cc: s.dial(tb),
		invoker: func(_ context.Context, _ string, _, _ any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
			err := s.outcome()
			finish(opts, err)
			return err
		},
		streamer: func(_ context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, _ string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
			return &stubStream{server: s, desc: desc}, nil
		},
	}
	if c.Interceptors != nil {
		conn.unary, conn.stream = c.Interceptors()
	}
	return conn
}

// finish does grpc's part, so that the work which an interceptor leaves to its
// options is timed too.
func finish(opts []grpc.CallOption, err error) {
	for _, opt := range opts {
		if o, ok := opt.(grpc.PeerCallOption); ok {
			*o.PeerAddr = peer.Peer{}
		}
	}
	for _, opt := range opts {
		if o, ok := opt.(grpc.OnFinishCallOption); ok {
			o.OnFinish(err)
		}
	}
}

func (c *stubConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	if c.unary == nil {
		return c.invoker(ctx, method, req, reply, c.cc, opts...)
	}
	return c.unary(ctx, method, req, reply, c.cc, c.invoker, opts...)
}

func (c *stubConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if c.stream == nil {
		return c.streamer(ctx, desc, c.cc, method, opts...)
	}
	return c.stream(ctx, desc, c.cc, method, c.streamer, opts...)
}

// stubStream gives as many responses as the server would.
type stubStream struct {
	grpc.ClientStream // nil: no benchmark asks for metadata
	server            *server
	desc              *grpc.StreamDesc
	id, last          int64
	end               error
}

func (s *stubStream) SendMsg(m any) error {
	switch {
	case !s.desc.ClientStreams:
		req := m.(*testpb.Request)
		s.id, s.last = req.GetAfter(), req.GetLast()
	case s.desc.ServerStreams:
		s.last++
	default:
		s.last = 1
	}
	return nil
}

func (s *stubStream) CloseSend() error { return nil }

func (s *stubStream) RecvMsg(m any) error {
	if s.id < s.last {
		s.id++
		m.(*testpb.Response).Id = s.id
		return nil
	}
	if s.end == nil {
		if s.end = s.server.outcome(); s.end == nil {
			s.end = io.EOF
		}
	}
	return s.end
}
