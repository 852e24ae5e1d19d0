// Package httpserver runs a real net/http server in memory, for tests under synctest.
package httpserver

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"syscall"

	"google.golang.org/grpc/test/bufconn"
)

// Server is a real net/http server on an in-memory listener. Under synctest, start
// and stop it in the bubble.
type Server struct {
	handler    http.Handler
	tls, http2 bool

	mu             sync.Mutex
	server         *httptest.Server  // the latest
	listener       *bufconn.Listener // nil while stopped
	pipes          []net.Conn
	dials, refused int
}

// Start serves plain HTTP/1.1.
func Start(handler http.Handler) *Server {
	s := &Server{handler: handler}
	s.Restart()
	return s
}

// StartTLS serves HTTP/1.1 or HTTP/2, with a certificate for example.com and its subdomains.
func StartTLS(http2 bool, handler http.Handler) *Server {
	s := &Server{handler: handler, tls: true, http2: http2}
	s.Restart()
	return s
}

type connKey struct{}

// ConnOf returns the server's end of a request's connection.
func ConnOf(req *http.Request) net.Conn { return req.Context().Value(connKey{}).(net.Conn) }

// Restart brings a stopped server back.
func (s *Server) Restart() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listener = bufconn.Listen(16 << 10)
	s.server = &httptest.Server{Listener: socketListener{s.listener}, EnableHTTP2: s.http2, Config: &http.Server{
		Handler:     s.handler,
		ErrorLog:    log.New(io.Discard, "", 0),
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
	}}
	if s.tls {
		s.server.StartTLS()
	} else {
		s.server.Start()
	}
}

// RefuseDials leaves the open connections alone, as a server that begins to shut down does.
func (s *Server) RefuseDials() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listener = nil
}

// Stop drops every connection and refuses new ones, as a killed process does.
func (s *Server) Stop() {
	s.mu.Lock()
	server, pipes := s.server, s.pipes
	s.listener, s.pipes = nil, nil
	s.mu.Unlock()
	for _, pipe := range pipes {
		_ = pipe.Close()
	}
	server.Close()
}

// Transport returns a new client transport that leads to this server, whatever the host.
func (s *Server) Transport() *http.Transport {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.server.Client().Transport.(*http.Transport).Clone()
	t.DialContext, t.MaxIdleConnsPerHost = s.dial, 100
	return t
}

func (s *Server) dial(ctx context.Context, network, _ string) (net.Conn, error) {
	s.mu.Lock()
	listener := s.listener
	s.dials++
	if listener == nil {
		s.refused++
	}
	s.mu.Unlock()
	refusal := &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
	if listener == nil {
		return nil, refusal
	}
	pipe, err := listener.DialContext(ctx)
	if err != nil {
		return nil, refusal
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pipes = append(s.pipes, socket{pipe})
	return socket{pipe}, nil
}

// Dials returns how many dials there have been, and how many of those were refused.
func (s *Server) Dials() (all, refused int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.dials, s.refused
}
