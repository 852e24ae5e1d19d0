package steer_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// queues makes each replica serve so many attempts a second, and refuse those that would wait too long.
func queues(n, capacity int, longestWait time.Duration) script {
	var mu sync.Mutex
	free := make([]time.Time, n)
	return func(replica int, a attempt) step {
		mu.Lock()
		defer mu.Unlock()
		wait := max(free[replica].Sub(a.At), 0)
		if wait > longestWait {
			return testserver.Fail(codes.ResourceExhausted)
		}
		wait += time.Second / time.Duration(capacity)
		free[replica] = a.At.Add(wait)
		return step{Delay: wait}
	}
}

func TestOverloadIsNotPiledOntoOneReplica(t *testing.T) {
	for _, n := range []int{2, 3, 5} {
		for name, s := range map[string]script{
			"short queues": queues(n, 50, 20*time.Millisecond),
			"long queues":  queues(n, 50, 3*time.Second),
			"random refusals": func(replica int, a attempt) step {
				if a.Number > 40 && replicas.Draw(replica, a) < 0.6 {
					return replicas.Fail
				}
				return replicas.Answer
			},
		} {
			runInSynctest(t, fmt.Sprint(n, " with ", name), func(t *testing.T) {
				if n != 3 {
					skipUnlessSlow(t)
				}
				s := serve(t, n, s, grpcretry.DialOptions()...)
				failed, _ := s.load(20*n, 2*time.Second, s.unary)
				assert.Zero(t, failed)
				failed, counts := s.load(100*n, 8*time.Second, s.unary)
				assert.Positive(t, failed)
				assertEven(t, counts, 0.1)
			})
		}
	}
}

func TestWhenTheOthersFallSickNoneIsAvoided(t *testing.T) {
	runInSynctest(t, "failing", func(t *testing.T) {
		start := time.Now()
		s := serve(t, 3, func(replica int, a attempt) step {
			if replica == 0 || a.At.Sub(start) > 5*time.Second {
				return replicas.Fail
			}
			return replicas.Answer
		})
		_, counts := s.load(100, 5*time.Second, s.unary)
		assert.Less(t, counts[0], 15)
		s.load(100, time.Second, s.unary)
		failed, counts := s.load(100, 3*time.Second, s.unary)
		assert.Equal(t, 300, failed)
		assertEven(t, counts, 0.02)
	})
}

func TestAServerThatIsDownSeesNoStormOfConnections(t *testing.T) {
	runInSynctest(t, "30 clients for 5 minutes", func(t *testing.T) {
		const clients = 30
		fleet := startFleet(t, 1, func(int, attempt) step { return replicas.Fail })
		var all sync.WaitGroup
		for range clients {
			s := connect(t, fleet, []string{replicas.Virtual})
			all.Go(func() {
				replicas.Load(50, 2*time.Second, s.unary)
				replicas.Load(1, 298*time.Second, s.unary)
			})
		}
		all.Wait()
		assert.Equal(t, []int{clients * 398}, fleet.Counts())

		dials := fleet.Dials()[clients:]
		assert.GreaterOrEqual(t, len(dials), 4*clients)
		assert.LessOrEqual(t, len(dials), 7*clients)
		assert.Greater(t, dials[clients-1].Sub(dials[0]), 200*time.Millisecond, "the spread of the first wave")
		assert.Equal(t, clients, fleet.Open())
	})
}
