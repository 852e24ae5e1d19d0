// Package replicas runs several test servers as one service, and puts a client
// through their faults under steady load. Run scenarios inside a synctest bubble.
package replicas

import (
	"context"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/grpcretry/grpcretry/internal/testserver"
)

// Virtual is an address that hides all replicas, as a Kubernetes Service does.
// Each new connection leads to the next one, starting with replica 0.
const Virtual = "virtual"

const addressPrefix = "replica-"

// Address returns the address of one replica.
func Address(replica int) string { return addressPrefix + strconv.Itoa(replica) }

// State returns the resolver state that lists the addresses.
func State(addresses ...string) (state resolver.State) {
	for _, address := range addresses {
		state.Endpoints = append(state.Endpoints, resolver.Endpoint{Addresses: []resolver.Address{{Addr: address}}})
	}
	return state
}

// A Fleet is the replicas of one service.
type Fleet struct {
	Servers []*testserver.Server

	mu    sync.Mutex
	dials []time.Time
	pipes []*pipe
}

// Start returns n running replicas, which share a script.
func Start(n int, script func(replica int, a testserver.Attempt) testserver.Step, opts ...grpc.ServerOption) *Fleet {
	f := new(Fleet)
	for i := range n {
		f.Servers = append(f.Servers, testserver.Start(func(a testserver.Attempt) testserver.Step { return script(i, a) }, opts...))
	}
	return f
}

// Stop stops every replica.
func (f *Fleet) Stop() {
	for _, server := range f.Servers {
		server.Stop()
	}
}

// restartInTurn kills each replica and starts it again, one after another, over d.
func (f *Fleet) restartInTurn(d time.Duration) {
	turn := d / time.Duration(len(f.Servers))
	for _, server := range f.Servers {
		down := min(turn/2, time.Second)
		server.Stop()
		time.Sleep(down)
		server.Restart()
		time.Sleep(turn - down)
	}
}

// Addresses returns each replica's own address.
func (f *Fleet) Addresses() (addresses []string) {
	for i := range f.Servers {
		addresses = append(addresses, Address(i))
	}
	return addresses
}

// Dial returns a client connection, which the caller closes, and the resolver
// that gives it the addresses.
func (f *Fleet) Dial(addresses []string, opts ...grpc.DialOption) (*grpc.ClientConn, *manual.Resolver, error) {
	r := manual.NewBuilderWithScheme("replicas")
	r.InitialState(State(addresses...))
	conn, err := grpc.NewClient("replicas:///service", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(f.DialContext),
		grpc.WithResolvers(r),
	}, opts...)...)
	return conn, r, err
}

// DialContext opens a pipe to a replica's address or to [Virtual].
func (f *Fleet) DialContext(ctx context.Context, address string) (net.Conn, error) {
	f.mu.Lock()
	replica := len(f.dials) % len(f.Servers)
	f.dials = append(f.dials, time.Now())
	f.mu.Unlock()
	if own, err := strconv.Atoi(strings.TrimPrefix(address, addressPrefix)); err == nil {
		replica = own
	}
	conn, err := f.Servers[replica].DialContext(ctx, address)
	if err != nil {
		return nil, err
	}
	p := &pipe{Conn: conn}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pipes = append(f.pipes, p)
	return p, nil
}

// Dials returns when each connection was asked for.
func (f *Fleet) Dials() []time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.dials)
}

// Open returns how many connections the clients have not closed.
func (f *Fleet) Open() (count int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.pipes {
		if !p.closed.Load() {
			count++
		}
	}
	return count
}

// Counts returns how many attempts each replica has seen.
func (f *Fleet) Counts() (counts []int) {
	for _, server := range f.Servers {
		counts = append(counts, server.Count())
	}
	return counts
}

// HalfOpen makes the connections so far lose all that is sent to the servers, as
// when a NAT has forgotten them. New connections work.
func (f *Fleet) HalfOpen() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.pipes {
		p.lossy.Store(true)
	}
}

type pipe struct {
	net.Conn
	lossy, closed atomic.Bool
}

func (p *pipe) Write(data []byte) (int, error) {
	if p.lossy.Load() {
		return len(data), nil
	}
	return p.Conn.Write(data)
}

func (p *pipe) Close() error {
	p.closed.Store(true)
	return p.Conn.Close()
}
