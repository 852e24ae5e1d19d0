// Package testserver runs a real gRPC server on bufconn. A script says what it
// does with each attempt, and it records what arrived and when.
package testserver

import (
	"context"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
)

// Target is the address to dial, with [Server.DialOptions].
const Target = "passthrough:///testserver"

const pipeSize = 64 << 10

// Server serves TestService. Under synctest, start and close it in the bubble.
type Server struct {
	script Script
	opts   []grpc.ServerOption

	mu       sync.Mutex
	server   *grpc.Server // nil while stopped
	listener *bufconn.Listener
	pipes    []net.Conn
	attempts []*Attempt
}

// Start returns a running server.
func Start(script Script, opts ...grpc.ServerOption) *Server {
	s := &Server{script: script}
	// A streaming handler for every shape can also break a shape's rules, such
	// as by answering a unary call and then failing it.
	s.opts = append(slices.Clone(opts), grpc.UnknownServiceHandler(s.handle))
	s.Restart()
	return s
}

// Restart brings the server back, stopping it first if it runs.
func (s *Server) Restart() {
	s.Stop()
	server, listener := grpc.NewServer(s.opts...), bufconn.Listen(pipeSize)
	s.mu.Lock()
	s.server, s.listener = server, listener
	s.mu.Unlock()
	go server.Serve(listener) //nolint:errcheck // It fails only once stopped.
}

// Stop drops every connection and refuses new ones, as a killed process does.
func (s *Server) Stop() {
	s.mu.Lock()
	server := s.server
	s.server, s.listener = nil, nil
	s.mu.Unlock()
	s.Cut()
	if server != nil {
		server.Stop()
	}
}

// GracefulStop refuses new connections and calls, and returns when the old calls have.
func (s *Server) GracefulStop() {
	s.mu.Lock()
	server := s.server
	s.listener = nil
	s.mu.Unlock()
	server.GracefulStop()
}

// Cut drops every connection and leaves the server running.
func (s *Server) Cut() {
	s.mu.Lock()
	pipes := s.pipes
	s.pipes = nil
	s.mu.Unlock()
	for _, pipe := range pipes {
		_ = pipe.Close()
	}
}

// DialOptions lead a client of [Target] to this server.
func (s *Server) DialOptions() []grpc.DialOption { return dialOptions(s.DialContext) }

func dialOptions(dial func(context.Context, string) (net.Conn, error)) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(dial)}
}

// Dial returns a client connection, which the caller closes.
func (s *Server) Dial(opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient(Target, append(s.DialOptions(), opts...)...)
}

// DialContext opens a pipe to the server, whatever the address.
func (s *Server) DialContext(ctx context.Context, _ string) (net.Conn, error) {
	s.mu.Lock()
	listener := s.listener
	s.mu.Unlock()
	if listener == nil {
		return nil, syscall.ECONNREFUSED
	}
	pipe, err := listener.DialContext(ctx)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pipes = append(s.pipes, pipe)
	return pipe, nil
}

// Count returns how many attempts have arrived.
func (s *Server) Count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.attempts)
}

// Arrivals returns when each attempt arrived.
func (s *Server) Arrivals() (times []time.Time) {
	for _, a := range s.Attempts() {
		times = append(times, a.At)
	}
	return times
}

// Attempts returns a copy of the record, in order of arrival.
func (s *Server) Attempts() []Attempt {
	s.mu.Lock()
	defer s.mu.Unlock()
	attempts := make([]Attempt, len(s.attempts))
	for i, a := range s.attempts {
		attempts[i] = *a
	}
	return attempts
}
