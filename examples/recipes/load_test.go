package recipes

import (
	"context"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// A load is a number of clients, each with a connection, that together make rate calls a second.
type load struct{ clients, rate int }

// underLoads runs a test in virtual time for each load.
func underLoads(t *testing.T, name string, test func(*testing.T, load)) {
	t.Helper()
	loads := map[string]load{"20 calls a second": {1, 20}}
	if os.Getenv("CI_SLOW") != "" {
		loads["200 calls a second"], loads["100 quiet clients"] = load{1, 200}, load{100, 50}
	}
	for loadName, l := range loads {
		t.Run(name+"/"+loadName, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, l) }) })
	}
}

func start(t *testing.T, script testserver.Script, opts ...grpc.ServerOption) *testserver.Server {
	t.Helper()
	server := testserver.Start(script, opts...)
	t.Cleanup(server.Stop)
	return server
}

func connect(t *testing.T, server *testserver.Server, opts ...grpc.DialOption) pb.TestServiceClient {
	t.Helper()
	conn, err := server.Dial(opts...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewTestServiceClient(conn)
}

type fleet struct {
	clients []pb.TestServiceClient
	rate    int
}

func (l load) connect(t *testing.T, server *testserver.Server, opts ...grpc.DialOption) fleet {
	t.Helper()
	f := fleet{rate: l.rate}
	for range l.clients {
		f.clients = append(f.clients, connect(t, server, opts...))
	}
	return f
}

type result struct {
	calls, failed int
	slowest       time.Duration
}

type caller = func(context.Context, pb.TestServiceClient) error

func get(ctx context.Context, client pb.TestServiceClient) error {
	_, err := client.Get(ctx, &pb.Request{})
	return err
}

// run starts calls for d, in an open loop, and waits for them all.
func (f fleet) run(d time.Duration, call caller) result {
	r := result{calls: int(d.Seconds() * float64(f.rate))}
	var mu sync.Mutex
	var calls sync.WaitGroup
	for i := range r.calls {
		calls.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
			defer cancel()
			begun := time.Now()
			err := call(ctx, f.clients[i%len(f.clients)])
			mu.Lock()
			defer mu.Unlock()
			if r.slowest = max(r.slowest, time.Since(begun)); err != nil {
				r.failed++
			}
		})
		time.Sleep(time.Second / time.Duration(f.rate))
	}
	calls.Wait()
	return r
}

// healthy is long enough for every client to have made a call.
const healthy = 2 * time.Second

// A gap is a time in which a server plays the step, or is stopped if that is nil.
type gap struct{ step *testserver.Step }

var (
	stopped     = gap{}
	noBackend   = gap{&testserver.Step{Err: status.Error(codes.Unavailable, "no healthy upstream")}}
	unavailable = gap{&down}
	hanging     = gap{&testserver.Step{Delay: time.Hour}}

	gaps = map[string]gap{"stopped": stopped, "behind a proxy": noBackend, "unavailable": unavailable}
)

// start returns a server whose gap begins after the first duration and lasts for the second.
func (g gap) start(t *testing.T, after, length time.Duration) *testserver.Server {
	t.Helper()
	begins := time.Now().Add(after)
	server := start(t, func(a testserver.Attempt) testserver.Step {
		if since := a.At.Sub(begins); g.step != nil && since >= 0 && since < length {
			return *g.step
		}
		return testserver.Step{}
	})
	if g.step == nil {
		time.AfterFunc(max(0, after-time.Millisecond), server.Stop) // between two calls
		restart := time.AfterFunc(after+length, server.Restart)
		t.Cleanup(func() { restart.Stop() })
		synctest.Wait()
	}
	return server
}

// attemptsPerCall also logs the run.
func attemptsPerCall(t *testing.T, server *testserver.Server, r result) float64 {
	t.Helper()
	perCall := float64(server.Count()) / float64(r.calls)
	t.Logf("%+v, %.2f attempts a call", r, perCall)
	return perCall
}
