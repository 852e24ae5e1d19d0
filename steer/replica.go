package steer

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/route"
)

const (
	// An avoided replica is probed after half the time for which it has been
	// avoided, within these bounds.
	minProbePause = time.Second
	maxProbePause = 30 * time.Second

	// badShareWeight is the weight of the latest attempt in a replica's bad share.
	badShareWeight = 1.0 / 16
	// turnShiftStrikes is the run of strikes at which the rotation skips a turn. If
	// every third call is a bad one, that moves them on before a replica is blamed.
	turnShiftStrikes = 3
)

var lastReplicaID atomic.Uint32

// A replica is the record of one endpoint. An attempt that fails or meets its
// deadline is a strike against it, and a good answer clears its strikes. With too
// many in a row it is avoided: it then gets only an occasional call, as a probe,
// until one of those is answered.
//
// A success touches only the atomic fields. It may race with a strike and lose
// one update, which the next few attempts make good.
//
// Methods that can avoid a replica or take it back have a witness: the call whose
// observers are told of the change, or nil.
type replica struct {
	id      uint32
	place   uint64 // in the rotation
	pool    *pool
	replace func() // starts to replace its connection

	strikes atomic.Int64
	share   atomic.Uint64 // float64 bits; see badShare
	avoided atomic.Bool
	probeAt atomic.Int64

	// Each strike starts a new round, and attempts from earlier rounds cannot
	// strike. So one pause or cut counts once, however many calls it catches.
	round atomic.Uint32

	loads loadTable

	// Guarded by pool.mu.
	address    string
	usualShare float64 // its bad share before its run of strikes
	symptom    string  // of the last strike
	avoidedAt  time.Duration
	probeOpen  bool // the last probe was a stream, and has not failed
}

// badShare is the share of its recent attempts that were strikes.
func (r *replica) badShare() float64 { return math.Float64frombits(r.share.Load()) }

func (r *replica) setBadShare(share float64) {
	if share < 1e-6 {
		share = 0 // or it would decay into denormals, which are slow
	}
	r.share.Store(math.Float64bits(share))
}

// usable reports whether r may take an attempt at the given time.
func (r *replica) usable(at time.Duration) bool { return !r.avoided.Load() || r.probeDue(at) }

func (r *replica) probeDue(at time.Duration) bool {
	return r.avoided.Load() && at >= time.Duration(r.probeAt.Load())
}

func (r *replica) succeed(witness *route.Call) {
	if r.avoided.Load() {
		r.pool.mu.Lock()
		defer r.pool.mu.Unlock()
		r.passProbeLocked(witness)
		return
	}
	// A replica with a clean record needs no write, which every core would contend for.
	if share := r.badShare(); share > 0 {
		r.strikes.Store(0)
		r.setBadShare(share * (1 - badShareWeight))
	}
}

func (r *replica) strike(a attempt, f fault, now time.Duration) {
	if !r.round.CompareAndSwap(a.round, a.round+1) {
		return
	}
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()

	strikes := min(r.strikes.Load()+1, maxStrikes)
	r.strikes.Store(strikes)
	if strikes == 1 {
		r.usualShare = r.badShare()
	}
	if strikes == turnShiftStrikes {
		a.method.turn.Add(1)
	}
	r.setBadShare(r.badShare()*(1-badShareWeight) + badShareWeight)
	r.symptom = f.symptom
	r.probeOpen = false
	if r.avoided.Load() {
		r.scheduleProbeLocked(now)
	}
	a.link.outage.strikeLocked(f, now)
	r.pool.judgeLocked(r, now, a.call)
}

// beginProbeIfDue makes the attempt that r has just been picked for its probe.
func (r *replica) beginProbeIfDue(m *method, now time.Duration, witness *route.Call) {
	if !r.probeDue(now) {
		return
	}
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	if !r.probeDue(now) {
		return
	}
	if r.probeOpen && r.symptom == failing {
		r.passProbeLocked(witness) // a stream that stays open shows its health only by not failing
		return
	}
	r.probeOpen = m.streams
	r.scheduleProbeLocked(now)
}

func (r *replica) scheduleProbeLocked(now time.Duration) {
	r.probeAt.Store(int64(now + min(max((now-r.avoidedAt)/2, minProbePause), maxProbePause)))
}

// passProbeLocked keeps the bad share, so a flaky replica is not soon avoided again.
func (r *replica) passProbeLocked(witness *route.Call) {
	if r.avoided.Load() { // another probe may have passed first
		r.strikes.Store(0)
		r.takeBackLocked(witness)
	}
}

func (r *replica) avoidLocked(now time.Duration, witness *route.Call) {
	r.avoidedAt = now
	r.scheduleProbeLocked(now)
	r.avoided.Store(true)
	logger.Warningf("Avoiding replica %q, which is %s", r.address, r.symptom)
	witness.Report(route.Change{Replica: r.address, Symptom: r.symptom})
}

func (r *replica) takeBackLocked(witness *route.Call) {
	r.avoided.Store(false)
	logger.Warningf("Taking back replica %q", r.address)
	witness.Report(route.Change{Replica: r.address})
}

// connected notes a new connection. It may lead to a new process, so earlier
// attempts no longer count against the replica, and a probe is due at once.
func (r *replica) connected(address string, now time.Duration) {
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	r.address = address
	r.round.Add(1)
	r.probeAt.Store(int64(now))
}
