package steer

import (
	"math/rand/v2"
	"sync/atomic"

	"github.com/grpcretry/grpcretry/internal/protoinfo"
)

// A method is what a pool knows of one gRPC method, over all replicas.
type method struct {
	slot uint32 // its place in each replica's loadTable

	// A method whose proto is not linked into the program counts as unary.
	streams           bool // in either direction
	onlyServerStreams bool

	// Each method has its own rotation. With a shared one, a loop over three
	// methods would send the costly one to the same of three replicas every time.
	turn atomic.Uint64

	inFlight atomic.Int64 // attempts
	finished atomic.Int64 // attempts that ended with no error, or were cancelled
}

// newMethod returns a pool's nth method. Methods share a load only once there
// have been more of them than a pool remembers.
func newMethod(name string, n uint32) *method {
	m := &method{slot: n % loadSlots}
	if desc := protoinfo.Method(name); desc != nil {
		m.streams = desc.IsStreamingClient() || desc.IsStreamingServer()
		m.onlyServerStreams = m.streams && !desc.IsStreamingClient()
	}
	m.turn.Store(uint64(rand.Uint32())) // so that a fleet does not move in step
	return m
}
