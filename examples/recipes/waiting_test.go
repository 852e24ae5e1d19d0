package recipes

import (
	"context"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestLongGap(t *testing.T) {
	const length = 35 * time.Second
	through := func(t *testing.T, l load, g gap, opts []grpc.DialOption) (result, float64) {
		server := g.start(t, healthy, length)
		r := l.connect(t, server, opts...).run(healthy+length+3*time.Second, get)
		return r, attemptsPerCall(t, server, r)
	}
	for name, c := range map[string]struct {
		gap
		recipe []grpc.DialOption
	}{
		"stopped":        {stopped, throughALongGap()},
		"behind a proxy": {noBackend, throughALongGap()},
		"unavailable":    {unavailable, throughALongRefusal()},
	} {
		underLoads(t, name, func(t *testing.T, l load) {
			r, perCall := through(t, l, c.gap, c.recipe)
			assert.Zero(t, r.failed)
			assert.Less(t, perCall, 8.0)
		})
	}
	underLoads(t, "the wait does nothing for a server that answers", func(t *testing.T, l load) {
		r, _ := through(t, l, unavailable, throughALongGap())
		assert.Greater(t, r.failed, r.calls/10)
	})
}

// The resolver plays grpc's for DNS, which has just looked and waits 30 s to look again.
func TestRestartAtANewAddress(t *testing.T) {
	moved := func(t *testing.T, l load, opts []grpc.DialOption) result {
		servers := map[string]*testserver.Server{"old": stopped.start(t, healthy, time.Hour), "new": start(t, testserver.Steps())}
		at := func(address string) resolver.State {
			return resolver.State{Addresses: []resolver.Address{{Addr: address}}}
		}
		f := fleet{rate: l.rate}
		for range l.clients {
			dns := manual.NewBuilderWithScheme("passthrough")
			dns.InitialState(at("old"))
			time.AfterFunc(healthy+30*time.Second, func() { dns.UpdateState(at("new")) })
			f.clients = append(f.clients, connect(t, servers["old"], append(opts, grpc.WithResolvers(dns),
				grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
					return servers[address].DialContext(ctx, address)
				}))...))
		}
		r := f.run(35*time.Second, get)
		assert.Equal(t, r.calls-r.failed, servers["old"].Count()+servers["new"].Count())
		return r
	}
	underLoads(t, "recipe", func(t *testing.T, l load) { assert.Zero(t, moved(t, l, throughALongGap()).failed) })
	underLoads(t, "defaults", func(t *testing.T, l load) { assert.Positive(t, moved(t, l, grpcretry.DialOptions()).failed) })
}

func TestUntilTheDeadline(t *testing.T) {
	const length = 20 * time.Second
	for name, g := range gaps {
		underLoads(t, name, func(t *testing.T, l load) {
			server := g.start(t, healthy, length)
			r := l.connect(t, server, grpcretry.DialOptions()...).run(healthy+length, func(ctx context.Context, c pb.TestServiceClient) error {
				_, err := untilTheDeadline(ctx, c, &pb.Request{})
				return err
			})
			assert.Zero(t, r.failed)
			assert.Less(t, attemptsPerCall(t, server, r), 9.0)
		})
	}
}

func TestBeforeASidecar(t *testing.T) {
	for name, g := range map[string]gap{"not listening": stopped, "with no backend yet": noBackend} {
		underLoads(t, name, func(t *testing.T, l load) {
			server := g.start(t, 0, 15*time.Second)
			r := l.connect(t, server, beforeASidecar()...).run(20*time.Second, get)
			assert.Zero(t, r.failed)
			assert.Less(t, attemptsPerCall(t, server, r), 6.0)
		})
		synctest.Test(t, func(t *testing.T) {
			server := g.start(t, 0, time.Second)
			r := load{1, 1}.connect(t, server, beforeASidecar()...).run(time.Second, get)
			assert.Zero(t, r.failed)
			assert.Less(t, r.slowest, 2*time.Second, "a lone call, %s", name)
			assert.LessOrEqual(t, server.Count(), 5)
		})
	}
	underLoads(t, "a wrong address", func(t *testing.T, l load) {
		server := stopped.start(t, 0, time.Hour)
		f := l.connect(t, server, beforeASidecar()...)
		first := f.run(32*time.Second, get)
		assert.Equal(t, first.calls, first.failed)
		assert.Less(t, first.slowest, 31*time.Second, "the wait, and then the backoff")
		assert.Zero(t, server.Count())
	})
}

func TestFailOver(t *testing.T) {
	for name, tc := range map[string]struct {
		gap
		takes time.Duration
	}{"stopped": {stopped, 0}, "behind a proxy": {noBackend, 0}, "unavailable": {unavailable, 0}, "hanging": {hanging, 500 * time.Millisecond}} {
		underLoads(t, name, func(t *testing.T, l load) {
			primary, standby := tc.start(t, healthy, time.Hour), start(t, testserver.Steps())
			spare := connect(t, standby, grpcretry.DialOptions()...)
			r := l.connect(t, primary, grpcretry.DialOptions()...).run(healthy+10*time.Second, func(ctx context.Context, c pb.TestServiceClient) error {
				_, err := failOver(ctx, c, spare, &pb.Request{})
				return err
			})
			assert.Equal(t, result{calls: r.calls, slowest: tc.takes}, r)
			assert.LessOrEqual(t, primary.Count(), r.calls)
			assert.Equal(t, 10*l.rate, standby.Count())
		})
	}
	synctest.Test(t, func(t *testing.T) {
		primary, standby := start(t, testserver.Always(testserver.Fail(codes.NotFound))), start(t, testserver.Steps())
		_, err := failOver(t.Context(), connect(t, primary, grpcretry.DialOptions()...), connect(t, standby), &pb.Request{})
		assert.Equal(t, codes.NotFound, status.Code(err))
		assert.Equal(t, []int{1, 0}, []int{primary.Count(), standby.Count()}, "an answer is not a failure")
	})
}

func TestDoEndsItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := start(t, testserver.Always(ticking(time.Second)))
		client := connect(t, server)
		var stream grpc.ServerStreamingClient[pb.Response]
		require.NoError(t, grpcretry.Do(t.Context(), func(ctx context.Context) (err error) {
			if stream, err = client.ServerStream(ctx, &pb.Request{}); err == nil {
				_, err = stream.Recv()
			}
			return err
		}, grpcretry.WithAttemptTimeout(time.Minute)))
		_, err := stream.Recv()
		assert.Equal(t, codes.Canceled, status.Code(err))
		assert.Equal(t, 1, server.Count())
	})
}

// ticking sends the next id after each pause, for ever.
func ticking(pause time.Duration) testserver.Step {
	return testserver.Step{Handle: func(s testserver.Stream) error {
		req, err := s.Recv()
		for id := req.GetAfter() + 1; err == nil; id++ {
			if err = s.Send(&pb.Response{Id: id}); err == nil {
				err = testserver.Sleep(s.Context(), pause)
			}
		}
		return err
	}}
}

// watch runs twice rate watches for d, checks that each sees every id once, and returns
// the least that any saw.
func (f fleet) watch(t *testing.T, d time.Duration) int64 {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(d, cancel)
	var mu sync.Mutex
	var watches sync.WaitGroup
	least := int64(math.MaxInt64)
	for i := range 2 * f.rate {
		watches.Go(func() {
			var seen int64
			stream, err := watchForEver(ctx, f.clients[i%len(f.clients)], &pb.Request{})
			for err == nil {
				var got *pb.Response
				if got, err = stream.Recv(); err == nil {
					seen++
					assert.Equal(t, seen, got.GetId())
				}
			}
			assert.Error(t, ctx.Err(), "the watch died: %v", err)
			mu.Lock()
			defer mu.Unlock()
			least = min(least, seen)
		})
	}
	watches.Wait()
	return least
}

func TestManyWatchesOutliveAnOutage(t *testing.T) {
	for name, g := range gaps {
		underLoads(t, name, func(t *testing.T, l load) {
			var broken atomic.Bool
			server := start(t, func(testserver.Attempt) testserver.Step {
				if broken.Load() && g.step != nil {
					return *g.step
				}
				return ticking(time.Hour)
			})
			time.AfterFunc(time.Minute, func() {
				if broken.Store(true); g.step == nil {
					server.Stop()
				}
				server.Cut()
				time.Sleep(time.Minute)
				if broken.Store(false); g.step == nil {
					server.Restart()
				}
			})
			assert.EqualValues(t, 2, l.connect(t, server, grpcretry.DialOptions()...).watch(t, 3*time.Minute))
			assert.Less(t, attemptsPerCall(t, server, result{calls: 2 * l.rate}), 20.0, "about one in 5 s")
		})
	}
}

// A mutedConn hears nothing once it is muted, as if its server had lost power.
type mutedConn struct {
	net.Conn
	muted *atomic.Bool
}

func (c mutedConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.muted.Load() {
			return n, err
		}
	}
}

func TestSilentConnection(t *testing.T) {
	ping, allow := keepAlive()
	// silenced watches for 106 s, in the last 41 of which the first connections say nothing.
	silenced := func(t *testing.T, l load, opts ...grpc.DialOption) (seen int64, attempts int) {
		server := start(t, testserver.Always(ticking(time.Minute)), allow)
		var muted atomic.Bool
		time.AfterFunc(65*time.Second, func() { muted.Store(true) })
		dialer := grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := server.DialContext(ctx, address)
			if muted.Load() {
				return conn, err
			}
			return mutedConn{conn, &muted}, err
		})
		return l.connect(t, server, append(append(grpcretry.DialOptions(), dialer), opts...)...).watch(t, 106*time.Second), server.Count()
	}
	underLoads(t, "pings notice it within 40 s", func(t *testing.T, l load) {
		seen, attempts := silenced(t, l, ping)
		assert.EqualValues(t, 3, seen)
		assert.Equal(t, 4*l.rate, attempts)
	})
	underLoads(t, "nothing else does", func(t *testing.T, l load) {
		seen, attempts := silenced(t, l)
		assert.EqualValues(t, 2, seen)
		assert.Equal(t, 2*l.rate, attempts)
	})

	quietFor := func(t *testing.T, opts ...grpc.ServerOption) (attempts int) {
		synctest.Test(t, func(t *testing.T) {
			server := start(t, testserver.Always(ticking(time.Hour)), opts...)
			require.Positive(t, load{1, 1}.connect(t, server, append(grpcretry.DialOptions(), ping)...).watch(t, 10*time.Minute))
			attempts = server.Count()
		})
		return attempts
	}
	assert.Equal(t, 2, quietFor(t, allow))
	assert.Greater(t, quietFor(t), 2, "a server that has not allowed the pings hangs up")
}
