package testserver

import (
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// exchange plays one step on one stream, and records its requests.
type exchange struct {
	Stream
	server  *Server
	attempt *Attempt
	step    Step
	moved   int // messages counted towards step.After
}

func (s *Server) handle(_ any, stream grpc.ServerStream) error {
	ctx := stream.Context()
	a := &Attempt{At: time.Now()}
	a.Method, _ = grpc.Method(ctx)
	a.Metadata, _ = metadata.FromIncomingContext(ctx)
	s.record(func() {
		s.attempts = append(s.attempts, a)
		a.Number = len(s.attempts)
	})
	defer s.record(func() { a.Abandoned = ctx.Err() != nil })

	typed := &grpc.GenericServerStream[testpb.Request, testpb.Response]{ServerStream: stream}
	x := &exchange{Stream: typed, server: s, attempt: a, step: s.script(*a)}
	if err := Sleep(ctx, x.step.Delay); err != nil {
		return err
	}
	if err := stream.SetHeader(x.step.Header); err != nil {
		return err
	}
	stream.SetTrailer(x.step.Trailer)
	if x.step.Handle != nil {
		return x.step.Handle(x)
	}
	if err := x.serve(); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	return x.step.Err
}

func (s *Server) record(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (x *exchange) Recv() (*testpb.Request, error) {
	req, err := x.Stream.Recv()
	x.server.record(func() {
		if err == nil {
			x.attempt.Requests = append(x.attempt.Requests, req)
		}
		x.attempt.HalfClosed = errors.Is(err, io.EOF)
	})
	return req, err
}

func (x *exchange) due() bool { return x.step.Err != nil && x.moved >= x.step.After }

func (x *exchange) serve() error {
	if x.attempt.Method == testpb.TestService_ClientStream_FullMethodName {
		return x.collect()
	}
	for !x.due() {
		req, err := x.Recv()
		if err != nil {
			return err
		}
		if req.GetLast() > 0 || x.attempt.Method == testpb.TestService_ServerStream_FullMethodName {
			return x.list(req)
		}
		if err := x.send(&testpb.Response{Id: req.GetId(), Payload: req.GetPayload()}); err != nil {
			return err
		}
	}
	return nil
}

func (x *exchange) list(req *testpb.Request) error {
	for id := req.GetAfter() + 1; id <= req.GetLast() && !x.due(); id++ {
		if err := x.send(&testpb.Response{Id: id, Payload: req.GetPayload()}); err != nil {
			return err
		}
	}
	return nil
}

func (x *exchange) collect() error {
	var ids []int64
	for ; !x.due(); x.moved++ {
		req, err := x.Recv()
		if errors.Is(err, io.EOF) && x.step.Err == nil {
			return x.send(&testpb.Response{Ids: ids})
		}
		if err != nil {
			return err
		}
		ids = append(ids, req.GetId())
	}
	return nil
}

func (x *exchange) send(resp *testpb.Response) error {
	x.moved++
	resp.Attempt = int64(x.attempt.Number)
	return x.Send(resp)
}
