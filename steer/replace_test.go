package steer_test

import (
	"context"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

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
	runInSynctest(t, "only deadlines show it", func(t *testing.T) {
		s := servePinned(t, sickBetween(0, time.Hour, replicas.Hang))
		s.load(5, 2*time.Minute, s.unary)
		failed, counts := s.load(5, time.Second, s.unary)
		assert.Zero(t, failed)
		assert.Equal(t, []int{0, 5, 0}, counts)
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
