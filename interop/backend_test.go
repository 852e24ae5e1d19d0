package interop

import (
	"context"
	"flag"
	"log"
	"net"
	"os"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

var backendAddr = flag.String("backend", "", "serve TestService on this address instead of running tests")

// TestMain lets the test binary be its own backend, in a process that can be killed.
func TestMain(m *testing.M) {
	if flag.Parse(); *backendAddr == "" {
		os.Exit(m.Run())
	}
	listener, err := net.Listen("tcp", *backendAddr)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	testpb.RegisterTestServiceServer(server, new(backend))
	log.Fatal(server.Serve(listener))
}

func startBackend(t *testing.T) *process {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	addr := freeAddrs(t, 1)[0]
	return startProcess(t, addr, self, "-backend", addr)
}

type backend struct {
	testpb.UnimplementedTestServiceServer
	attempts atomic.Int64
}

func (b *backend) Unary(_ context.Context, req *testpb.Request) (*testpb.Response, error) {
	return &testpb.Response{Id: req.GetId(), Attempt: b.attempts.Add(1)}, nil
}

// ServerStream hangs where it would send the request's id, unless the stream has
// been resumed. However slow the test, its kill then lands in mid-stream.
func (b *backend) ServerStream(req *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	attempt := b.attempts.Add(1)
	for id := req.GetAfter() + 1; id <= req.GetLast(); id++ {
		if id == req.GetId() && req.GetAfter() == 0 {
			<-stream.Context().Done()
		}
		if err := stream.Send(&testpb.Response{Id: id, Payload: req.GetPayload(), Attempt: attempt}); err != nil {
			return err
		}
	}
	return nil
}
