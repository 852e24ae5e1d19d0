package client_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var (
	ours           = client.Grpcretry()
	middleware     = client.Middleware(client.Backoff)
	builtIn        = client.BuiltIn(client.Backoff)
	tuned          = client.BuiltInTuned(client.Backoff)
	throttled      = client.BuiltInThrottled(client.Backoff)
	balanced       = builtIn.Balanced("round_robin", `{"round_robin": {}}`)
	failsafe       = client.Failsafe(client.Backoff, client.NoBudget)
	failsafeBudget = client.Failsafe(client.Backoff, client.WithBudget)
	retrying       = []client.Client{ours, client.GrpcretryDialOptions(), middleware, builtIn, tuned, throttled, balanced, failsafe, failsafeBudget}
)

// each runs check for every client, in virtual time, against a server of its own.
func each(t *testing.T, clients []client.Client, script testserver.Script, check func(t *testing.T, server *testserver.Server, call func() error)) {
	for _, c := range clients {
		t.Run(c.Name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := testserver.Start(script)
				defer server.Stop()
				conn, err := server.Dial(c.DialOptions()...)
				require.NoError(t, err)
				defer func() { assert.NoError(t, conn.Close()) }()
				check(t, server, func() error {
					ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
					defer cancel()
					_, err := testpb.NewTestServiceClient(conn).Unary(ctx, &testpb.Request{})
					return err
				})
			})
		})
	}
}

func TestEveryClientKeepsTheSameSchedule(t *testing.T) {
	script := testserver.Steps(testserver.Fail(codes.Unavailable), testserver.Fail(codes.ResourceExhausted), testserver.Fail(codes.Unavailable))
	each(t, retrying, script, func(t *testing.T, server *testserver.Server, call func() error) {
		assert.Equal(t, codes.Unavailable, status.Code(call()))
		attempts := server.Attempts()
		require.Len(t, attempts, client.Attempts)
		assert.InEpsilon(t, client.Backoff, attempts[1].At.Sub(attempts[0].At), 0.2)
		assert.InEpsilon(t, 2*client.Backoff, attempts[2].At.Sub(attempts[1].At), 0.2)
	})
}

func TestOneAttempt(t *testing.T) {
	once := func(t *testing.T, server *testserver.Server, call func() error) {
		assert.Error(t, call())
		assert.Equal(t, 1, server.Count())
	}
	each(t, retrying, testserver.Steps(testserver.Fail(codes.InvalidArgument)), once)
	each(t, []client.Client{client.Bare()}, testserver.Steps(testserver.Fail(codes.Unavailable)), once)
}

func TestPushbackIsFollowed(t *testing.T) {
	waits := func(t *testing.T, _ *testserver.Server, call func() error) {
		start := time.Now()
		assert.NoError(t, call())
		assert.GreaterOrEqual(t, time.Since(start), time.Second)
	}
	byDetail := testserver.Fail(codes.ResourceExhausted, &errdetails.RetryInfo{RetryDelay: durationpb.New(time.Second)})
	each(t, []client.Client{ours, failsafe, failsafeBudget}, testserver.Steps(byDetail), waits)

	byTrailer := testserver.Fail(codes.ResourceExhausted)
	byTrailer.Trailer = metadata.Pairs("grpc-retry-pushback-ms", "1000")
	each(t, []client.Client{ours, builtIn, tuned}, testserver.Steps(byTrailer), waits)
}

func TestOnlyBudgetsLimitLoad(t *testing.T) {
	const calls = 600 // over 15 s, since grpcretry lets every call ride out a short fault
	down := testserver.Fail(codes.Unavailable)
	down.Delay = time.Second // failsafe-go's budget counts only retries in flight
	load := func(server *testserver.Server, call func() error) int {
		var all sync.WaitGroup
		for range calls {
			all.Go(func() { _ = call() })
			time.Sleep(25 * time.Millisecond)
		}
		all.Wait()
		return server.Count()
	}
	each(t, []client.Client{middleware, builtIn, failsafe}, testserver.Always(down), func(t *testing.T, server *testserver.Server, call func() error) {
		assert.Equal(t, client.Attempts*calls, load(server, call))
	})
	each(t, []client.Client{ours, tuned, throttled, failsafeBudget}, testserver.Always(down), func(t *testing.T, server *testserver.Server, call func() error) {
		assert.Less(t, load(server, call), 2*calls)
	})
}

func TestVariantsReachAServerThatStartsLate(t *testing.T) {
	lateBy := func(d time.Duration) func(*testing.T, *testserver.Server, func() error) {
		return func(t *testing.T, server *testserver.Server, call func() error) {
			server.Stop()
			defer time.AfterFunc(d, server.Restart).Stop()
			assert.NoError(t, call())
		}
	}
	each(t, []client.Client{middleware.WaitForReady(), tuned.WaitForReady(), failsafeBudget.WaitForReady()}, testserver.Steps(), lateBy(3*time.Second))
	each(t, []client.Client{tuned.FastRedial()}, testserver.Steps(), lateBy(50*time.Millisecond))
}

func TestHedgesOvertakeAStall(t *testing.T) {
	const warmUp, delay = 100, 15 * time.Millisecond
	hedging := []client.Client{
		client.Grpcretry(grpcretry.WithHedging(delay)),
		client.FailsafeHedging(delay, client.NoBudget),
		client.FailsafeHedging(delay, client.WithBudget),
		client.FailsafeAdaptiveHedging(0.95, client.WithBudget),
	}
	script := func(a testserver.Attempt) testserver.Step {
		if a.Number == warmUp+1 {
			return testserver.Step{Delay: time.Second}
		}
		// Ever faster, so that no warm-up call passes the quantile.
		return testserver.Step{Delay: 10*time.Millisecond - time.Duration(a.Number)*50*time.Microsecond}
	}
	each(t, hedging, script, func(t *testing.T, server *testserver.Server, call func() error) {
		for range warmUp {
			require.NoError(t, call())
		}
		start := time.Now()
		assert.NoError(t, call())
		assert.Less(t, time.Since(start), 2*delay)
		assert.Equal(t, warmUp+2, server.Count())
	})
}
