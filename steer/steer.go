// Package steer is a gRPC balancer that sends each call to a replica that is
// likely to answer it. A replica is one of the servers behind a target.
//
// While the replicas are equally busy, it is round robin. Otherwise a call goes
// to the one with the fewest attempts in flight and recent errors, so a slow or
// hung replica gets fewer calls. A replica whose attempts keep failing or
// expiring is avoided: it gets only an occasional call, until it answers one.
//
// If no replica is answering, the balancer replaces a connection. Where one
// address hides many servers, the new connection may reach a healthy one.
//
// The balancer needs no interceptor. With grpcretry's interceptors, a retry,
// hedge or resumption also goes to a replica that its call has not tried.
package steer

import (
	"cmp"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/endpointsharding"
	"google.golang.org/grpc/balancer/pickfirst"
	"google.golang.org/grpc/grpclog"

	"github.com/grpcretry/grpcretry/internal/route"
)

// Name is the balancer's name in the loadBalancingConfig of a service config.
// It takes no settings.
const Name = "grpcretry_steer"

// DialOption makes a connection use the balancer, by setting its default service
// config. If the connection has a service config of its own, or gets one from its
// resolver, put [Name] in that instead.
func DialOption() grpc.DialOption {
	return grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"` + Name + `": {}}]}`)
}

var logger = grpclog.Component(Name)

func init() {
	route.InUse = true
	balancer.Register(builder{})
}

type builder struct{}

func (builder) Name() string { return Name }

// Build stacks the parts. Resolver updates go down, and pickers come up:
//
//	channel
//	  endpointsharding
//	    connector, one for each replica
//	      link, a pickfirst; more than one while a connection is being replaced
func (builder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	p := newPool()
	child := func(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
		return newConnector(cc, opts, p)
	}
	return healthChecked{endpointsharding.NewBalancer(channel{cc, p}, opts, child, endpointsharding.Options{})}
}

// healthChecked lets a service config turn on grpc's health checking.
type healthChecked struct{ balancer.Balancer }

func (b healthChecked) UpdateClientConnState(state balancer.ClientConnState) error {
	return b.Balancer.UpdateClientConnState(balancer.ClientConnState{
		ResolverState: pickfirst.EnableHealthListener(state.ResolverState),
	})
}

// channel puts our picker in place of endpointsharding's while any replica is ready.
type channel struct {
	balancer.ClientConn
	pool *pool
}

func (c channel) UpdateState(state balancer.State) {
	var ready []readyReplica
	for _, child := range endpointsharding.ChildStatesFromPicker(state.Picker) {
		if r, ok := child.State.Picker.(readyReplica); ok {
			ready = append(ready, r)
		}
	}
	// Children come in no fixed order, which would upset the rotation. The resolver's
	// order would not do either: a sick zone could fill all of a pick's choices.
	slices.SortFunc(ready, func(a, b readyReplica) int { return cmp.Compare(a.place, b.place) })
	c.pool.setReady(ready)
	if len(ready) > 0 {
		state.Picker = &picker{c.pool, ready}
	}
	c.ClientConn.UpdateState(state)
}
