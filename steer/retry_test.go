package steer_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/route"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// paths records the replicas that each call reaches, in order.
type paths struct {
	mu     sync.Mutex
	byCall map[string][]int
}

// script plays fault for each call's first faults attempts.
func (p *paths) script(faults int, fault step) script {
	p.byCall = map[string][]int{}
	return func(replica int, a attempt) step {
		p.mu.Lock()
		defer p.mu.Unlock()
		call := a.Metadata.Get("call")[0]
		if p.byCall[call] = append(p.byCall[call], replica); len(p.byCall[call]) <= faults {
			return fault
		}
		return replicas.Answer
	}
}

func labelled(call func(context.Context, int) error) func(context.Context, int) error {
	return func(ctx context.Context, i int) error {
		return call(metadata.AppendToOutgoingContext(ctx, "call", strconv.Itoa(i)), i)
	}
}

// assertNoRepeat asserts each call's attempts, and that any n in a row reached n replicas.
func (p *paths) assertNoRepeat(t *testing.T, calls, attempts, n int) {
	t.Helper()
	assert.Len(t, p.byCall, calls)
	for _, path := range p.byCall {
		require.Len(t, path, attempts)
		for i := range len(path) - n + 1 {
			require.Len(t, slices.Compact(slices.Sorted(slices.Values(path[i:i+n]))), n, "replicas reached: %v", path)
		}
	}
}

func TestLaterAttemptsGoToReplicasNotYetTried(t *testing.T) {
	for _, rate := range []int{5, 200} {
		for _, c := range []struct{ replicas, attempts int }{{2, 3}, {3, 3}, {3, 7}, {10, 10}} {
			for _, shape := range []string{"unary", "stream"} {
				runInSynctest(t, fmt.Sprintf("%s, %d attempts on %d at %d a second", shape, c.attempts, c.replicas, rate), func(t *testing.T) {
					var p paths
					// Every replica fails alike, so none is avoided.
					s := serve(t, c.replicas, p.script(c.attempts, replicas.Fail), grpcretry.DialOptions(grpcretry.WithoutBudget(),
						grpcretry.WithMaxAttempts(c.attempts), grpcretry.WithBackoff(50*time.Millisecond, 50*time.Millisecond))...)
					send := map[string]func(context.Context, int) error{"unary": s.unary, "stream": s.list}[shape]
					s.load(rate, 40*time.Second/time.Duration(rate), labelled(send))
					p.assertNoRepeat(t, 40, c.attempts, c.replicas)
				})
			}
		}
	}
}

func TestHedgesGoToReplicasNotYetTried(t *testing.T) {
	runInSynctest(t, "two each", func(t *testing.T) {
		var p paths
		s := serve(t, 3, p.script(2, replicas.Hang), grpcretry.DialOptions(grpcretry.WithHedging(10*time.Millisecond))...)
		failed, _ := s.load(500, 10*time.Millisecond, labelled(s.unary))
		assert.Zero(t, failed)
		p.assertNoRepeat(t, 5, 3, 3)
	})
}

func TestResumptionsGoToReplicasNotYetTried(t *testing.T) {
	runInSynctest(t, "a cut after each message", func(t *testing.T) {
		const messages = 50
		var p paths
		s := serve(t, 3, p.script(messages-1, step{Delay: 6 * time.Second, Err: replicas.Fail.Err, After: 1}), grpcretry.DialOptions()...)
		resume := grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
			req.After = got.GetId()
			return grpcretry.Resumable
		})
		s.load(5, time.Second, func(_ context.Context, i int) error {
			stream, err := s.ServerStream(metadata.AppendToOutgoingContext(t.Context(), "call", strconv.Itoa(i)), &testpb.Request{Last: messages}, resume)
			for err == nil {
				_, err = stream.Recv()
			}
			assert.Equal(t, io.EOF, err)
			return nil
		})
		p.assertNoRepeat(t, 5, messages, 3)
	})
}

func TestARetryPrefersATriedReplicaToAnAvoidedOne(t *testing.T) {
	runInSynctest(t, "one of two hangs", func(t *testing.T) {
		start := time.Now()
		s := serve(t, 2, func(replica int, a attempt) step {
			if replica == 0 {
				return replicas.Hang
			}
			if a.At.Sub(start) > 3*time.Second && a.Number%20 == 0 {
				return replicas.Fail
			}
			return replicas.Answer
		}, grpcretry.DialOptions()...)
		s.load(100, 2*time.Second, within(100*time.Millisecond, s.unary))
		require.Len(t, s.log.lines(), 1)
		_, counts := s.load(100, 10*time.Second, s.unary)
		assert.Less(t, counts[0], 10)
		assert.True(t, slices.ContainsFunc(s.Servers[1].Attempts(), isRetry))
		assert.False(t, slices.ContainsFunc(s.Servers[0].Attempts(), isRetry))
	})
}

func TestSideCallsMayInheritACallsContext(t *testing.T) {
	runInSynctest(t, "on another connection", func(t *testing.T) {
		own, side := serve(t, 2, healthy), serve(t, 3, sickBetween(0, time.Second, replicas.Fail))
		call := &route.Call{Context: t.Context()}
		inherit := func(_ context.Context, i int) error { return side.unary(call, i) }

		require.NoError(t, own.unary(call, 0))
		side.load(30, 2*time.Second, inherit)
		require.NoError(t, own.unary(call, 0))
		assert.Equal(t, []int{1, 1}, own.Counts())
		assert.Len(t, side.log.lines(), 1)

		// None of them looks like a first attempt, and yet they probe.
		side.load(1, 2*time.Minute, inherit)
		_, counts := side.load(30, time.Second, inherit)
		assert.Equal(t, []int{10, 10, 10}, counts)
	})
}
