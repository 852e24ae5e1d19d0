package steer_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// inTurn makes n calls, one at a time, and returns the attempts that each replica saw.
func (s *service) inTurn(ctx context.Context, n int) (counts []int) {
	return s.attemptsDuring(func() {
		for i := range n {
			_ = s.unary(ctx, i) // the counts tell
		}
	})
}

// watch opens a stream that lasts for as long as the test, unless it fails.
func (s *service) watch(t *testing.T) func(context.Context, int) error {
	return func(_ context.Context, i int) error {
		go s.list(t.Context(), i) //nolint:errcheck // It fails or stays open.
		synctest.Wait()
		return nil
	}
}

func TestASlowReplicaGetsFewerCallsAndIsNotAvoided(t *testing.T) {
	for _, n := range []int{2, 3, 30} {
		runInSynctest(t, fmt.Sprint("one of ", n), func(t *testing.T) {
			s := serve(t, n, sickBetween(0, time.Hour, replicas.Crawl))
			failed, counts := s.load(200, 5*time.Second, s.unary)
			assert.Zero(t, failed)
			assert.InDelta(t, 9, counts[0], 1, "one call at a time")
			assertEven(t, counts[1:], 0.05)
			assert.Empty(t, s.log.lines())
		})
	}
}

func TestOneCallAtATimeGetsRoundRobinOverSlowReplicas(t *testing.T) {
	runInSynctest(t, "one of three", func(t *testing.T) {
		s := serve(t, 3, sickBetween(0, time.Hour, replicas.Crawl))
		assert.Equal(t, []int{20, 20, 20}, s.inTurn(t.Context(), 60))
	})
}

func TestAHungReplicaGetsOneCallUntilThatEnds(t *testing.T) {
	runInSynctest(t, "with no deadline", func(t *testing.T) {
		s := serve(t, 3, sickBetween(0, time.Hour, replicas.Hang))
		_, counts := s.load(100, 5*time.Second, func(_ context.Context, i int) error {
			go s.unary(t.Context(), i) //nolint:errcheck // The counts tell.
			synctest.Wait()
			return nil
		})
		assert.Equal(t, 1, counts[0])
		assert.Equal(t, 500, sum(counts))
	})
}

func TestHungReplicasWithNeighbouringAddressesGetOneCallEach(t *testing.T) {
	runInSynctest(t, "20 of 80", func(t *testing.T) {
		s := serve(t, 80, func(replica int, _ attempt) step {
			if replica < 20 {
				return replicas.Hang
			}
			return replicas.Answer
		})
		failed, counts := s.load(200, 5*time.Second, s.unary)
		assert.Equal(t, 20, failed)
		assert.Equal(t, 1000, sum(counts))
	})
}

func TestOneMethodsLoadDoesNotMoveAnothersCalls(t *testing.T) {
	runInSynctest(t, "watches are open when a replica is added", func(t *testing.T) {
		fleet := startFleet(t, 2, func(_ int, a attempt) step {
			if a.Method == testpb.TestService_ServerStream_FullMethodName {
				return replicas.Hang
			}
			return replicas.Answer
		})
		s := connect(t, fleet, fleet.Addresses()[:1])
		s.load(20, time.Second, s.watch(t))
		s.resolver.UpdateState(replicas.State(s.Addresses()...))
		synctest.Wait()

		assert.Equal(t, []int{10, 10}, s.inTurn(t.Context(), 20))
		_, counts := s.load(30, time.Second, s.watch(t))
		assert.Equal(t, []int{5, 25}, counts, "new watches even out the old")
	})
}

func TestErrorsAreLoadUntilTheyFade(t *testing.T) {
	for code, want := range map[codes.Code][]int{codes.NotFound: {0, 10}, codes.Unavailable: {0, 10}, codes.Canceled: {5, 5}} {
		runInSynctest(t, code.String(), func(t *testing.T) {
			s := serve(t, 2, sickBetween(0, 5*time.Millisecond, failWith(code)))
			require.Equal(t, []int{1, 1}, s.inTurn(t.Context(), 2))
			time.Sleep(10 * time.Millisecond)
			assert.Equal(t, want, s.inTurn(t.Context(), 10))
			time.Sleep(150 * time.Millisecond)
			assert.Equal(t, []int{5, 5}, s.inTurn(t.Context(), 10))
		})
	}
}

func TestAReplicaThatRefusesQuicklyDoesNotAttractCalls(t *testing.T) {
	refusingBeside := func(answer step) script {
		return func(replica int, _ attempt) step { return []step{failWith(codes.NotFound), answer}[replica] }
	}
	for _, takes := range []time.Duration{2 * time.Millisecond, 100 * time.Millisecond, time.Second, 5 * time.Second} {
		runInSynctest(t, fmt.Sprint("beside answers that take ", takes), func(t *testing.T) {
			s := serve(t, 2, refusingBeside(step{Delay: takes}))
			failed, counts := s.load(50, 10*time.Second, s.unary)
			assert.Equal(t, counts[0], failed)
			assert.LessOrEqual(t, counts[0], counts[1]+2, "round robin's share at most")
			assert.Empty(t, s.log.lines())
		})
	}
	runInSynctest(t, "beside watches", func(t *testing.T) {
		s := serve(t, 2, refusingBeside(replicas.Hang))
		_, counts := s.load(1, 2*time.Minute, s.watch(t))
		assert.LessOrEqual(t, counts[0], counts[1]+2, "round robin's share at most")
	})
}

func TestErrorsDoNotPileUpWhenEveryCallEndsInOne(t *testing.T) {
	runInSynctest(t, "a replica that is added gets only its share", func(t *testing.T) {
		fleet := startFleet(t, 3, func(int, attempt) step { return step{Delay: 50 * time.Millisecond, Err: failWith(codes.NotFound).Err} })
		s := connect(t, fleet, fleet.Addresses()[:2])
		time.AfterFunc(10*time.Second, func() { s.resolver.UpdateState(replicas.State(s.Addresses()...)) })
		s.load(100, 15*time.Second, s.unary)
		assert.InEpsilon(t, 500/3, s.Counts()[2], 0.15)
	})
}

func TestARetryGoesToTheLeastLoadedReplicaThatItHasNotTried(t *testing.T) {
	runInSynctest(t, "one is slow, and the others fail now and then", func(t *testing.T) {
		s := serve(t, 3, func(replica int, a attempt) step {
			switch {
			case replica == 0:
				return step{Delay: 9 * time.Second}
			case a.Number%10 == 0 && !isRetry(a):
				return replicas.Fail
			}
			return replicas.Answer
		}, grpcretry.DialOptions()...)
		failed, counts := s.load(5, 9*time.Second, s.unary)
		assert.Zero(t, failed)
		assert.Greater(t, sum(counts), 45)
		assert.False(t, slices.ContainsFunc(s.Servers[0].Attempts(), isRetry))
	})
}

func isRetry(a attempt) bool { return len(a.Metadata.Get("grpc-previous-rpc-attempts")) > 0 }

func TestAttemptsThatAreNeverSentLeaveNoLoad(t *testing.T) {
	runInSynctest(t, "credentials fail", func(t *testing.T) {
		s := serve(t, 3, healthy)
		_, err := s.Unary(t.Context(), &testpb.Request{}, grpc.PerRPCCredentials(credentials{err: testserver.Fail(codes.Unavailable).Err}))
		require.Error(t, err)
		time.Sleep(time.Second)
		assert.Equal(t, []int{3, 3, 3}, s.inTurn(t.Context(), 9))
	})
}
