//go:build unix

package interop

import (
	"context"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/steer"
)

// A frozen process keeps its sockets open, and the kernel goes on acknowledging
// data, so nothing but its silence shows that it is sick.
func TestSteerAvoidsAFrozenReplicaAndTakesItBack(t *testing.T) {
	frozen, second, third := startBackend(t), startBackend(t), startBackend(t)
	resolver := manual.NewBuilderWithScheme("passthrough") // in place of the one that dial names
	resolver.InitialState(replicas.State(frozen.addr, second.addr, third.addr))

	var mu sync.Mutex
	var changes []grpcretry.Event
	observer := grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
		mu.Lock()
		defer mu.Unlock()
		if e.Replica == frozen.addr {
			changes = append(changes, e)
		}
	})
	lastChangeIs := func(kind grpcretry.EventKind, symptom string) bool {
		mu.Lock()
		defer mu.Unlock()
		return len(changes) > 0 && changes[len(changes)-1].Kind == kind && changes[len(changes)-1].Symptom == symptom
	}
	c := dial(t, "replicas", append(interceptors(observer), steer.DialOption(), grpc.WithResolvers(resolver))...)

	var running sync.WaitGroup
	defer running.Wait()
	sent, answers := 0, map[string]int{}
	// send starts a call, which may fail only by outliving a timeout that it was given.
	send := func(timeout time.Duration) {
		sent++
		ctx := bounded(t)
		running.Go(func() {
			var from peer.Peer
			if timeout > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, timeout)
				defer cancel()
			}
			_, err := unary(ctx, c, &testpb.Request{}, grpc.Peer(&from))
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				answers[from.Addr.String()]++
			} else if assert.Positive(t, timeout, err) {
				assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
			}
		})
	}
	const patient = 0 // such a call waits for the frozen replica
	sendUntil := func(what string, timeout time.Duration, done func() bool) {
		waitFor(t, what, func() bool {
			send(timeout)
			return done()
		})
	}
	answersOf := func(p *process) int {
		mu.Lock()
		defer mu.Unlock()
		return answers[p.addr]
	}

	sendUntil("each replica to answer", patient, func() bool { return min(answersOf(frozen), answersOf(second), answersOf(third)) >= 20 })
	running.Wait()
	require.NoError(t, frozen.cmd.Process.Signal(syscall.SIGSTOP))
	sendUntil("it to be avoided", 500*time.Millisecond, func() bool { return lastChangeIs(grpcretry.EventAvoid, "hanging") })
	running.Wait()

	const calls = 200
	before, start := answersOf(second)+answersOf(third), time.Now()
	for range calls {
		send(patient)
		time.Sleep(5 * time.Millisecond)
	}
	probes := int(time.Since(start)/time.Second) + 2
	waitFor(t, "the others to answer all but the probes", func() bool { return answersOf(second)+answersOf(third)-before >= calls-probes })

	require.NoError(t, frozen.cmd.Process.Signal(syscall.SIGCONT))
	sendUntil("it to be taken back", patient, func() bool { return lastChangeIs(grpcretry.EventRestore, "") })
	running.Wait()
	before = answersOf(frozen)
	for range 30 {
		send(patient)
		running.Wait()
	}
	assert.InDelta(t, 10, answersOf(frozen)-before, 1)
	assert.Equal(t, sent, c.attempts())
}

func TestSteerReplacesAConnectionToAFrozenServer(t *testing.T) {
	frozen, other := startBackend(t), startBackend(t)
	// As behind a virtual address, the first connection leads to one server and the next to another.
	addrs := make(chan string, 2)
	addrs <- frozen.addr
	addrs <- other.addr
	close(addrs)
	conn, err := grpc.NewClient("passthrough:///virtual", steer.DialOption(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", <-addrs)
		}))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	client := testpb.NewTestServiceClient(conn)
	for range 50 {
		_, err = client.Unary(bounded(t), &testpb.Request{})
		require.NoError(t, err)
	}

	require.NoError(t, frozen.cmd.Process.Signal(syscall.SIGSTOP))
	waitFor(t, "the other server to answer", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		var from peer.Peer
		_, err := client.Unary(ctx, &testpb.Request{}, grpc.Peer(&from))
		return err == nil && from.Addr.String() == other.addr
	})
}
