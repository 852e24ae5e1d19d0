package steer_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	_ "google.golang.org/grpc/health" // for the client's side of health checking
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

// synctest fails any of these tests that leaves a goroutine behind.

func TestAddressesComeAndGoAndReplicasRestart(t *testing.T) {
	for seed := range uint64(4) {
		runInSynctest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := serve(t, 6, sickBetween(0, time.Hour, replicas.Fail), grpcretry.DialOptions()...)
			ctx, stop := context.WithCancel(t.Context())
			var churn sync.WaitGroup
			churn.Go(func() {
				r := rand.New(rand.NewPCG(seed, 0))
				for testserver.Sleep(ctx, 5*time.Millisecond*time.Duration(1+r.IntN(60))) == nil {
					// Replica 5 stays, so there is always one that works.
					listed := slices.DeleteFunc(s.Addresses()[:5], func(string) bool { return r.IntN(4) == 0 })
					s.resolver.UpdateState(replicas.State(append(listed, replicas.Address(5))...))
					if r.IntN(3) == 0 {
						s.Servers[r.IntN(5)].Restart()
					}
				}
			})
			failed, counts := s.load(200, 5*time.Second, s.unary)
			stop()
			churn.Wait()
			assert.Zero(t, failed)
			assert.NotContains(t, counts, 0)
			assert.Less(t, sum(counts), 1200)

			require.NoError(t, s.conn.Close())
			synctest.Wait()
			assert.Zero(t, s.Open())
		})
	}
}

func TestAResolverUpdateKeepsWhatIsKnown(t *testing.T) {
	runInSynctest(t, "an address is added", func(t *testing.T) {
		fleet := startFleet(t, 3, sickBetween(0, time.Hour, replicas.Fail))
		s := connect(t, fleet, fleet.Addresses()[:2])
		s.load(100, 800*time.Millisecond, s.unary)
		state := replicas.State(s.Addresses()...)
		state.Endpoints = append(state.Endpoints, resolver.Endpoint{}, state.Endpoints[1]) // empty and repeated ones do no harm
		s.resolver.UpdateState(state)
		synctest.Wait()
		_, counts := s.load(100, 500*time.Millisecond, s.unary)
		assert.Equal(t, []int{0, 25, 25}, counts)
	})
}

func TestWithNoReplicaCallsFailAsUnderRoundRobin(t *testing.T) {
	for name, trouble := range map[string]func(*service){
		"all stopped":          func(s *service) { s.Stop() },
		"no address":           func(s *service) { s.resolver.UpdateState(resolver.State{}) },
		"a resolver's failure": func(s *service) { s.Stop(); synctest.Wait(); s.resolver.CC().ReportError(assert.AnError) },
	} {
		runInSynctest(t, name, func(t *testing.T) {
			var errs []string
			for _, balancer := range []grpc.DialOption{steer.DialOption(), roundRobin} {
				s := serve(t, 2, healthy, balancer)
				trouble(s)
				synctest.Wait()
				err := s.unary(t.Context(), 0)
				require.Equal(t, codes.Unavailable, status.Code(err))
				assert.Zero(t, sum(s.Counts()))
				errs = append(errs, err.Error())
			}
			assert.Equal(t, errs[1], errs[0])
		})
	}
}

func TestTheConnectionIdlesAndWakes(t *testing.T) {
	runInSynctest(t, "with a replica avoided", func(t *testing.T) {
		s := serve(t, 3, sickBetween(0, time.Hour, replicas.Fail), append(grpcretry.DialOptions(), grpc.WithIdleTimeout(time.Minute))...)
		for range 3 {
			failed, counts := s.load(100, time.Second, s.unary)
			assert.Zero(t, failed)
			assert.Equal(t, 5, counts[0])
			time.Sleep(3 * time.Minute)
			assert.Equal(t, connectivity.Idle, s.conn.GetState())
			assert.Zero(t, s.Open())
		}
	})
}

func TestAReplacementIsDroppedWithItsReplica(t *testing.T) {
	for name, end := range map[string]func(*service){
		"the connection closes": func(s *service) { _ = s.conn.Close() },
		"the address goes":      func(s *service) { s.resolver.UpdateState(resolver.State{}) },
	} {
		// The dial takes 100 ms, and the end comes during it, as it ends, or after it.
		for _, delay := range []time.Duration{0, 100 * time.Millisecond, 200 * time.Millisecond} {
			runInSynctest(t, fmt.Sprint(name, " after ", delay), func(t *testing.T) {
				fleet := startFleet(t, 1, sickBetween(0, time.Hour, replicas.Fail))
				replacing := make(chan struct{})
				s := connect(t, fleet, fleet.Addresses(), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
					if len(fleet.Dials()) == 1 {
						close(replacing)
						time.Sleep(100 * time.Millisecond)
					}
					return fleet.DialContext(ctx, address)
				}))
				go func() {
					<-replacing
					s.resolver.UpdateState(replicas.State(s.Addresses()...))
					time.Sleep(delay)
					end(s)
				}()
				_, counts := s.load(100, 2*time.Second, s.unary)
				assert.InDelta(t, 65, counts[0], 35)
				assert.Len(t, s.Dials(), 2)
				assert.Zero(t, s.Open())
			})
		}
	}
}

func TestItWorksByNameInAServiceConfigWithHealthChecking(t *testing.T) {
	runInSynctest(t, "replica 0 fails, and 1 is not serving at first", func(t *testing.T) {
		const serving = 5 * time.Second
		start := time.Now()
		s := serve(t, 3, func(replica int, a attempt) step {
			if a.Method != grpc_health_v1.Health_Watch_FullMethodName {
				return []step{replicas.Fail, replicas.Answer, replicas.Answer}[replica]
			}
			return step{Handle: func(stream testserver.Stream) error {
				if replica == 1 {
					_ = stream.SendMsg(&grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_NOT_SERVING})
					time.Sleep(serving)
				}
				_ = stream.SendMsg(&grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_SERVING})
				return testserver.Sleep(stream.Context(), time.Hour)
			}}
		}, grpc.WithDefaultServiceConfig(`{
			"loadBalancingConfig": [{"`+steer.Name+`": {}}],
			"healthCheckConfig": {"serviceName": ""}
		}`))
		failed, counts := s.load(100, time.Second, s.unary)
		assert.Equal(t, 5, failed)
		assert.Equal(t, []int{5, 0, 95}, counts)

		time.Sleep(time.Until(start.Add(serving)))
		synctest.Wait()
		_, counts = s.load(100, 510*time.Millisecond, s.unary)
		assert.Equal(t, 1, counts[0], "probes")
		assertEven(t, counts[1:], 0.05)
	})
}

func TestMoreMethodsThanItRemembersAreStillBalanced(t *testing.T) {
	runInSynctest(t, "as through a proxy", func(t *testing.T) {
		s := serve(t, 3, healthy)
		for i := range memo.Limit + 300 {
			require.NoError(t, s.conn.Invoke(t.Context(), fmt.Sprint("/any.Service/Method", i), new(testpb.Request), new(testpb.Response)))
		}
		assertEven(t, s.Counts(), 0.15)
	})
}

func TestTheRootPackageDoesNotImportSteer(t *testing.T) {
	const root = "github.com/grpcretry/grpcretry"
	out, err := exec.Command("go", "list", "-deps", root).Output()
	require.NoError(t, err)
	assert.Contains(t, strings.Fields(string(out)), root)
	assert.NotContains(t, strings.Fields(string(out)), root+"/steer")
}
