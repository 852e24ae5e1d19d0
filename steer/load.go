package steer

import (
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/memo"
)

const (
	// An error fades over errorFade. A longer fade keeps more calls from a replica
	// that refuses them, but pushes more onto replicas that may be near their capacity.
	errorFade = 150 * time.Millisecond
	// Where calls take longer than that, an error lasts as long as this many of
	// them would. Otherwise a refusal would look lighter than a real answer.
	errorCalls = 2
)

// A load is how busy one replica is with one method: its attempts in flight, plus
// those that recently ended in an error. Without the errors, a replica that
// refuses quickly would look idle and attract the traffic.
type load struct {
	inFlight atomic.Int64
	errors   atomic.Pointer[recentErrors] // nil once they have faded
}

// recentErrors is the weight of a load's errors when the latest one came.
type recentErrors struct {
	weight   float64
	at       time.Duration
	finished int64 // the method's count then
}

func (l *load) begin(m *method) {
	l.inFlight.Add(1)
	m.inFlight.Add(1)
}

func (l *load) end(m *method, inError bool, now time.Duration) {
	m.inFlight.Add(-1)
	if inError {
		l.addError(m, now)
	} else {
		m.finished.Add(1)
	}
	l.inFlight.Add(-1)
}

func (l *load) weight(m *method, now time.Duration) float64 {
	recent := l.errors.Load()
	left := recent.left(m, now)
	if recent != nil && left == 0 {
		l.errors.CompareAndSwap(recent, nil) // or a later rise in traffic could revive them
	}
	return float64(l.inFlight.Load()) + left
}

func (l *load) addError(m *method, now time.Duration) {
	for {
		old := l.errors.Load()
		if l.errors.CompareAndSwap(old, &recentErrors{old.left(m, now) + 1, now, m.finished.Load()}) {
			return
		}
	}
}

// left returns the weight that has not faded yet.
func (e *recentErrors) left(m *method, now time.Duration) float64 {
	if e == nil {
		return 0
	}
	byTime := e.weight * (1 - float64(now-e.at)/float64(errorFade))

	// In the time that one call takes, about as many finish as are in flight.
	inFlight := float64(m.inFlight.Load())
	calls := float64(m.finished.Load()-e.finished) / max(inFlight, 1)
	// The limit keeps errors from piling up while every call ends in one.
	byCalls := min(e.weight*(1-calls/errorCalls), inFlight)

	return max(byTime, byCalls, 0)
}

const (
	loadSlots = memo.Limit
	pageSize  = 64
)

// A loadTable holds a replica's load for each method. The replica owns it, so it
// goes when the replica does. It grows a page at a time, and takes no lock.
type loadTable [loadSlots / pageSize]atomic.Pointer[[pageSize]load]

func (t *loadTable) of(m *method) *load {
	page := &t[m.slot/pageSize]
	if page.Load() == nil {
		page.CompareAndSwap(nil, new([pageSize]load))
	}
	return &page.Load()[m.slot%pageSize]
}
