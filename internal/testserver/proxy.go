package testserver

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
)

// Proxy is a real HTTP/2 reverse proxy in front of a [Server]. Like nginx, it answers
// HTTP 502 while that is down, and resets a stream that fails after its headers.
type Proxy struct {
	listener  *bufconn.Listener
	server    *http.Server
	transport *http.Transport

	mu       sync.Mutex
	arrivals []time.Time
}

// StartProxy returns a running proxy. Unless maxAge is zero, it resets each stream at that age.
func StartProxy(backend *Server, maxAge time.Duration) *Proxy {
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	quiet := log.New(io.Discard, "", 0)
	p := &Proxy{listener: bufconn.Listen(pipeSize), transport: &http.Transport{
		Protocols: &h2c,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return backend.DialContext(ctx, address)
		},
	}}
	forward := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", "backend" },
		Transport: p.transport,
		ErrorLog:  quiet,
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, _ error) {
			if r.Context().Err() != nil {
				panic(http.ErrAbortHandler)
			}
			w.WriteHeader(http.StatusBadGateway)
		},
	}
	p.server = &http.Server{
		Protocols: &h2c,
		HTTP2:     &http.HTTP2Config{MaxConcurrentStreams: 1 << 20},
		ErrorLog:  quiet,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			p.mu.Lock()
			p.arrivals = append(p.arrivals, time.Now())
			p.mu.Unlock()
			if maxAge > 0 {
				ctx, cancel := context.WithTimeout(r.Context(), maxAge)
				defer cancel()
				r = r.WithContext(ctx)
			}
			forward.ServeHTTP(w, r)
		}),
	}
	go p.server.Serve(p.listener) //nolint:errcheck // It fails only once stopped.
	return p
}

// Stop drops every connection. Stop the backend too, since that ends those to it.
func (p *Proxy) Stop() {
	_ = p.server.Close()
	p.transport.CloseIdleConnections()
}

// Dial returns a client connection, which the caller closes.
func (p *Proxy) Dial(opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return p.listener.DialContext(ctx) }
	return grpc.NewClient(Target, append(dialOptions(dial), opts...)...)
}

// Arrivals returns when each attempt reached the proxy.
func (p *Proxy) Arrivals() []time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.arrivals)
}
