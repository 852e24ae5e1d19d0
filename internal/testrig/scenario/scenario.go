// Package scenario puts a client through outages under steady load, and measures
// what it and the server suffer. Run it inside a synctest bubble.
package scenario

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const (
	// Healthy is how long a scenario runs before its fault.
	Healthy = 10 * time.Second

	answerTime = 2 * time.Millisecond

	// badKey is the header that marks a request which always fails.
	badKey = "bad-request"
)

// Scenario is one kind of trouble.
type Scenario struct {
	Name string

	// Calls that start From to To after the fault begins are the ones measured.
	From, To time.Duration

	// serve returns the server's behaviour for one run, by time since the fault
	// began, which is negative before it.
	serve func(Traffic) behaviour

	badEvery int  // one request in so many always fails
	asProxy  bool // failures are those of a proxy with no backend
	shape    Shape
	traffic  *Traffic // nil for evenly spaced calls

	clients   int           // that share the load, if more than one
	burst     int           // calls that start with the fault, in place of the steady load
	down      time.Duration // how long the server is stopped
	proxied   bool          // by an HTTP/2 proxy, where the load is then measured
	hops      int           // services between the caller and the server
	hopOpts   []grpc.ServerOption
	neighbour bool // every other call is to a method that is down, and is not measured
}

// Fleet returns the scenario with its load shared among so many connections.
func (s Scenario) Fleet(clients int) Scenario {
	s.Name, s.clients = fmt.Sprintf("%s, %d clients", s.Name, clients), clients
	return s
}

// Clients returns how many connections share the load.
func (s Scenario) Clients() int { return max(1, s.clients) }

// Burst returns the scenario with so many calls at the start of the fault, and none after.
func (s Scenario) Burst(calls int) Scenario {
	s.Name, s.burst = fmt.Sprintf("%s, burst of %d", s.Name, calls), calls
	return s
}

// Behind returns the scenario with so many services between the caller and the server.
func (s Scenario) Behind(services int) Scenario {
	s.Name, s.hops = fmt.Sprintf("%s, behind %d services", s.Name, services), services
	return s
}

// WithServerOptions returns the scenario with options for the services along its chain.
func (s Scenario) WithServerOptions(opts ...grpc.ServerOption) Scenario {
	s.hopOpts = opts
	return s
}

// AsProxy returns the scenario with each failure answered as by a proxy that has no
// backend. That is Envoy's text over gRPC, and a bare 503 over HTTP.
func (s Scenario) AsProxy() Scenario {
	s.asProxy = true
	return s
}

// A Shape makes one whole call.
type Shape func(context.Context, testpb.TestServiceClient, ...grpc.CallOption) error

// Unary is the shape of a scenario's calls, unless it is given another.
func Unary(ctx context.Context, c testpb.TestServiceClient, opts ...grpc.CallOption) error {
	_, err := c.Unary(ctx, &testpb.Request{Id: 1}, opts...)
	return err
}

// Of returns the scenario with calls of another shape.
func (s Scenario) Of(shape Shape) Scenario {
	s.shape = shape
	return s
}

// Client returns the dial options of the client under test, anew for each connection.
type Client func() []grpc.DialOption

// An endpoint is a server or a proxy.
type endpoint interface {
	Dial(...grpc.DialOption) (*grpc.ClientConn, error)
	Arrivals() []time.Time
}

// Run makes rate calls a second in all, in an open loop, and waits for them.
func (s Scenario) Run(rate int, client Client) (Result, error) {
	fault := time.Now().Add(Healthy)
	backend := testserver.Start(s.script(rate, fault))
	defer backend.Stop()
	if s.down > 0 {
		defer time.AfterFunc(Healthy, backend.Stop).Stop()
		defer time.AfterFunc(Healthy+s.down, backend.Restart).Stop()
	}
	var measured endpoint = backend
	if s.proxied {
		proxy := testserver.StartProxy(backend, 0)
		defer proxy.Stop()
		measured = proxy
	}

	var callers []testpb.TestServiceClient
	for next, i := measured, 0; len(callers) < s.Clients(); i++ {
		conn, err := next.Dial(client()...)
		if err != nil {
			return Result{}, err
		}
		defer conn.Close() //nolint:errcheck // It fails only if already closed.
		if i >= s.hops {
			callers = append(callers, testpb.NewTestServiceClient(conn))
			continue
		}
		hop := testserver.Start(testserver.Always(testserver.ForwardTo(testpb.NewTestServiceClient(conn))), s.hopOpts...)
		defer hop.Stop()
		next = hop
	}

	result := Result{From: s.From, To: s.To, Calls: s.load(rate, fault, callers)}
	for _, at := range measured.Arrivals() {
		result.Arrivals = append(result.Arrivals, at.Sub(fault))
	}
	return result, nil
}

// server returns the server of one run. It is safe for concurrent use.
func (s Scenario) server(rate int) func(since time.Duration, isBad bool) testserver.Step {
	var mu sync.Mutex
	serve := s.serve(*cmp.Or(s.traffic, &Traffic{Rate: rate}))
	return func(since time.Duration, isBad bool) testserver.Step {
		mu.Lock()
		defer mu.Unlock()
		step := serve(since)
		if isBad && since >= 0 {
			step = unavailable
		}
		switch t := s.traffic; {
		case step.Err != nil && s.asProxy:
			return noBackend
		case t == nil:
		case step.Err == nil:
			step.Delay = cmp.Or(t.Answer, answerTime)
		default:
			step.Delay = cmp.Or(t.Failure, answerTime)
		}
		return step
	}
}

func (s Scenario) script(rate int, fault time.Time) testserver.Script {
	serve := s.server(rate)
	return func(a testserver.Attempt) testserver.Step {
		isToNeighbour := a.Method == testpb.TestService_Get_FullMethodName
		return serve(a.At.Sub(fault), isToNeighbour || a.Metadata[badKey] != nil)
	}
}

func (s Scenario) load(rate int, fault time.Time, clients []testpb.TestServiceClient) (measured Calls) {
	shape := s.shape
	if shape == nil {
		shape = Unary
	}
	toNeighbour := func(i int) bool { return s.neighbour && i%2 == 1 }
	calls := s.drive(rate, fault, func(ctx context.Context, client, i int) error {
		if toNeighbour(i) {
			_, err := clients[client].Get(ctx, &testpb.Request{})
			return err
		}
		return shape(ctx, clients[client])
	})
	for i, c := range calls {
		if !toNeighbour(i) {
			measured = append(measured, c)
		}
	}
	return measured
}
