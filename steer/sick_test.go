package steer_test

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/route"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// failWith takes a moment. A failure that beats a stream's request would look like an empty stream.
func failWith(code codes.Code) step {
	return step{Delay: replicas.Fail.Delay, Err: testserver.Fail(code).Err}
}

func TestASickReplicaIsAvoidedProbedAndTakenBack(t *testing.T) {
	for _, fault := range []struct {
		name, symptom string
		step
	}{
		{"Unavailable", "failing", replicas.Fail},
		{"Internal", "failing", failWith(codes.Internal)},
		{"Unknown", "failing", failWith(codes.Unknown)},
		{"ResourceExhausted", "failing", failWith(codes.ResourceExhausted)},
		{"no answer", "hanging", replicas.Hang},
	} {
		for _, shape := range []string{"unary", "stream"} {
			runInSynctest(t, fault.name+"/"+shape, func(t *testing.T) {
				s := serve(t, 3, sickBetween(time.Second, 11*time.Second, fault.step)) // with no interceptor
				send := map[string]func(context.Context, int) error{"unary": s.unary, "stream": s.list}[shape]
				var mu sync.Mutex
				var changes []route.Change
				start := time.Now()
				failed, _ := s.load(50, 25*time.Second, func(ctx context.Context, i int) error {
					call := &route.Call{Context: ctx}
					err := within(100*time.Millisecond, send)(call, i)
					mu.Lock()
					defer mu.Unlock()
					changes = append(changes, call.TakeChanges()...)
					return err
				})

				between := func(from, to time.Duration) int {
					return len(slices.DeleteFunc(s.Servers[0].Attempts(), func(a attempt) bool { return a.At.Sub(start) < from || a.At.Sub(start) >= to }))
				}
				assert.LessOrEqual(t, failed, 14)
				assert.InDelta(t, 5, between(3*time.Second, 11*time.Second), 1, "probes")
				assert.InDelta(t, 100, between(19*time.Second, 25*time.Second), 1, "attempts once it is well")
				assertEven(t, s.Counts()[1:], 0.01)
				assert.Equal(t, []route.Change{{Replica: "replica-0", Symptom: fault.symptom}, {Replica: "replica-0"}}, changes)
				assert.Equal(t, []string{`Avoiding replica "replica-0", which is ` + fault.symptom, `Taking back replica "replica-0"`}, s.log.lines())
			})
		}
	}
}

func TestAFailureThatSendMeetsIsNoSuccess(t *testing.T) {
	for method, desc := range map[string]*grpc.StreamDesc{
		testpb.TestService_ClientStream_FullMethodName: {ClientStreams: true},
		testpb.TestService_Unary_FullMethodName:        {},
	} {
		runInSynctest(t, path.Base(method), func(t *testing.T) {
			s := serve(t, 3, sickBetween(0, time.Hour, replicas.Fail))
			failed, counts := s.load(30, 3*time.Second, func(ctx context.Context, _ int) error {
				stream, err := s.conn.NewStream(ctx, desc, method)
				if err != nil {
					return err
				}
				time.Sleep(10 * time.Millisecond)
				_ = stream.SendMsg(&testpb.Request{}) // RecvMsg has the reason
				_ = stream.CloseSend()
				return stream.RecvMsg(new(testpb.Response))
			})
			assert.Equal(t, counts[0], failed)
			assert.Less(t, failed, 10)
		})
	}
}

func TestObserversHearOfChanges(t *testing.T) {
	runInSynctest(t, "a hang", func(t *testing.T) {
		events := make(chan string, 10)
		observer := grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
			if e.Kind == grpcretry.EventAvoid || e.Kind == grpcretry.EventRestore {
				events <- fmt.Sprint(e.Kind == grpcretry.EventAvoid, " ", e.Replica, " ", e.Symptom)
			}
		})
		s := serve(t, 3, sickBetween(time.Second, 3*time.Second, replicas.Hang), grpcretry.DialOptions(observer)...)
		_, counts := s.load(50, 5*time.Second, within(100*time.Millisecond, s.unary))
		assert.Equal(t, 250, sum(counts))
		require.Len(t, events, 2)
		assert.Equal(t, "true replica-0 hanging", <-events)
		assert.Equal(t, "false replica-0 ", <-events)
	})
}

func TestAReplicaThatIsSickFromTheStartIsAvoided(t *testing.T) {
	for name, fault := range map[string]step{"failing": replicas.Fail, "hanging": replicas.Hang} {
		for _, rate := range []int{5, 30} {
			runInSynctest(t, fmt.Sprint(name, " at ", rate), func(t *testing.T) {
				s := serve(t, 2, sickBetween(0, time.Hour, fault))
				_, counts := s.load(rate, 30*time.Second, within(time.Second, s.unary))
				assert.Less(t, counts[0], sum(counts)/5)
				assert.Len(t, s.log.lines(), 1)
			})
		}
	}
}

func TestEachOfTwoNeighboursIsNoticed(t *testing.T) {
	for _, second := range []int{1, 2} {
		runInSynctest(t, fmt.Sprint("0 and ", second), func(t *testing.T) {
			start := time.Now()
			s := serve(t, 3, func(replica int, a attempt) step {
				if replica == 0 || replica == second && a.At.Sub(start) > 2*time.Second {
					return replicas.Hang
				}
				return replicas.Answer
			})
			failed, _ := s.load(50, 10*time.Second, s.unary)
			assert.Less(t, failed, 35)
		})
	}
}

func TestShortTimeoutsAndHedgesSaveCallsFromAHang(t *testing.T) {
	for name, opt := range map[string]grpcretry.Option{
		"timeouts": grpcretry.WithAttemptTimeout(15 * time.Millisecond),
		"hedges":   grpcretry.WithHedging(15 * time.Millisecond),
	} {
		runInSynctest(t, name, func(t *testing.T) {
			s := serve(t, 3, sickBetween(time.Second, time.Hour, replicas.Hang), grpcretry.DialOptions(opt)...)
			s.load(100, time.Second, s.unary)
			failed, counts := s.load(100, 10*time.Second, s.unary)
			assert.Less(t, failed, 15)
			assert.Less(t, counts[0], 40)
		})
	}
}

func TestALoneCallerStopsWaitingForAHungReplica(t *testing.T) {
	runInSynctest(t, "one call at a time", func(t *testing.T) {
		s := serve(t, 3, sickBetween(time.Second, time.Hour, replicas.Hang))
		failed := 0
		for i := range 3000 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			if s.unary(ctx, i) != nil {
				failed++
			}
			cancel()
		}
		assert.Less(t, failed, 10)
		assert.Equal(t, 3000, sum(s.Counts()))
	})
}

func TestAReplicaIsTakenBackByStreamsThatStayOpen(t *testing.T) {
	runInSynctest(t, "watches", func(t *testing.T) {
		start := time.Now()
		s := serve(t, 3, func(replica int, a attempt) step {
			if replica == 0 && a.At.Sub(start) < 2*time.Second {
				return replicas.Fail
			}
			return replicas.Hang
		})
		s.load(30, 15*time.Second, s.watch(t))
		_, counts := s.load(30, time.Second, s.watch(t))
		assert.Equal(t, []int{10, 10, 10}, counts)
		assert.Len(t, s.log.lines(), 2)
	})
}

func TestAProbeThatIsSlowToFailTakesNoReplicaBack(t *testing.T) {
	runInSynctest(t, "while the other is busy", func(t *testing.T) {
		s := serve(t, 2, func(replica int, _ attempt) step {
			return step{Delay: 1400 * time.Millisecond, Err: []error{replicas.Fail.Err, nil}[replica]}
		})
		_, counts := s.load(10, 30*time.Second, s.unary)
		assert.Less(t, counts[0], 100)
		assert.Equal(t, []string{`Avoiding replica "replica-0", which is failing`}, s.log.lines())
	})
}

func TestARestartedReplicaIsProbedAtOnce(t *testing.T) {
	runInSynctest(t, "after a minute", func(t *testing.T) {
		s := serve(t, 3, sickBetween(0, time.Minute, replicas.Fail))
		s.load(5, time.Minute, s.unary)
		s.Servers[0].Restart()
		time.Sleep(2 * time.Second) // for grpc to redial
		_, counts := s.load(30, time.Second, s.unary)
		assert.Equal(t, []int{10, 10, 10}, counts)
	})
}

func TestTheLastReplicaIsUsedThoughAvoided(t *testing.T) {
	runInSynctest(t, "the other stops", func(t *testing.T) {
		s := serve(t, 2, sickBetween(0, time.Second, replicas.Fail))
		s.load(50, time.Second, s.unary)
		require.Len(t, s.log.lines(), 1)
		s.Servers[1].Stop()
		synctest.Wait()
		failed, counts := s.load(50, time.Second, s.unary)
		assert.Zero(t, failed)
		assert.Equal(t, []int{50, 0}, counts)
	})
}

func TestADeadReplicaStandsOutAmongFlakyOnes(t *testing.T) {
	runInSynctest(t, "30%", func(t *testing.T) {
		s := serve(t, 3, func(replica int, a attempt) step {
			if replica == 0 || replicas.Draw(replica, a) < 0.3 {
				return replicas.Fail
			}
			return replicas.Answer
		})
		_, counts := s.load(100, 10*time.Second, func(ctx context.Context, _ int) error {
			_, err := s.Get(ctx, &testpb.Request{})
			return err
		})
		assert.Less(t, counts[0], 50)
		assertEven(t, counts[1:], 0.05)
	})
}

func TestAReplicaThatFailsHalfItsAttemptsIsAvoidedOnlyWhenItFailsThemAll(t *testing.T) {
	runInSynctest(t, "one of two", func(t *testing.T) {
		const dies = 5 * time.Minute
		start := time.Now()
		s := serve(t, 2, func(replica int, a attempt) step {
			if replica == 0 && (a.At.Sub(start) > dies || replicas.Draw(replica, a) < 0.5) {
				return replicas.Fail
			}
			return replicas.Answer
		})
		s.load(3, time.Minute, s.unary) // its first runs of failures are a surprise
		s.log.clear()
		_, counts := s.load(3, dies-time.Minute, s.unary)
		assertEven(t, counts, 0.1)
		assert.Empty(t, s.log.lines())
		s.load(3, time.Minute, s.unary)
		assert.Equal(t, []string{`Avoiding replica "replica-0", which is failing`}, s.log.lines())
	})
}
