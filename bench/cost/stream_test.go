package cost

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// replayLimit is the default of both grpcretry and grpc-go.
const replayLimit = 256 << 10

var (
	serverStreamers = []client.Client{ours, middleware, builtIn}
	clientStreamers = []client.Client{ours, builtIn}
	resuming        = []client.Client{client.Grpcretry(
		grpcretry.WithBackoff(noWait, time.Second),
		grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
			req.After = got.GetId()
			return grpcretry.Resumable
		}),
	)}
)

// BenchmarkStream times whole streams. All requests go before the first response,
// so they are sent uncommitted, as far as the replay limit allows.
func BenchmarkStream(b *testing.B) {
	runCases(b, []benchCase{
		{name: "server, 1 response", clients: serverStreamers, work: serverStream.whole(small, 1, 1)},
		{name: "server, 1 response, deadline", clients: serverStreamers, work: serverStream.whole(small, 1, 1), deadline: true},
		{name: "server, 1 response, parallel", clients: serverStreamers, work: serverStream.whole(small, 1, 1), parallel: true},
		{name: "server, 1 response, 1 MiB", clients: serverStreamers, work: serverStream.whole(large, 1, 1)},
		{name: "server, 1,000 responses", clients: serverStreamers, work: serverStream.whole(small, 1, 1000)},
		{name: "server, resumed once", clients: resuming, work: serverStream.whole(small, 1, 1), fault: flaky},
		{name: "client, 10 requests", clients: clientStreamers, work: clientStream.whole(small, 10, 1)},
		{name: "client, 10 requests, 16 KiB", clients: clientStreamers, work: clientStream.whole(medium, 10, 1)},
		{name: "client, 1 request, 1 MiB", clients: clientStreamers, work: clientStream.whole(large, 1, 1)},
		{name: "bidi, 10 each way", clients: clientStreamers, work: bidi.whole(small, 10, 10)},
	})
}

// BenchmarkCommitted times one message of a stream that is already committed.
func BenchmarkCommitted(b *testing.B) {
	runCases(b, []benchCase{
		{name: "server, receive", clients: serverStreamers, work: receiveOne},
		{name: "server, receive, resumable", clients: resuming, work: receiveOne},
		{name: "client, send", clients: clientStreamers, work: sendOne},
		{name: "bidi, send and receive", clients: clientStreamers, work: echoOne},
	})
}

type shape struct {
	method string
	desc   *grpc.StreamDesc
}

var (
	serverStream = shape{testpb.TestService_ServerStream_FullMethodName, &grpc.StreamDesc{ServerStreams: true}}
	clientStream = shape{testpb.TestService_ClientStream_FullMethodName, &grpc.StreamDesc{ClientStreams: true}}
	bidi         = shape{testpb.TestService_Bidi_FullMethodName, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}}
)

// open starts a stream and sends req n times.
func (s shape) open(l link, req *testpb.Request, n int) (grpc.ClientStream, error) {
	stream, err := l.NewStream(l.ctx, s.desc, s.method, l.opts...)
	for ; n > 0 && err == nil; n-- {
		err = stream.SendMsg(req)
	}
	return stream, err
}

// finish half-closes a stream and reads it to its end, which must come after want responses.
func (s shape) finish(stream grpc.ClientStream, resp *testpb.Response, want int64) error {
	got, err := int64(0), stream.CloseSend()
	for err == nil {
		if err = stream.RecvMsg(resp); err == nil {
			if got++; !s.desc.ServerStreams {
				err = io.EOF // generated code reads once
			}
		}
	}
	switch {
	case !errors.Is(err, io.EOF):
		return err
	case got != want:
		return fmt.Errorf("got %d responses, want %d", got, want)
	}
	return nil
}

func (s shape) whole(size, requests int, responses int64) workload {
	return func(l link) (operation, error) {
		req, resp := &testpb.Request{Payload: make([]byte, size), Last: responses}, new(testpb.Response)
		return func() error {
			resp.Reset()
			stream, err := s.open(l, req, requests)
			if err != nil {
				return err
			}
			return s.finish(stream, resp, responses)
		}, nil
	}
}

// The warm-up call of the operation commits this stream, and that of echoOne.
func receiveOne(l link) (operation, error) {
	stream, err := serverStream.open(l, &testpb.Request{Payload: make([]byte, small), Last: math.MaxInt64}, 1)
	if err != nil {
		return nil, err
	}
	resp := new(testpb.Response)
	return func() error { return stream.RecvMsg(resp) }, stream.CloseSend()
}

func sendOne(l link) (operation, error) {
	stream, err := clientStream.open(l, &testpb.Request{Payload: make([]byte, replayLimit+1)}, 1)
	req := &testpb.Request{Payload: make([]byte, small)}
	return func() error { return stream.SendMsg(req) }, err
}

func echoOne(l link) (operation, error) {
	req, resp := &testpb.Request{Payload: make([]byte, small)}, new(testpb.Response)
	stream, err := bidi.open(l, req, 0)
	return func() error { return cmp.Or(stream.SendMsg(req), stream.RecvMsg(resp)) }, err
}
