package recipes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/httpserver"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A site is an HTTP/2 server that counts its requests.
type site struct {
	*httpserver.Server
	requests atomic.Int64
}

func startSite(t *testing.T, handle http.HandlerFunc) *site {
	t.Helper()
	s := new(site)
	s.Server = httpserver.StartTLS(true, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		s.requests.Add(1)
		handle(w, req)
	}))
	t.Cleanup(s.Stop)
	return s
}

func newRetrier(t *testing.T, opts ...grpcretry.Option) *grpcretry.Retrier {
	t.Helper()
	retrier, err := grpcretry.New(opts...)
	require.NoError(t, err)
	return retrier
}

func (s *site) client(t *testing.T, opts ...grpcretry.Option) *http.Client {
	t.Helper()
	return &http.Client{Transport: newRetrier(t, opts...).Transport(s.Transport())}
}

// request fails for any status but 200.
func request(ctx context.Context, client *http.Client, method string, prepare ...func(*http.Request)) error {
	req, err := http.NewRequestWithContext(ctx, method, "https://example.com/", strings.NewReader("query"))
	if err != nil {
		return err
	}
	for _, change := range prepare {
		change(req)
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		err = errors.New(resp.Status)
	}
	return errors.Join(err, resp.Body.Close())
}

// runHTTP makes requests for d, with the load's clients in turn.
func (l load) runHTTP(d time.Duration, newClient func() *http.Client, method string, prepare ...func(*http.Request)) result {
	clients := make([]*http.Client, l.clients)
	for i := range clients {
		clients[i] = newClient()
	}
	var turn atomic.Int64
	return fleet{clients: make([]pb.TestServiceClient, 1), rate: l.rate}.run(d, func(ctx context.Context, _ pb.TestServiceClient) error {
		return request(ctx, clients[int(turn.Add(1))%len(clients)], method, prepare...)
	})
}

func TestMarkAsSafe(t *testing.T) {
	underLoads(t, "a gap behind a proxy", func(t *testing.T, l load) {
		for _, marks := range [][]func(*http.Request){nil, {markAsSafe}} {
			gap := time.Now().Add(2 * healthy)
			s := startSite(t, func(w http.ResponseWriter, req *http.Request) {
				assert.NotContains(t, req.Header, "Idempotency-Key")
				if since := time.Since(gap); since >= 0 && since < time.Second {
					w.WriteHeader(http.StatusBadGateway)
				}
			})
			r := l.runHTTP(8*time.Second, func() *http.Client { return s.client(t) }, http.MethodPost, marks...)
			if marks == nil {
				assert.Equal(t, l.rate, r.failed)
				assert.EqualValues(t, r.calls, s.requests.Load())
			} else {
				assert.Zero(t, r.failed)
				assert.LessOrEqual(t, int(s.requests.Load()), r.calls+5*l.rate)
			}
		}
	})
}

// answer takes headers as names and values in turn.
func answer(code int, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(code)
	}
}

func quotaUntil(code int, remaining string, reset time.Time) http.HandlerFunc {
	return answer(code, "X-RateLimit-Remaining", remaining, "X-RateLimit-Reset", fmt.Sprint(reset.Unix()))
}

func TestClassifyAPI(t *testing.T) {
	epoch := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC) // where synctest's clock starts
	for name, c := range map[string]struct {
		method string
		first  http.HandlerFunc
		retry  time.Duration // zero for none
	}{
		"403 with Retry-After":  {"POST", answer(403, "Retry-After", "2"), 2 * time.Second},
		"403 with a reset time": {"POST", quotaUntil(403, "0", epoch.Add(9*time.Second)), 9 * time.Second},
		"429 with a reset time": {"POST", quotaUntil(429, "0", epoch.Add(9*time.Second)), 9 * time.Second},
		"a reset time now past": {"GET", quotaUntil(403, "0", epoch.Add(-time.Minute)), time.Second},
		"a reset time too far":  {"GET", quotaUntil(403, "0", epoch.Add(time.Hour)), 0},
		"403 within the quota":  {"GET", quotaUntil(403, "7", epoch.Add(9*time.Second)), 0},
		"408":                   {"POST", answer(408), 100 * time.Millisecond},
		"529":                   {"GET", answer(529, "Retry-After", "2"), 2 * time.Second},
		"529 to a POST":         {"POST", answer(529, "Retry-After", "2"), 0},
		"500":                   {"GET", answer(500), 100 * time.Millisecond},
		"a lost connection":     {"GET", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, 100 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var s *site
				s = startSite(t, func(w http.ResponseWriter, req *http.Request) {
					if s.requests.Load() == 1 {
						c.first(w, req)
					}
				})
				err := request(t.Context(), s.client(t, grpcretry.WithClassifier(classifyAPI), grpcretry.WithJitter(0)), c.method)
				assert.Equal(t, c.retry, time.Since(epoch))
				if c.retry == 0 {
					assert.Error(t, err)
					assert.EqualValues(t, 1, s.requests.Load())
				} else {
					assert.NoError(t, err)
					assert.EqualValues(t, 2, s.requests.Load())
				}
			})
		})
	}
	underLoads(t, "a quota that runs out for 10 s", func(t *testing.T, l load) {
		reset := time.Now().Add(healthy + 10*time.Second)
		s := startSite(t, func(w http.ResponseWriter, req *http.Request) {
			if left := time.Until(reset); left > 0 && left <= 10*time.Second {
				quotaUntil(403, "0", reset)(w, req)
			}
		})
		r := l.runHTTP(20*time.Second, func() *http.Client { return s.client(t, grpcretry.WithClassifier(classifyAPI)) }, http.MethodPost)
		assert.Zero(t, r.failed)
		assert.EqualValues(t, r.calls+10*l.rate, s.requests.Load(), "one retry for each refused call")
	})
}

// A vanishingConn drops all that is written to it from a given time, as a firewall does
// once it has forgotten the connection.
type vanishingConn struct {
	net.Conn
	at time.Time
}

func (c vanishingConn) Write(p []byte) (int, error) {
	if time.Now().Before(c.at) {
		return c.Conn.Write(p)
	}
	return io.Discard.Write(p)
}

func TestSilentHTTP2Connection(t *testing.T) {
	run := func(t *testing.T, l load, newClient func(*http.Transport) *http.Client) (r result, requests int) {
		s, silence := startSite(t, answer(http.StatusOK)), time.Now().Add(healthy)
		r = l.runHTTP(healthy+4*time.Second, func() *http.Client {
			base := s.Transport()
			dial := base.DialContext
			base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := dial(ctx, network, addr)
				if err == nil && time.Now().Before(silence) {
					conn = vanishingConn{conn, silence}
				}
				return conn, err
			}
			return newClient(base)
		}, http.MethodGet)
		return r, int(s.requests.Load())
	}
	underLoads(t, "with pings", func(t *testing.T, l load) {
		r, requests := run(t, l, func(base *http.Transport) *http.Client { return withPings(newRetrier(t), base) })
		assert.Zero(t, r.failed)
		assert.Equal(t, r.calls, requests)
		assert.Less(t, r.slowest, 16*time.Second)
	})
	t.Run("with only an attempt timeout", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			r, requests := run(t, load{1, 2}, func(base *http.Transport) *http.Client {
				return &http.Client{Transport: newRetrier(t, grpcretry.WithAttemptTimeout(time.Second)).Transport(base)}
			})
			assert.Equal(t, 8, r.failed, "every call after the silence")
			assert.Equal(t, r.calls-r.failed, requests)
		})
	})
}
