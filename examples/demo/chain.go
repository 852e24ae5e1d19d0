package main

import (
	"context"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// brisk keeps 27 attempts from taking four seconds.
var brisk = grpcretry.WithBackoff(20*time.Millisecond, time.Second)

// chain makes two calls through two services that retry, to the scene's server.
func chain(serverOpts ...grpc.ServerOption) func(context.Context, *stage) (string, error) {
	return func(ctx context.Context, s *stage) (string, error) {
		s.quiet = true
		next := s.TestServiceClient
		for range 2 {
			service := testserver.Start(testserver.Always(testserver.ForwardTo(next, brisk)), serverOpts...)
			defer service.Stop()
			conn, err := service.Dial(grpcretry.DialOptions()...)
			if err != nil {
				return "", err
			}
			defer conn.Close() //nolint:errcheck // It fails only if already closed.
			next = testpb.NewTestServiceClient(conn)
		}
		var err error
		for _, which := range []string{"first", "second"} {
			before := s.server.Count()
			_, err = next.Unary(ctx, &testpb.Request{}, brisk)
			s.say("the %s call reaches the last service %d times", which, s.server.Count()-before)
		}
		return "OK", err
	}
}
