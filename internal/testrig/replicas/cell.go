package replicas

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/resolver/manual"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// The grid's loads, as shares of the replicas' joint capacity.
const (
	Quiet = 0.1
	Peak  = 0.75
)

const (
	cellDeadline = 2 * time.Second

	// These are in calls a second.
	leadRate      = 2
	leastCapacity = 200 // of all replicas together
)

// A Cell is one run of the grid that compares balancers. Unlike those of a
// [Scenario], its replicas have a capacity, and its calls come at random times.
type Cell struct {
	Trouble  Trouble
	Replicas int
	Clients  int     // connections that share the load
	Load     float64 // such as [Quiet] or [Peak]
	Sheds    bool    // a busy replica refuses an attempt, and does not queue it for long

	Work time.Duration // the mean time that a worker spends on a call
	Lead time.Duration // a time of little traffic, which is not measured
	For  time.Duration // the time under Load that follows
}

// Grid crosses every trouble with every size of service, fleet and load.
func Grid() (cells []Cell) {
	for _, trouble := range gridTroubles {
		for _, replicas := range []int{1, 2, 3, 20} {
			for _, clients := range []int{1, 10} {
				for _, load := range []float64{Quiet, Peak} {
					for _, sheds := range []bool{false, true} {
						cells = append(cells, Cell{
							Trouble: trouble, Replicas: replicas, Clients: clients, Load: load, Sheds: sheds,
							Work: 40 * time.Millisecond, Lead: 10 * time.Second, For: 10 * time.Second,
						})
					}
				}
			}
		}
	}
	return cells
}

func (c Cell) String() string {
	whenBusy := "queue"
	if c.Sheds {
		whenBusy = "shed"
	}
	return fmt.Sprintf("%s/%d replicas that %s/%d clients at %.0f%%", c.Trouble.Name, c.Replicas, whenBusy, c.Clients, 100*c.Load)
}

// workersEach gives a small service enough capacity for a run to be a fair sample.
func (c Cell) workersEach() int {
	return int(math.Ceil(leastCapacity * c.Work.Seconds() / float64(c.Replicas)))
}

// Run plays the cell. The seed fixes when the calls come and what each needs, so
// that balancers meet the same traffic. The options choose the balancer and interceptors.
func (c Cell) Run(seed uint64, opts ...grpc.DialOption) (Result, error) {
	start := time.Now().Add(c.Lead)
	fleet := Start(c.Replicas, c.script(seed, start))
	defer fleet.Stop()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	addresses := fleet.Addresses()
	if c.Trouble.joins && c.Replicas > 1 {
		addresses = addresses[affectedOf(c.Replicas):]
	}
	var clients []testpb.TestServiceClient
	var resolvers []*manual.Resolver
	for range c.Clients {
		conn, resolver, err := fleet.Dial(addresses, opts...)
		if err != nil {
			return Result{}, err
		}
		defer conn.Close() //nolint:errcheck // It fails only if already closed.
		conn.Connect()
		client := testpb.NewTestServiceClient(conn)
		for range c.Trouble.watches {
			if _, err := client.ServerStream(ctx, &testpb.Request{}); err != nil {
				return Result{}, err
			}
		}
		clients = append(clients, client)
		resolvers = append(resolvers, resolver)
	}

	traffic := traffic{clients: clients, luck: rand.New(rand.NewPCG(seed, 0)), origin: start}
	traffic.send(leadRate, c.Lead*3/4)
	for _, resolver := range resolvers {
		resolver.UpdateState(State(fleet.Addresses()...))
	}
	traffic.send(leadRate, time.Until(start))

	if c.Trouble.stops {
		for _, server := range fleet.Servers[:affectedOf(c.Replicas)] {
			server.Stop()
		}
	}
	var restarts sync.WaitGroup
	defer restarts.Wait()
	if c.Trouble.restarts {
		restarts.Go(func() { fleet.restartInTurn(c.For) })
	}
	capacity := float64(c.Replicas*c.workersEach()) / c.Work.Seconds()
	traffic.send(capacity*c.Load*(1+c.Trouble.surge), c.For)
	return fleet.result(traffic.wait().StartingFrom(0), start), nil
}

func (c Cell) script(seed uint64, start time.Time) func(int, testserver.Attempt) testserver.Step {
	longestWait := time.Hour
	if c.Sheds {
		longestWait = 2 * c.Work
	}
	var staff []*workers
	for range c.Replicas {
		staff = append(staff, &workers{longestWait: longestWait, freeAt: make([]time.Time, c.workersEach())})
	}
	return func(replica int, a testserver.Attempt) testserver.Step {
		if a.Method == testpb.TestService_ServerStream_FullMethodName {
			return Hang
		}
		return testserver.Step{Handle: func(stream testserver.Stream) error {
			req, err := stream.Recv()
			if err != nil {
				return err
			}
			v := visit{replica: replica, replicas: c.Replicas, usual: c.Work, since: a.At.Sub(start), luck: luckOf(seed, req, a)}
			v.served = staff[replica].servedCount() / c.workersEach()
			v.work = c.Work/2 + time.Duration(v.luck.Int64N(int64(c.Work)))
			if c.Trouble.change != nil && (v.since >= 0 || c.Trouble.early) {
				c.Trouble.change(&v)
			}
			if err := testserver.Sleep(stream.Context(), v.delay); err != nil {
				return err
			}
			if v.err != nil {
				return v.err
			}
			if err := staff[replica].serve(stream.Context(), v.work); err != nil {
				return err
			}
			return stream.Send(&testpb.Response{})
		}}
	}
}

// luckOf depends on the call and the number of its attempt, but not on the replica.
func luckOf(seed uint64, req *testpb.Request, a testserver.Attempt) *rand.Rand {
	var key [32]byte
	copy(key[:], fmt.Sprint(seed, req.GetId(), a.Metadata.Get("grpc-previous-rpc-attempts")))
	return rand.New(rand.NewChaCha8(key))
}
