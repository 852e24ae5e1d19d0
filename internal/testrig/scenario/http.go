package scenario

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/httpserver"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// An HTTPClient returns a function that makes one call, with state of its own.
type HTTPClient func(base http.RoundTripper) func(context.Context) error

// Transport is the client that uses Retrier.Transport, with no options.
func Transport(base http.RoundTripper) func(context.Context) error {
	return Get(new(grpcretry.Retrier).Transport(base))
}

// Do is the client that uses Retrier.Do, with no options.
func Do(base http.RoundTripper) func(context.Context) error {
	r, get := new(grpcretry.Retrier), Get(base)
	return func(ctx context.Context) error { return r.Do(ctx, get) }
}

// Get is the client that makes a GET with transport. Any status but 200 fails it.
func Get(transport http.RoundTripper) func(context.Context) error {
	client := &http.Client{Transport: transport}
	return func(ctx context.Context) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://example.com/", nil)
		if err != nil {
			return err
		}
		if md, _ := metadata.FromOutgoingContext(ctx); md[badKey] != nil {
			req.Header.Set(badKey, "yes")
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

// RunHTTP is [Scenario.Run] over net/http. The server's own Unavailable is a 500, a
// proxy's a 503, and ResourceExhausted a 429. A refused dial counts among the arrivals.
func (s Scenario) RunHTTP(rate int, client HTTPClient) Result {
	site := &site{Scenario: s, fault: time.Now().Add(Healthy), server: s.server(rate)}
	server := httpserver.Start(site)
	defer server.Stop()
	if s.down > 0 && !s.proxied {
		defer time.AfterFunc(Healthy, server.Stop).Stop()
		defer time.AfterFunc(Healthy+s.down, server.Restart).Stop()
	}
	callers := make([]func(context.Context) error, s.Clients())
	for i := range callers {
		callers[i] = client(site.countingRefusals(server.Transport()))
	}

	calls := s.drive(rate, site.fault, func(ctx context.Context, client, _ int) error { return callers[client](ctx) })
	site.mu.Lock()
	defer site.mu.Unlock()
	return Result{From: s.From, To: s.To, Calls: calls, Arrivals: site.arrivals}
}

// A site plays a scenario's server over HTTP.
type site struct {
	Scenario
	fault  time.Time
	server func(since time.Duration, isBad bool) testserver.Step

	mu       sync.Mutex
	arrivals []time.Duration
}

func (s *site) arrive() (sinceFault time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.arrivals = append(s.arrivals, time.Since(s.fault))
	return time.Since(s.fault)
}

func (s *site) countingRefusals(base *http.Transport) *http.Transport {
	dial := base.DialContext
	base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			s.arrive()
		}
		return conn, err
	}
	return base
}

func (s *site) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	since := s.arrive()
	if s.proxied && since >= 0 && since < s.down {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	step := s.server(since, req.Header.Get(badKey) != "")
	if testserver.Sleep(req.Context(), step.Delay) != nil || step.Err == nil {
		return
	}
	if wait := statedDelay(step.Err); wait > 0 {
		w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(wait.Seconds()))))
	}
	code := http.StatusInternalServerError
	switch {
	case isProxys(step):
		code = http.StatusServiceUnavailable
	case status.Code(step.Err) == codes.ResourceExhausted:
		code = http.StatusTooManyRequests
	}
	http.Error(w, "not now", code)
}

// statedDelay returns the delay in a RetryInfo or an UpstreamError, or zero.
func statedDelay(err error) time.Duration {
	if upstream, ok := errors.AsType[*grpcretry.UpstreamError](err); ok {
		return upstream.RetryAfter
	}
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return info.GetRetryDelay().AsDuration()
		}
	}
	return 0
}
