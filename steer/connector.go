package steer

import (
	"slices"
	"sync"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/pickfirst"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/resolver"
)

// A connector is the balancer of one replica. It keeps a link to the replica, and
// can replace it. The old link serves until the new one is ready, so no call waits for the dial.
type connector struct {
	parent  balancer.ClientConn
	opts    balancer.BuildOptions
	replica *replica

	// callMu is held for calls into a pickfirst, which may call back and take stateMu.
	callMu  sync.Mutex
	config  balancer.ClientConnState
	next    *link   // the replacement, while it connects
	retired []*link // replaced, but their attempts have not all ended
	closed  bool

	stateMu sync.Mutex
	current *link  // written under both locks
	address string // likewise
}

func newConnector(parent balancer.ClientConn, opts balancer.BuildOptions, p *pool) *connector {
	c := &connector{parent: parent, opts: opts}
	c.replica = p.newReplica(c.replace)
	c.current = c.newLink()
	return c
}

func (c *connector) newLink() *link {
	l := &link{ClientConn: c.parent, connector: c}
	l.pickfirst = balancer.Get(pickfirst.Name).Build(l, c.opts)
	return l
}

func (c *connector) UpdateClientConnState(config balancer.ClientConnState) error {
	c.callMu.Lock()
	defer c.callMu.Unlock()
	c.config = config
	if addresses := config.ResolverState.Endpoints[0].Addresses; len(addresses) > 0 {
		c.stateMu.Lock()
		c.address = addresses[0].Addr
		c.stateMu.Unlock()
	}
	if c.next != nil {
		_ = c.next.pickfirst.UpdateClientConnState(config) // current gives the same error
	}
	return c.current.pickfirst.UpdateClientConnState(config)
}

func (c *connector) ResolverError(err error) {
	c.callMu.Lock()
	defer c.callMu.Unlock()
	c.current.pickfirst.ResolverError(err)
}

func (c *connector) ExitIdle() {
	c.callMu.Lock()
	defer c.callMu.Unlock()
	c.current.pickfirst.ExitIdle()
}

// UpdateSubConnState is never called, since pickfirst uses state listeners.
func (*connector) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {}

func (c *connector) Close() {
	c.callMu.Lock()
	defer c.callMu.Unlock()
	c.closed = true
	c.current.pickfirst.Close()
	if c.next != nil {
		c.next.pickfirst.Close()
		c.next = nil
	}
	for _, l := range c.retired {
		l.pickfirst.Close()
	}
	c.retired = nil
}

// replace starts to dial a new connection.
func (c *connector) replace() {
	c.parent.ResolveNow(resolver.ResolveNowOptions{}) // the servers may have moved
	c.callMu.Lock()
	defer c.callMu.Unlock()
	if c.closed {
		return
	}
	if c.next != nil {
		c.next.pickfirst.Close() // it has had a whole pause, so it may have reached a frozen server
	}
	c.next = c.newLink()
	_ = c.next.pickfirst.UpdateClientConnState(c.config) // current has accepted it
}

func (c *connector) linkChanged(l *link, state balancer.State) {
	c.stateMu.Lock()
	defer c.stateMu.Unlock()
	l.state = state
	if l == c.current {
		c.publishLocked()
	} else if state.ConnectivityState != connectivity.Connecting {
		go c.finishReplacing(l) // the lock order forbids taking callMu here
	}
}

// finishReplacing switches to l if it is ready, and else gives it up.
func (c *connector) finishReplacing(l *link) {
	c.callMu.Lock()
	defer c.callMu.Unlock()
	if l != c.next {
		return
	}
	c.next = nil
	unwanted := l
	c.stateMu.Lock()
	if l.state.ConnectivityState == connectivity.Ready {
		unwanted = c.current
		c.current = l
		c.publishLocked()
	}
	c.stateMu.Unlock()
	c.retired = append(c.retired, unwanted)
	unwanted.retire()
}

// closeRetired does nothing if l is already closed.
func (c *connector) closeRetired(l *link) {
	c.callMu.Lock()
	defer c.callMu.Unlock()
	if i := slices.Index(c.retired, l); i >= 0 {
		c.retired = slices.Delete(c.retired, i, i+1)
		l.pickfirst.Close()
	}
}

func (c *connector) publishLocked() {
	state := c.current.state
	if state.ConnectivityState == connectivity.Ready {
		now := c.replica.pool.now()
		c.current.outage.end(now)
		c.replica.connected(c.address, now)
		state.Picker = readyReplica{c.replica, state.Picker, c.current}
	}
	c.parent.UpdateState(state)
}
