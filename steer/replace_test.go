package steer_test

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

func TestReplacingAConnectionLetsItsCallsFinish(t *testing.T) {
	runInSynctest(t, "a stream", func(t *testing.T) {
		s := servePinned(t, sickBetween(time.Second, time.Hour, replicas.Fail))
		stream, err := s.Bidi(t.Context())
		require.NoError(t, err)
		failed, counts := s.load(100, 3*time.Second, s.unary)
		assert.Less(t, failed, 75)
		assert.Greater(t, counts[1], 125)
		assert.Equal(t, []string{`Replacing the connection to "virtual", since every replica is sick`}, s.log.lines())
		assert.Equal(t, 2, s.Open())

		require.NoError(t, stream.Send(&testpb.Request{Id: 7, Last: 1}))
		for err == nil {
			_, err = stream.Recv()
		}
		assert.EqualError(t, err, "EOF")
		synctest.Wait()
		assert.Equal(t, 1, s.Open())
	})
}

func TestPausesBetweenReplacementsGrowAndStartOver(t *testing.T) {
	runInSynctest(t, "two outages", func(t *testing.T) {
		s := servePinned(t, func(int, attempt) step { return replicas.Fail })
		s.load(10, 8*time.Minute, s.unary)
		dials := s.Dials()[1:]
		require.Greater(t, len(dials), 5)
		least := 1500 * time.Millisecond
		for i := range dials[1:] {
			pause := dials[i+1].Sub(dials[i])
			assert.True(t, pause >= least && pause <= 2*least+time.Second, "pause %d is %v", i, pause)
			least = min(3*least, 2*time.Minute)
		}

		time.Sleep(10 * time.Minute)
		s.load(10, 5*time.Second, s.unary)
		assert.GreaterOrEqual(t, len(s.Dials()[1:])-len(dials), 2)
	})
}

func TestReplacingGoesOnUntilAHealthyServerIsReached(t *testing.T) {
	for name, fault := range map[string]step{"failing": replicas.Fail, "hanging": replicas.Hang, "Internal": testserver.Fail(codes.Internal)} {
		runInSynctest(t, name, func(t *testing.T) {
			s := replicas.PinnedFailing
			s.Sick, s.Fault = 2, fault
			r := run(t, s, 50, steer.DialOption())
			_, failed := r.Failed()
			assert.Less(t, failed, 0.25)
			assert.Equal(t, 2, r.Dials)
		})
	}
}

func TestAConnectionThatHangsFromTheStartIsReplaced(t *testing.T) {
	runInSynctest(t, "one call at a time, so only deadlines show it", func(t *testing.T) {
		s := servePinned(t, sickBetween(0, time.Hour, replicas.Hang))
		failed, counts := s.load(1, 20*time.Second, within(500*time.Millisecond, s.unary))
		assert.InDelta(t, 12, failed, 2) // the server's reset can beat the deadline, and is then no strike
		assert.Equal(t, []int{failed, 20 - failed, 0}, counts)
	})
	runInSynctest(t, "many calls, before any deadline", func(t *testing.T) {
		s := servePinned(t, sickBetween(0, time.Hour, replicas.Hang))
		failed, counts := s.load(20, 5*time.Second, s.unary)
		assert.InDelta(t, 46, failed, 16, "1.5 to 3 s of calls")
		assert.Equal(t, []int{failed, 100 - failed, 0}, counts)
	})
	runInSynctest(t, "a burst, when its deadline expires", func(t *testing.T) {
		s := servePinned(t, sickBetween(0, time.Hour, replicas.Hang))
		s.load(200, 100*time.Millisecond, s.unary)
		synctest.Wait()
		assert.Equal(t, []int{0, 1, 0}, s.inTurn(t.Context(), 1))
	})
}

func TestABurstAfterAnIdleTimeReplacesNoConnection(t *testing.T) {
	runInSynctest(t, "answers take 1 s", func(t *testing.T) {
		s := servePinned(t, func(int, attempt) step { return step{Delay: time.Second} })
		for range 3 {
			s.load(200, 250*time.Millisecond, s.unary)
			time.Sleep(time.Minute)
		}
		assert.Equal(t, []int{150, 0, 0}, s.Counts())
	})
}

// grpc leaves such attempts hanging if their connection is shut down while a stream keeps it open.
func TestAttemptsThatAreNotYetSentSurviveAReplacement(t *testing.T) {
	play := func(t *testing.T, s *service) {
		ctx, closeWatch := context.WithCancel(t.Context())
		defer closeWatch()
		_, err := s.Bidi(ctx)
		require.NoError(t, err)

		calls := replicas.Load(200, 7*time.Second, s.unary)
		assert.False(t, slices.ContainsFunc(calls, func(c replicas.Call) bool { return status.Code(c.Err) == codes.DeadlineExceeded }), "a call hung")
		assert.Equal(t, 1+len(calls), sum(s.Counts()))
		assert.Len(t, s.Dials(), 2)

		closeWatch()
		synctest.Wait()
		assert.Equal(t, 1, s.Open())
	}
	runInSynctest(t, "they wait for stream quota in a stall of 5 s", func(t *testing.T) {
		start := time.Now()
		fleet := startFleet(t, 2, func(replica int, a attempt) step {
			if since := a.At.Sub(start); replica == 0 && since >= time.Second {
				return step{Delay: 6*time.Second - since}
			}
			return replicas.Answer
		}, grpc.MaxConcurrentStreams(100))
		play(t, connect(t, fleet, []string{replicas.Virtual}))
	})
	runInSynctest(t, "they wait for credentials", func(t *testing.T) {
		slow := grpc.WithPerRPCCredentials(credentials{takes: 200 * time.Millisecond})
		play(t, servePinned(t, sickBetween(time.Second, time.Hour, replicas.Fail), slow))
	})
}

func TestClosingTheClientClosesAReplacedConnection(t *testing.T) {
	runInSynctest(t, "that a stream keeps open", func(t *testing.T) {
		s := servePinned(t, sickBetween(time.Second, time.Hour, replicas.Fail))
		_, err := s.Bidi(t.Context())
		require.NoError(t, err)
		s.load(100, 2*time.Second, s.unary)
		require.Equal(t, 2, s.Open())
		require.NoError(t, s.conn.Close())
		synctest.Wait()
		assert.Zero(t, s.Open())
	})
}

func TestABlipReplacesNoConnection(t *testing.T) {
	for name, s := range map[string]func() script{
		"300 ms of failures": func() script { return sickBetween(time.Second, 1300*time.Millisecond, replicas.Fail) },
		"a pause of 1 s":     func() script { return sickBetween(time.Second, 2*time.Second, step{Delay: time.Second}) },
	} {
		runInSynctest(t, name, func(t *testing.T) {
			s := servePinned(t, s())
			_, counts := s.load(200, 4*time.Second, s.unary)
			assert.Equal(t, []int{800, 0, 0}, counts)
		})
	}
}

func TestNoCallWaitsForAReplacement(t *testing.T) {
	for name, badDial := range map[string]func(context.Context) error{
		"that is refused": func(context.Context) error { return syscall.ECONNREFUSED },
		"that hangs":      func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
	} {
		runInSynctest(t, name, func(t *testing.T) {
			fleet := startFleet(t, 1, sickBetween(0, time.Second, replicas.Fail))
			var dials atomic.Int32
			s := connect(t, fleet, fleet.Addresses(), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				if dials.Add(1) > 1 {
					return nil, badDial(ctx)
				}
				return fleet.DialContext(ctx, address)
			}))
			r := replicas.Result{Calls: replicas.Load(50, 30*time.Second, s.unary)}
			failed, _ := r.Failed()
			assert.Equal(t, 50, failed)
			assert.Equal(t, replicas.Answer.Delay, r.Percentile(99))
			assert.Equal(t, []int{1500}, s.Counts())
			assert.EqualValues(t, 2, dials.Load())
		})
	}
}

func TestAReplacementThatHangsGivesWayToTheNext(t *testing.T) {
	runInSynctest(t, "it reaches a frozen server", func(t *testing.T) {
		fleet := startFleet(t, 3, sickBetween(0, time.Hour, replicas.Fail))
		var dials, hanging atomic.Int32
		s := connect(t, fleet, []string{replicas.Virtual}, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			if dials.Add(1) != 2 {
				return fleet.DialContext(ctx, address)
			}
			hanging.Add(1)
			defer hanging.Add(-1)
			<-ctx.Done()
			return nil, ctx.Err()
		}))
		s.load(50, 4*time.Second, s.unary)
		_, counts := s.load(50, time.Second, s.unary)
		assert.Equal(t, []int{0, 50, 0}, counts)
		assert.Zero(t, hanging.Load())
	})
}
