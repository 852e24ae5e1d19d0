package interop

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// A site is a net/http server on loopback. It plays one fault for each request while
// they last, and gives the rest to its handler.
type site struct {
	*httptest.Server
	t        *testing.T
	handler  http.Handler
	requests atomic.Int64
}

func newSite(t *testing.T, handler http.HandlerFunc, faults ...http.HandlerFunc) *site {
	t.Helper()
	s := &site{t: t}
	s.handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if n := int(s.requests.Add(1)); n <= len(faults) {
			faults[n-1](w, req)
			return
		}
		handler(w, req)
	})
	s.listen("127.0.0.1:0")
	t.Cleanup(func() { s.Close() })
	return s
}

// startSite serves plain HTTP/1.1.
func startSite(t *testing.T, handler http.HandlerFunc, faults ...http.HandlerFunc) *site {
	t.Helper()
	s := newSite(t, handler, faults...)
	s.Start()
	return s
}

func (s *site) listen(addr string) {
	listener, err := net.Listen("tcp", addr)
	require.NoError(s.t, err)
	s.Server = &httptest.Server{Listener: listener, Config: &http.Server{Handler: s.handler, ErrorLog: log.New(io.Discard, "", 0)}}
}

// restart brings back a site that was closed, on the same address.
func (s *site) restart() {
	s.listen(s.Listener.Addr().String())
	s.Start()
}

// respond takes headers as names and values in turn.
func respond(code int, body string, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

func loseReply(_ http.ResponseWriter, req *http.Request) {
	_, _ = io.Copy(io.Discard, req.Body)
	panic(http.ErrAbortHandler)
}

func newRetrier(t *testing.T, opts ...grpcretry.Option) *grpcretry.Retrier {
	t.Helper()
	retrier, err := grpcretry.New(opts...)
	require.NoError(t, err)
	return retrier
}

// newBase uses no proxy, whatever the environment says.
func newBase(t *testing.T) *http.Transport {
	t.Helper()
	base := new(http.Transport)
	t.Cleanup(base.CloseIdleConnections)
	return base
}

// fetch returns the status and the body of the response.
func fetch(t *testing.T, client *http.Client, method, url string, body io.Reader) (int, string, error) {
	t.Helper()
	req, err := http.NewRequestWithContext(bounded(t), method, url, body)
	if err != nil {
		return 0, "", err
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, "", err
	}
	defer resp.Body.Close() //nolint:errcheck // It has been read.
	text, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(text), err
}
