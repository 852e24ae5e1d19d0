//go:build soak

// Package soak runs every kind of call at once, in real time, against a server
// that fails, loses connections and restarts:
//
//	go test -tags soak -race -count=1 -v ./internal/testrig/soak
package soak

import (
	"context"
	"flag"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
)

var duration = flag.Duration("soak", time.Minute, "how long to start calls for")

const (
	callers     = 1000
	connections = 8 // the second half use the steer balancer
	warmUp      = 10 * time.Second
	// patience is how long the last calls, and then their goroutines, have to end.
	patience = 45 * time.Second

	// goroutinesPerSocket covers grpc's own, on both sides.
	goroutinesPerSocket = 10
	// heapSlack covers what the runtime keeps after a higher peak of goroutines.
	heapSlack = 2 << 20
)

func TestSoak(t *testing.T) {
	book := newLedger()
	countReplacements(book)
	cold := measure()
	// The runtime never frees a goroutine's record, and grpc and protobuf build
	// tables on first use, so the heap's starting level is taken after a short run.
	// It has no cuts, which could release a call that hangs.
	soak(t, book, callers, warmUp, false)
	start := settle(t, cold.goroutines)
	book.resetCounts()

	// The balancer judges by round trips in a row, and a full load makes them too slow for it to act on much.
	soak(t, book, callers/10, sicknessGap+sickFor+time.Second, true)
	open := soak(t, book, callers, *duration, true)
	end := settle(t, cold.goroutines)

	t.Logf("\n%s", book.summary())
	t.Logf("cold %+v, start %+v, idle connections %+v, end %+v", cold, start, open, end)
	assert.Less(t, open.heap-start.heap, int64(heapSlack), "heap growth with the connections open")
	assert.Less(t, end.heap-start.heap, int64(heapSlack), "heap growth")
	assert.Empty(t, book.audit(), "wrong results")
	for _, name := range mustHappen() {
		assert.Positive(t, book.counts[name], "the soak never saw: %s", name)
	}
}

// mustHappen lists the counts without which a pass would prove little.
func mustHappen() []string {
	names := []string{
		"fault: cut", "fault: restart",
		"event: retry after backoff", "event: retry after pushback", "event: retry after reconnect",
		"event: resume after backoff", "event: hedge after none",
		"event: avoid after none", "event: restore after none", "steer: replacement",
		"reason: " + grpcretry.ErrMaybeSent.Error(), "reason: " + grpcretry.ErrCommitted.Error(),
	}
	for _, k := range kinds {
		for _, o := range []outcome{succeeded, recovered, interrupted} {
			names = append(names, k.name+": "+string(o))
		}
	}
	return names
}

// soak runs the callers for d. It returns the level once they have ended but
// the connections are open, since closing those would hide what they leak.
func soak(t *testing.T, book *ledger, callers int, d time.Duration, disrupted bool) level {
	// Two connections have several sockets.
	idle := runtime.NumGoroutine() + (connections+2*(mostSockets-1))*goroutinesPerSocket
	server := &network{service: &service{book: book, ward: &ward{sickly: map[string]bool{}}}}
	require.NoError(t, server.start())
	defer server.stop()

	// Calls that are not interrupted have no deadline to end a hang, and this
	// context outlives them, so that anything left attached to it is measured.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	running, stop := context.WithTimeout(ctx, d)
	defer stop()

	var all sync.WaitGroup
	for i := range connections {
		opts := setUp(i)
		if i >= connections/2 {
			balancer, churn := steered(i >= connections-2)
			opts = append(opts, balancer...)
			if disrupted {
				all.Go(func() { churn(running) })
			}
		}
		conn, err := server.connect(opts)
		require.NoError(t, err)
		defer func() { assert.NoError(t, conn.Close()) }()
		for range callers / connections {
			all.Go(func() {
				for id, ok := book.nextID(running); ok; id, ok = book.nextID(running) {
					runCall(ctx, conn, book, id)
				}
			})
		}
	}
	if disrupted {
		all.Go(func() { assert.NoError(t, server.disrupt(running, book)) })
		all.Go(func() { server.service.ward.sicken(running) })
	}

	ended := make(chan struct{})
	go func() {
		all.Wait()
		close(ended)
	}()
	select {
	case <-ended:
	case <-time.After(d + patience):
		require.FailNow(t, "calls hang", goroutines())
	}
	return settle(t, idle)
}

// setUp alternates between the two ways to install the package.
func setUp(i int) []grpc.DialOption {
	if i%2 == 0 {
		return grpcretry.DialOptions()
	}
	return []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor()),
		grpc.WithStreamInterceptor(grpcretry.StreamClientInterceptor()),
	}
}

type level struct {
	goroutines int
	heap       int64 // live bytes
}

func measure() level {
	// Pools take two collections to empty, and a cleanup frees its object in a third.
	for range 4 {
		runtime.GC()
		time.Sleep(10 * time.Millisecond)
	}
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return level{runtime.NumGoroutine(), int64(stats.HeapAlloc)}
}

// settle waits until at most limit goroutines are left.
func settle(t *testing.T, limit int) level {
	t.Helper()
	for deadline := time.Now().Add(patience); runtime.NumGoroutine() > limit; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			require.FailNow(t, "goroutines leak", "want at most %d\n%s", limit, goroutines())
		}
	}
	return measure()
}

func goroutines() string {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // a Builder never fails
	return stacks.String()
}
