//go:build soak

package soak

import (
	"context"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const (
	maxCutGap   = time.Second
	restartGap  = 12 * time.Second
	maxDowntime = time.Second
)

// A network is a server on loopback TCP, and the sockets that lead to it.
type network struct {
	service *service

	mu      sync.Mutex
	server  *grpc.Server // nil while stopped
	addr    *net.TCPAddr // new at each start, since another program may take a freed port
	sockets []*net.TCPConn
}

func (n *network) start() error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.server, n.addr = grpc.NewServer(), listener.Addr().(*net.TCPAddr)
	testpb.RegisterTestServiceServer(n.server, n.service)
	go n.server.Serve(listener) //nolint:errcheck // It fails only once stopped.
	return nil
}

func (n *network) stop() {
	n.mu.Lock()
	server := n.server
	n.server, n.sockets = nil, nil
	n.mu.Unlock()
	if server != nil {
		server.Stop()
	}
}

func (n *network) connect(opts []grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///soak", append(opts,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(n.dial))...)
}

func (n *network) dial(ctx context.Context, address string) (net.Conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.server == nil {
		return nil, syscall.ECONNREFUSED
	}
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", n.addr.String())
	if err == nil {
		n.sockets = append(n.sockets, socket.(*net.TCPConn))
		if address == sickly {
			n.service.ward.admit(socket)
		}
	}
	return socket, err
}

// cut closes a random socket, if there is one, by either FIN or RST.
func (n *network) cut() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.sockets) == 0 {
		return false
	}
	i := rand.N(len(n.sockets))
	socket := n.sockets[i]
	n.sockets = slices.Delete(n.sockets, i, i+1)
	if oneIn(2) {
		_ = socket.SetLinger(0) // fails only on a socket that grpc has closed
	}
	return socket.Close() == nil
}

// disrupt cuts and restarts until ctx ends, and leaves the server running.
func (n *network) disrupt(ctx context.Context, book *ledger) error {
	// The first restart comes early, so that a short run has one too.
	restartAt := time.Now().Add(restartGap / 4)
	for testserver.Sleep(ctx, 1+rand.N(maxCutGap)) == nil {
		if n.cut() {
			book.count("fault: cut")
		}
		if time.Now().Before(restartAt) {
			continue
		}
		n.stop()
		time.Sleep(rand.N(maxDowntime))
		if err := n.start(); err != nil {
			return err
		}
		book.count("fault: restart")
		restartAt = time.Now().Add(restartGap)
	}
	return nil
}
