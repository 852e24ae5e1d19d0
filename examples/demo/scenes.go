package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var (
	down    = testserver.Fail(codes.Unavailable)
	breaks  = testserver.Step{Err: down.Err, After: 3}
	stalls  = testserver.Step{Delay: time.Minute}
	asksFor = testserver.Step{Err: testserver.Fail(codes.ResourceExhausted).Err, Trailer: metadata.Pairs("grpc-retry-pushback-ms", "400")}
)

var scenes = []scene{
	{"A call succeeds on its third attempt", testserver.Steps(down, down), call()},
	{"A terminal error is not retried", testserver.Always(testserver.Fail(codes.InvalidArgument)), call()},
	{"The server asks for 400 ms of peace", testserver.Steps(asksFor), call()},
	{"A 200 ms deadline leaves no room for a third attempt", testserver.Always(down), call(grpcretry.WithCallTimeout(200 * time.Millisecond))},
	{"An upload breaks after three messages and is replayed", testserver.Steps(breaks), upload},
	{"The server restarts", testserver.Steps(), restart},
	{"The server fails everything, and the budget spares it", testserver.Always(down), outage},
	{"Along a chain of three services, retries multiply until the budgets trim them", testserver.Always(down), chain()},
	{"With the server interceptor, a first call costs three attempts a hop, and the next three in all", testserver.Always(down), chain(grpc.ChainStreamInterceptor(grpcretry.StreamServerInterceptor()))},
	{"A stream breaks every three messages and is resumed", testserver.Always(breaks), resume},
	{"A stalled call is hedged", testserver.Steps(stalls), call(grpcretry.WithHedging(50 * time.Millisecond))},
	{"One replica of three fails, and the balancer steers around it", testserver.Steps(down, down, down, down, down), sickReplica},
}

func call(opts ...grpc.CallOption) func(context.Context, *stage) (string, error) {
	return func(ctx context.Context, s *stage) (string, error) {
		_, err := s.Unary(ctx, &testpb.Request{}, opts...)
		return "OK", err
	}
}

func upload(ctx context.Context, s *stage) (string, error) {
	stream, err := s.ClientStream(ctx)
	if err != nil {
		return "", err
	}
	for id := range int64(5) {
		if stream.Send(&testpb.Request{Id: id + 1}) != nil {
			break // CloseAndRecv has the reason
		}
	}
	resp, err := stream.CloseAndRecv()
	return fmt.Sprint("OK, the server has ", resp.GetIds()), err
}

func restart(ctx context.Context, s *stage) (string, error) {
	if _, err := call()(ctx, s); err != nil {
		return "", err
	}
	s.say("a first call succeeds, then the server stops")
	s.server.Stop()
	time.AfterFunc(800*time.Millisecond, func() {
		s.say("the server is back")
		s.server.Restart()
	})
	time.Sleep(50 * time.Millisecond)
	return call()(ctx, s)
}

func outage(ctx context.Context, s *stage) (string, error) {
	const count = 1000
	s.quiet = true
	errs := make([]error, count)
	var calls sync.WaitGroup
	for i := range errs {
		calls.Go(func() { _, errs[i] = call()(ctx, s) })
		time.Sleep(3 * time.Millisecond)
	}
	calls.Wait()
	refused := 0
	for _, err := range errs {
		if errors.Is(err, grpcretry.ErrBudgetExhausted) {
			refused++
		}
	}
	return fmt.Sprintf("%d of %d calls were cut short; plain retries would send %d", refused, count, 3*count), nil
}

func resume(ctx context.Context, s *stage) (string, error) {
	const last = 8
	stream, err := s.ServerStream(ctx, &testpb.Request{Last: last},
		grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
			req.After = got.GetId()
			if req.GetAfter() == last {
				return grpcretry.Complete
			}
			return grpcretry.Resumable
		}))
	var ids []int64
	for err == nil {
		var resp *testpb.Response
		if resp, err = stream.Recv(); err == nil {
			ids = append(ids, resp.GetId())
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return fmt.Sprint("OK, the caller has ", ids), err
}
