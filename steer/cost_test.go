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
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry/internal/route"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/steer"
)

// BenchmarkPick fails if a pick and its report cost more than round_robin's by 1%
// of a whole call. Timing two whole calls would lose that difference in noise, so
// it times the pickers of real connections on their own.
func BenchmarkPick(b *testing.B) {
	for _, n := range []int{3, 1000} {
		robin, idle, busy := connectSpied(b, roundrobin.Name, n), connectSpied(b, steer.Name, n), connectSpied(b, steer.Name, n)
		// A pick stops at the first idle replica, so its worst case is that there is none.
		for range n {
			_, err := busy.picker().Pick(balancer.PickInfo{FullMethodName: testpb.TestService_Unary_FullMethodName, Ctx: b.Context()})
			require.NoError(b, err)
		}
		for _, mode := range []struct {
			name       string
			ours       *spiedClient
			goroutines int
			limit      float64 // percent
		}{
			{"idle", idle, 1, 1},
			{"busy", busy, 1, 1},
			// Cores that do nothing but pick contend for the counters far more than real calls
			// make them. This can exceed 1%, so its limit only catches a shared lock or the like.
			{"parallel", idle, 4 * runtime.GOMAXPROCS(0), 5},
		} {
			b.Run(fmt.Sprint(n, " replicas/", mode.name), func(b *testing.B) {
				call, steerPick, robinPick := time.Hour, time.Hour, time.Hour
				for b.Loop() {
					// The rounds are about equally long, and each includes garbage collections.
					// The quickest is the least disturbed.
					for range 10 {
						call = min(call, timeEach(mode.goroutines, 1600, func(*route.Call) {
							_, err := robin.Unary(b.Context(), &testpb.Request{})
							assert.NoError(b, err)
						}))
						steerPick = min(steerPick, timeEach(mode.goroutines, 240_000, picking(b, mode.ours.picker())))
						robinPick = min(robinPick, timeEach(mode.goroutines, 240_000, picking(b, robin.picker())))
					}
				}
				added := 100 * float64(steerPick-robinPick) / float64(call)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(call), "ns/call")
				b.ReportMetric(float64(steerPick), "ns/steer")
				b.ReportMetric(float64(robinPick), "ns/round_robin")
				b.ReportMetric(added, "%added")
				assert.LessOrEqual(b, added, mode.limit)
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
		pickAndFinish(b, p, balancer.PickInfo{FullMethodName: testpb.TestService_Unary_FullMethodName, Ctx: call})
	}
}

func pickAndFinish(b *testing.B, p balancer.Picker, info balancer.PickInfo) balancer.SubConn {
	result, err := p.Pick(info)
	if err != nil {
		b.Error(err)
	} else if result.Done != nil {
		result.Done(balancer.DoneInfo{BytesSent: true, BytesReceived: true})
	}
	return result.SubConn
}

// BenchmarkMemory uses 1,000 methods on each of 100 replicas. It fails if that
// takes over 32 bytes for each pair, or if replicas that have gone keep theirs.
func BenchmarkMemory(b *testing.B) {
	const methods, n, generations = 1000, 100, 10
	for b.Loop() {
		client := connectSpied(b, steer.Name, n)
		useAll := func() {
			for m := range methods {
				info := balancer.PickInfo{FullMethodName: fmt.Sprint("/any.Service/Method", m), Ctx: b.Context()}
				for range n {
					pickAndFinish(b, client.picker(), info)
				}
			}
		}
		connected := liveHeap()
		useAll()
		used := liveHeap()
		for generation := range generations {
			client.moveTo(b, (generation+1)*n, n)
			useAll()
		}
		each, left := (used-connected)/(methods*n), liveHeap()-used
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(each, "B/method/replica")
		b.ReportMetric(left/(generations*n), "B/gone-replica")
		assert.LessOrEqual(b, each, 32.0)
		assert.Less(b, left, used-connected, "ten sets of replicas that have gone keep less than one set needs")
	}
}

func liveHeap() float64 {
	// Connections close in the background, and pools take two collections to empty.
	for range 3 {
		time.Sleep(500 * time.Millisecond)
		runtime.GC()
	}
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

type echo struct {
	testpb.UnimplementedTestServiceServer
}

func (echo) Unary(context.Context, *testpb.Request) (*testpb.Response, error) {
	return &testpb.Response{}, nil
}

// A spiedClient is a connection whose picker can be called directly.
type spiedClient struct {
	testpb.TestServiceClient
	resolver *manual.Resolver
	spy      *spy
}

func (c *spiedClient) picker() balancer.Picker { return c.spy.state.Load().Picker }

// moveTo gives the client n replicas, numbered from first, and waits until its picker uses them all.
func (c *spiedClient) moveTo(b *testing.B, first, n int) {
	var addresses []string
	for i := range n {
		addresses = append(addresses, replicas.Address(first+i))
	}
	c.resolver.UpdateState(replicas.State(addresses...))
	require.Eventually(b, func() bool {
		state, reached := c.spy.state.Load(), map[balancer.SubConn]bool{}
		for i := 0; i < n && state != nil && state.ConnectivityState == connectivity.Ready; i++ {
			reached[pickAndFinish(b, state.Picker, balancer.PickInfo{Ctx: b.Context()})] = true
		}
		return len(reached) == n
	}, time.Minute, 10*time.Millisecond)
}

// connectSpied returns a client of n replicas, which are all one server.
func connectSpied(b *testing.B, policy string, n int) *spiedClient {
	listener, server := bufconn.Listen(16<<10), grpc.NewServer()
	testpb.RegisterTestServiceServer(server, echo{})
	go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
	b.Cleanup(server.Stop)

	spy := &spy{Builder: balancer.Get(policy)}
	balancer.Register(spy)
	conn, resolver, err := new(replicas.Fleet).Dial([]string{replicas.Address(0)},
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"spy": {}}]}`),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := listener.DialContext(ctx)
			return noWriteDeadline{conn}, err
		}))
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, conn.Close()) })
	conn.Connect()

	client := &spiedClient{testpb.NewTestServiceClient(conn), resolver, spy}
	client.moveTo(b, 0, n)
	return client
}

// noWriteDeadline drops the deadline that grpc sets as it closes a connection,
// since bufconn's timer would keep the buffers on the heap for 10 s.
type noWriteDeadline struct{ net.Conn }

func (noWriteDeadline) SetWriteDeadline(time.Time) error { return nil }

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
