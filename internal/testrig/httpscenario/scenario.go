// Package httpscenario puts HTTP clients through the troubles of package scenario,
// by way of a net/http gateway to its server. Run it inside a synctest bubble.
package httpscenario

import (
	"cmp"
	"context"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// Scenario is one kind of trouble, as an HTTP client meets it.
type Scenario struct {
	scenario.Scenario
	Status int // of every failure, or Refused

	away time.Duration // how long the gateway fails by itself
}

// Refused is the Status of a gateway that takes no connections.
const Refused = 0

// Away is a server that stops for d, with calls measured until to.
// d must cover the 140 ms of scenario.Blip, which is healthy otherwise.
func Away(name string, status int, d, to time.Duration) Scenario {
	s := scenario.Blip
	s.Name, s.To = name, to
	return Scenario{s, status, d}
}

// A Client returns a function that makes one call, with state of its own.
type Client func(base http.RoundTripper) func(context.Context) error

// Transport is the client that uses Retrier.Transport, with no options.
func Transport(base http.RoundTripper) func(context.Context) error {
	return Through(newRetrier().Transport(base))
}

// Do is the client that uses Retrier.Do, with no options.
func Do(base http.RoundTripper) func(context.Context) error {
	r, get := newRetrier(), Through(base)
	return func(ctx context.Context) error { return r.Do(ctx, get) }
}

func newRetrier() *grpcretry.Retrier {
	r, _ := grpcretry.New() // only an option can fail it
	return r
}

// Through is the client that makes a GET with transport. Any status but 200 fails it.
func Through(transport http.RoundTripper) func(context.Context) error {
	client := &http.Client{Transport: transport}
	return func(ctx context.Context) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://example.com/", nil)
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close() //nolint:errcheck // It has been read.
		if _, err = io.Copy(io.Discard, resp.Body); err != nil || resp.StatusCode == http.StatusOK {
			return err
		}
		seconds, _ := strconv.Atoi(resp.Header.Get("Retry-After"))
		return &grpcretry.UpstreamError{Code: resp.StatusCode, RetryAfter: time.Duration(seconds) * time.Second}
	}
}

// Run makes rate calls a second in all, from so many clients in turn. A refused
// dial counts among the result's arrivals.
func (s Scenario) Run(rate, clients int, client Client) (scenario.Result, error) {
	g := &gateway{Scenario: s, fault: time.Now().Add(scenario.Healthy)}
	server := Start(g)
	defer server.Stop()
	if s.Status == Refused {
		defer time.AfterFunc(scenario.Healthy, server.Stop).Stop()
		defer time.AfterFunc(scenario.Healthy+s.away, server.Restart).Stop()
	}
	calls := make([]func(context.Context) error, clients)
	for i := range calls {
		base := server.Transport()
		g.countRefusals(base)
		calls[i] = client(base)
	}

	// Package scenario makes gRPC calls. Each becomes an HTTP call here, and gRPC again at the gateway.
	var turn atomic.Int64
	viaHTTP := func(ctx context.Context, method string, req, _ any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, _ ...grpc.CallOption) error {
		g.once.Do(func() {
			g.backend = func(ctx context.Context) error { return invoke(ctx, method, req, new(testpb.Response), cc) }
		})
		return calls[int(turn.Add(1))%clients](ctx)
	}
	result, err := s.Scenario.Run(rate, func() []grpc.DialOption { return []grpc.DialOption{grpc.WithUnaryInterceptor(viaHTTP)} })
	g.mu.Lock()
	defer g.mu.Unlock()
	result.Arrivals = g.arrivals
	return result, err
}

type gateway struct {
	Scenario
	fault time.Time

	once    sync.Once
	backend func(context.Context) error

	mu       sync.Mutex
	arrivals []time.Duration
}

func (g *gateway) arrive() (sinceFault time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.arrivals = append(g.arrivals, time.Since(g.fault))
	return time.Since(g.fault)
}

func (g *gateway) countRefusals(base *http.Transport) {
	dial := base.DialContext
	base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			g.arrive()
		}
		return conn, err
	}
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	err := status.Error(codes.Unavailable, "away")
	if since := g.arrive(); since < 0 || since >= g.away {
		err = g.backend(req.Context())
	}
	if err == nil {
		return
	}
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(info.GetRetryDelay().AsDuration().Seconds()))))
		}
	}
	// A request can slip in as the server stops, when the status is Refused.
	http.Error(w, "not now", cmp.Or(g.Status, http.StatusInternalServerError))
}
