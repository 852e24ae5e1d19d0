//go:build soak

package soak

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

// Every address leads to the one server, so a replica is a socket. Those that
// were dialled as sickly fall sick for a while, every so often.
const (
	sickly      = "sickly"
	mostSockets = 3 // of one connection

	sickFor     = 8 * time.Second
	stallFor    = 3 * time.Second
	sicknessGap = 5 * time.Second
)

// A ward knows which sockets are sick.
type ward struct {
	mu     sync.Mutex
	sickly map[string]bool // by the client's end
	sick   bool
	stalls bool // sick sockets stall, and do not fail
}

func (w *ward) admit(socket net.Conn) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sickly[socket.LocalAddr().String()] = true
}

func (w *ward) setSick(sick, stalls bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sick, w.stalls = sick, stalls
}

// sicken makes sockets fail and stall by turns until ctx ends, and leaves them well.
func (w *ward) sicken(ctx context.Context) {
	for stalls := false; testserver.Sleep(ctx, sicknessGap) == nil; stalls = !stalls {
		w.setSick(true, stalls)
		_ = testserver.Sleep(ctx, sickFor) // the loop's own sleep notices the end
		w.setSick(false, false)
	}
}

// check gives an attempt on a sick socket its fault.
func (w *ward) check(ctx context.Context) error {
	from, _ := peer.FromContext(ctx)
	w.mu.Lock()
	sick, stalls := w.sick && w.sickly[from.Addr.String()], w.stalls
	w.mu.Unlock()
	switch {
	case !sick:
		return nil
	case stalls:
		return testserver.Sleep(ctx, stallFor)
	default:
		return status.Error(codes.Unavailable, "sick")
	}
}

// steered returns the options of a connection that uses the balancer, and a
// function that keeps its addresses coming and going until ctx ends.
func steered(pinned bool) (opts []grpc.DialOption, churn func(context.Context)) {
	resolver := manual.NewBuilderWithScheme("passthrough") // in place of the one that connect names
	addresses := func() []string {
		if pinned {
			return []string{sickly}
		}
		return []string{sickly, "steady", "passing"}[:mostSockets-rand.N(2)]
	}
	resolver.InitialState(replicas.State(addresses()...))
	return []grpc.DialOption{steer.DialOption(), grpc.WithResolvers(resolver)}, func(ctx context.Context) {
		for testserver.Sleep(ctx, maxCutGap) == nil {
			resolver.UpdateState(replicas.State(addresses()...))
		}
	}
}

// replacementCounter reads grpclog, the only place where a replacement shows.
type replacementCounter struct{ book *ledger }

func countReplacements(book *ledger) {
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, replacementCounter{book}, os.Stderr))
}

func (c replacementCounter) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("Replacing the connection")) {
		c.book.count("steer: replacement")
	}
	return len(line), nil
}
