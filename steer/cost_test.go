package steer_test

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/roundrobin"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry/internal/route"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

// BenchmarkPick fails if a pick and its report cost more than round_robin's by 5%
// of a whole call. Timing two whole calls would lose that difference in noise, so
// it times the pickers of real connections on their own.
func BenchmarkPick(b *testing.B) {
	for _, n := range []int{3, 1000} {
		client, theirs := connectSpied(b, roundrobin.Name, n)
		_, ours := connectSpied(b, steer.Name, n)
		for _, mode := range []struct {
			name       string
			goroutines int
		}{{"serial", 1}, {"parallel", 4 * runtime.GOMAXPROCS(0)}} {
			b.Run(fmt.Sprint(n, " replicas/", mode.name), func(b *testing.B) {
				call, steerPick, robinPick := time.Hour, time.Hour, time.Hour
				for b.Loop() {
					for range 5 { // the quickest round is the least disturbed
						call = min(call, timeEach(mode.goroutines, 4000, func(*route.Call) {
							_, err := client.Unary(b.Context(), &testpb.Request{})
							assert.NoError(b, err)
						}))
						steerPick = min(steerPick, timeEach(mode.goroutines, 40_000, picking(b, ours)))
						robinPick = min(robinPick, timeEach(mode.goroutines, 40_000, picking(b, theirs)))
					}
				}
				added := 100 * float64(steerPick-robinPick) / float64(call)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(call), "ns/call")
				b.ReportMetric(float64(steerPick), "ns/steer")
				b.ReportMetric(float64(robinPick), "ns/round_robin")
				b.ReportMetric(added, "%added")
				assert.LessOrEqual(b, added, 5.0)
			})
		}
	}
}

// timeEach shares count runs among the goroutines, each of which has a Call to use.
func timeEach(goroutines, count int, run func(*route.Call)) time.Duration {
	var all sync.WaitGroup
	start := time.Now()
	for range goroutines {
		all.Go(func() {
			call := new(route.Call)
			for range count / goroutines {
				run(call)
			}
		})
	}
	all.Wait()
	return time.Since(start) / time.Duration(count)
}

func picking(b *testing.B, p balancer.Picker) func(*route.Call) {
	return func(call *route.Call) {
		*call = route.Call{Context: context.Background()}
		result, err := p.Pick(balancer.PickInfo{FullMethodName: testpb.TestService_Unary_FullMethodName, Ctx: call})
		if err != nil {
			b.Error(err)
		} else if result.Done != nil {
			result.Done(balancer.DoneInfo{BytesSent: true, BytesReceived: true})
		}
	}
}

type echo struct {
	testpb.UnimplementedTestServiceServer
}

func (echo) Unary(context.Context, *testpb.Request) (*testpb.Response, error) {
	return &testpb.Response{}, nil
}

// connectSpied returns a client of n replicas, and its picker once that uses them all.
func connectSpied(b *testing.B, policy string, n int) (testpb.TestServiceClient, balancer.Picker) {
	listener, server := bufconn.Listen(16<<10), grpc.NewServer()
	testpb.RegisterTestServiceServer(server, echo{})
	go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
	b.Cleanup(server.Stop)

	spy := &spy{Builder: balancer.Get(policy)}
	balancer.Register(spy)
	fleet := replicas.Fleet{Servers: make([]*testserver.Server, n)} // for its addresses and resolver
	conn, _, err := fleet.Dial(fleet.Addresses(),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"spy": {}}]}`),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, conn.Close()) })
	conn.Connect()

	require.Eventually(b, func() bool {
		state, reached := spy.state.Load(), map[balancer.SubConn]bool{}
		for i := 0; i < n && state != nil && state.ConnectivityState == connectivity.Ready; i++ {
			result, _ := state.Picker.Pick(balancer.PickInfo{Ctx: b.Context()})
			reached[result.SubConn] = true
		}
		return len(reached) == n
	}, time.Minute, 10*time.Millisecond)
	return testpb.NewTestServiceClient(conn), spy.state.Load().Picker
}

// A spy builds one balancer, and keeps the last state that it reports.
type spy struct {
	balancer.Builder
	balancer.ClientConn
	state atomic.Pointer[balancer.State]
}

func (*spy) Name() string { return "spy" }

func (s *spy) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	s.ClientConn = cc
	return s.Builder.Build(s, opts)
}

func (s *spy) UpdateState(state balancer.State) {
	s.state.Store(&state)
	s.ClientConn.UpdateState(state)
}
