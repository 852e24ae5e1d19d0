package main

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

// sickReplica makes the scene's server the first of three replicas.
func sickReplica(_ context.Context, s *stage) (string, error) {
	healthy := testserver.Steps()
	fleet := &replicas.Fleet{Servers: []*testserver.Server{s.server, testserver.Start(healthy), testserver.Start(healthy)}}
	defer fleet.Stop()
	narrate := grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
		switch e.Kind {
		case grpcretry.EventAvoid:
			s.say("%s is %s, so calls avoid it", e.Replica, e.Symptom)
		case grpcretry.EventRestore:
			s.say("%s has answered a probe, and is taken back", e.Replica)
		case grpcretry.EventRetry:
			s.say("a call meets %v, and its retry goes to another replica", status.Code(e.Attempt.Err))
		}
	})
	conn, _, err := fleet.Dial(fleet.Addresses(), append(grpcretry.DialOptions(narrate), steer.DialOption())...)
	if err != nil {
		return "", err
	}
	client := testpb.NewTestServiceClient(conn)
	calls := replicas.Load(50, 3*time.Second, func(ctx context.Context, _ int) error {
		_, err := client.Unary(ctx, &testpb.Request{})
		return err
	})
	failed, _ := calls.Failed()
	return fmt.Sprintf("%d of %d calls failed, and the replicas saw %v", failed, len(calls), fleet.Counts()), conn.Close()
}
