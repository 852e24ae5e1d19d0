package steer

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/protoinfo"
)

// An attempt is late after lateFactor times its method's usual time, but not
// before minLate, since less than that is often noise.
const (
	lateFactor = 5
	minLate    = 40 * time.Millisecond
)

// A method is what a connection knows of one gRPC method, over all replicas.
type method struct {
	// As far as the linked protos tell:
	streams           bool // in either direction
	onlyServerStreams bool

	// Each method has its own rotation. With a shared one, a loop over three
	// methods would send the slow one to the same of three replicas every time.
	turn  atomic.Uint64
	usual atomic.Int64 // a time.Duration, zero until the first success

	shiftedAt time.Duration // guarded by pool.mu
}

func newMethod(name string) *method {
	m := new(method)
	if desc := protoinfo.Method(name); desc != nil {
		m.streams = desc.IsStreamingClient() || desc.IsStreamingServer()
		m.onlyServerStreams = m.streams && !desc.IsStreamingClient()
	}
	m.turn.Store(uint64(rand.Uint32())) // so that a fleet does not move in step
	return m
}

// shiftTurnLocked skips a turn: if every third call is a bad one, the strikes then
// move to another replica. Attempts picked before the last shift do not shift again,
// since three shifts would bring the bad calls back.
func (m *method) shiftTurnLocked(picked, now time.Duration) {
	if picked >= m.shiftedAt {
		m.shiftedAt = now
		m.turn.Add(1)
	}
}

// learn steps the usual time towards an answer's. The steps balance where a third
// of the answers are quicker, so one slow replica of two does not set the standard.
func (m *method) learn(took time.Duration) {
	usual := time.Duration(m.usual.Load())
	switch {
	case usual == 0:
		usual = took
	case took > usual:
		usual += usual / 16
	case took < usual:
		usual -= usual / 8
	}
	m.usual.Store(int64(max(usual, time.Microsecond)))
}

// patience is how long an answer may take, or zero if there has been none to go by.
func (m *method) patience() time.Duration { return lateFactor * time.Duration(m.usual.Load()) }
