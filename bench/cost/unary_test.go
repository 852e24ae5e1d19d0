package cost

import (
	"fmt"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

var oursNoWait = client.Grpcretry(grpcretry.WithBackoff(noWait, time.Second))

func BenchmarkUnary(b *testing.B) {
	all := []client.Client{ours, middleware, builtIn, failsafe, failsafeBudget}
	allNoWait := []client.Client{
		oursNoWait, client.Middleware(noWait), client.BuiltIn(noWait),
		client.Failsafe(noWait, client.NoBudget), client.Failsafe(noWait, client.WithBudget),
	}
	const never = time.Minute
	hedging := []client.Client{
		client.Grpcretry(grpcretry.WithHedging(never)),
		client.FailsafeHedging(never, client.NoBudget), client.FailsafeHedging(never, client.WithBudget),
	}
	runCases(b, []benchCase{
		{name: "success", clients: all, work: unary(small)},
		{name: "success, deadline", clients: all, work: unary(small), deadline: true},
		{name: "success, after a failure", clients: allNoWait, work: unary(small), fault: failedOnce},
		{name: "success, parallel", clients: all, work: unary(small), parallel: true},
		{name: "success, 16 KiB", clients: all, work: unary(medium)},
		{name: "success, 1 MiB", clients: all, work: unary(large)},
		{name: "terminal error", clients: all, work: unary(small), fault: terminal},
		{name: "one retry", clients: allNoWait, work: unary(small), fault: flaky},
		{name: "per-call option", clients: []client.Client{ours, middleware}, work: unary(small), perCall: map[string]grpc.CallOption{
			ours.Name:       grpcretry.WithMaxAttempts(5),
			middleware.Name: retry.WithMax(5),
		}},
		{name: "1,000 method rules", clients: []client.Client{client.Grpcretry(methodRules(1000)...)}, work: unary(small)},
		{name: "hedge in time", clients: hedging, work: unary(small)},
		{name: "hedge in time, deadline", clients: hedging, work: unary(small), deadline: true},
	})
}

func unary(size int) workload {
	return func(l link) (operation, error) {
		req, resp := &testpb.Request{Payload: make([]byte, size)}, new(testpb.Response)
		return func() error {
			resp.Reset() // generated code passes an empty reply
			return l.Invoke(l.ctx, testpb.TestService_Unary_FullMethodName, req, resp, l.opts...)
		}, nil
	}
}

// methodRules ends with the method that is called, the worst place for a scan.
func methodRules(n int) (rules []grpcretry.Option) {
	for i := range n - 1 {
		rules = append(rules, grpcretry.ForMethod(fmt.Sprintf("/other.Service/Method%d", i), grpcretry.Disable()))
	}
	return append(rules, grpcretry.ForMethod(testpb.TestService_Unary_FullMethodName, grpcretry.WithMaxAttempts(5)))
}
