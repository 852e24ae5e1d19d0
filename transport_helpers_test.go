package grpcretry_test

import (
	"context"
	"io"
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
)

const siteURL = "https://example.com/"

// A siteRig is a scripted net/http server, and a client of it through Transport.
type siteRig struct {
	*httpserver.Server
	t        *testing.T
	retrier  *grpcretry.Retrier
	base     *http.Transport
	client   *http.Client
	start    time.Time
	arrivals journal[siteArrival]
}

type siteArrival struct {
	at   time.Duration
	body string
}

// newSite plays a handler for each request, and answers "ok" once they run out.
func newSite(t *testing.T, http2 bool, script []http.HandlerFunc, opts ...grpcretry.Option) *siteRig {
	t.Helper()
	s := &siteRig{t: t, retrier: mustNew(t, append(options{noJitter}, opts...)...), start: time.Now()}
	var count atomic.Int64
	s.Server = httpserver.StartTLS(http2, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		assert.Equal(t, http2, req.ProtoMajor == 2)
		body, _ := io.ReadAll(req.Body)
		s.arrivals.add(siteArrival{time.Since(s.start), string(body)})
		handler := reply(http.StatusOK, "ok")
		if n := int(count.Add(1)); n <= len(script) {
			handler = script[n-1]
		}
		handler(w, req)
	}))
	t.Cleanup(s.Stop)
	s.base = s.Transport()
	s.client = &http.Client{Transport: s.retrier.Transport(s.base)}
	return s
}

func play(handlers ...http.HandlerFunc) []http.HandlerFunc { return handlers }

// reply takes headers as names and values in turn.
func reply(code int, body string, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

var (
	reply200 = reply(http.StatusOK, "ok")
	reply500 = reply(http.StatusInternalServerError, "broken")
	reply502 = reply(http.StatusBadGateway, "no backend")
)

func newRequest(ctx context.Context, method string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, siteURL, body)
	if err != nil {
		panic(err)
	}
	return req
}

// An outcome is all that a caller gets.
type siteOutcome struct {
	code int
	body string
	err  error
}

var gotOK = siteOutcome{code: http.StatusOK, body: "ok"}

func fetch(client *http.Client, req *http.Request) siteOutcome {
	resp, err := client.Do(req)
	if err != nil {
		return siteOutcome{err: err}
	}
	defer resp.Body.Close() //nolint:errcheck // It has been read.
	body, err := io.ReadAll(resp.Body)
	return siteOutcome{resp.StatusCode, string(body), err}
}

func (s *siteRig) get() siteOutcome {
	return fetch(s.client, newRequest(s.t.Context(), http.MethodGet, nil))
}

func (s *siteRig) post() siteOutcome {
	return fetch(s.client, newRequest(s.t.Context(), http.MethodPost, strings.NewReader("order")))
}

func (s *siteRig) saw(requests int) {
	s.t.Helper()
	assert.Len(s.t, s.arrivals.all(), requests, "requests at the server")
}

func (s *siteRig) sawAt(times ...time.Duration) {
	s.t.Helper()
	var got []time.Duration
	for _, a := range s.arrivals.all() {
		got = append(got, a.at)
	}
	assert.Equal(s.t, times, got, "arrival of each request")
}

// stop returns once the client has noticed.
func (s *siteRig) stop() {
	s.Stop()
	synctest.Wait()
}

// stopFor is stop, with a restart after d.
func (s *siteRig) stopFor(d time.Duration) {
	s.stop()
	restart := time.AfterFunc(d, s.Restart)
	s.t.Cleanup(func() { restart.Stop() })
}

func assertReason(t *testing.T, err, reason error, attempts int) {
	t.Helper()
	var gaveUp *grpcretry.Error
	require.ErrorAs(t, err, &gaveUp)
	assert.ErrorIs(t, gaveUp.Reason, reason)
	assert.Equal(t, attempts, gaveUp.Attempts)
}

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// A countedBody cannot be read after Close, as a file cannot.
type countedBody struct {
	io.Reader
	closes atomic.Int32
}

func newCountedBody(text string) *countedBody { return &countedBody{Reader: strings.NewReader(text)} }

func (b *countedBody) Read(p []byte) (int, error) {
	if b.closes.Load() > 0 {
		return 0, io.ErrClosedPipe
	}
	return b.Reader.Read(p)
}

func (b *countedBody) Close() error {
	b.closes.Add(1)
	return nil
}
