package cost

import (
	"context"
	"testing"
	"time"

	failsafego "github.com/failsafe-go/failsafe-go"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
)

func BenchmarkDo(b *testing.B) {
	noWaitOption := []grpcretry.Option{grpcretry.WithBackoff(noWait, time.Second)}
	executor := failsafego.With(client.FailsafeRetry(noWait).Build())
	for _, bc := range []struct {
		name  string
		do    func(context.Context, func(context.Context) error, ...grpcretry.Option) error
		ctx   context.Context
		fault fault
		opts  []grpcretry.Option
	}{
		{"success", grpcretry.Do, context.Background(), healthy, nil},
		{"success, deadline", grpcretry.Do, withDeadline(b), healthy, nil},
		{"success, Retrier", new(grpcretry.Retrier).Do, context.Background(), healthy, nil},
		{"one retry", grpcretry.Do, context.Background(), flaky, noWaitOption},
	} {
		s := &server{fault: bc.fault}
		b.Run(name(bc.name, "stub", ours.Name), func(b *testing.B) {
			attempt := func(context.Context) error { return s.outcome() }
			measure(b, func() error { return bc.do(bc.ctx, attempt, bc.opts...) })
		})
		b.Run(name(bc.name, "stub", failsafe.Name), func(b *testing.B) {
			attempt := s.outcome
			measure(b, func() error { return executor.WithContext(bc.ctx).Run(attempt) })
		})
	}
}
