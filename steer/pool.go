package steer

import (
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/route"
)

// A replica is avoided when its run of strikes would be a one in a million chance
// if it were as good as the others: 5 strikes if they are perfect, 14 if they fail
// three attempts in ten, and never if they fail most. A fixed count would pick on
// replicas at random in an overload, and pile their calls onto the rest.
//
// The run must be as unlikely by the replica's own record. One that fails half its
// attempts has such runs often, but the others may need the half that it serves.
const (
	sickBelow     = 1e-6
	takeBackAbove = 1e-3 // the gap keeps a replica from going in and out
	shareMargin   = 0.05 // allows for error in a measured bad share
	maxStrikes    = 50   // so that an old run does not outweigh what the others do now
)

// chance is that of so many strikes in a row at a replica with that bad share.
func chance(strikes int64, badShare float64) float64 {
	return math.Pow(badShare+shareMargin, float64(strikes))
}

// A pool is the replicas of one gRPC connection. It has no goroutine or timer:
// picks and their outcomes drive everything.
type pool struct {
	created     time.Time
	methods     memo.Map[method]
	methodsSeen atomic.Uint32

	mu       sync.Mutex
	ready    []readyReplica
	replacer replacer
}

func newPool() *pool {
	return &pool{created: time.Now(), replacer: replacer{jitter: newJitter()}}
}

// now reads the pool's clock. Every time in this package is such a reading, since that fits in an atomic.
func (p *pool) now() time.Duration { return time.Since(p.created) }

func (p *pool) method(name string) *method {
	return p.methods.Get(name, func() *method { return newMethod(name, p.methodsSeen.Add(1)) })
}

// newReplica returns a replica that is taken to be like the rest, so that its
// clean record does not make them look sick.
func (p *pool) newReplica(replace func()) *replica {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := &replica{id: lastReplicaID.Add(1), place: rand.Uint64(), pool: p, replace: replace}
	share, _ := p.othersLocked(r)
	r.setBadShare(share)
	return r
}

func (p *pool) setReady(ready []readyReplica) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ready = ready
}

// othersLocked returns the mean bad share of the replicas in use other than r,
// or false if there are none.
func (p *pool) othersLocked(r *replica) (badShare float64, ok bool) {
	var sum, count float64
	for _, other := range p.ready {
		if other.replica != r && !other.avoided.Load() {
			sum += other.badShare()
			count++
		}
	}
	return sum / max(count, 1), count > 0
}

// judgeLocked acts on a strike against r: it avoids r, or else takes back replicas
// that are now no worse than the rest, and replaces r's connection if all are sick.
func (p *pool) judgeLocked(r *replica, now time.Duration, witness *route.Call) {
	if others, ok := p.othersLocked(r); ok && !r.avoided.Load() && chance(r.strikes.Load(), max(others, r.usualShare)) < sickBelow {
		r.avoidLocked(now, witness)
		return
	}
	inUse, anyInUse := p.othersLocked(nil)
	for _, other := range p.ready {
		if other.avoided.Load() && (!anyInUse || chance(other.strikes.Load(), inUse) > takeBackAbove) {
			other.takeBackLocked(witness) // it no longer stands out
		}
	}
	p.replaceIfAllSickLocked(r, now)
}

// replaceIfAllSick replaces r's connection if every replica is in an outage.
func (p *pool) replaceIfAllSick(r *replica, now time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.replaceIfAllSickLocked(r, now)
}

func (p *pool) replaceIfAllSickLocked(r *replica, now time.Duration) {
	if p.replacer.allowLocked(p.ready, now) {
		logger.Warningf("Replacing the connection to %q, since every replica is sick", r.address)
		go r.replace()
	}
}
