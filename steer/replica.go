package steer

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/route"
)

const (
	// An avoided replica is probed after half the time for which it has been
	// avoided, within these bounds, and is taken back after goodProbes in a row.
	minProbePause = time.Second
	maxProbePause = 30 * time.Second
	goodProbes    = 3

	// badShareWeight is the weight of the latest attempt in a replica's bad share.
	badShareWeight = 1.0 / 16
	// turnShiftStrikes is the run of strikes at which the rotation skips a turn.
	turnShiftStrikes = 3
)

var lastReplicaID atomic.Uint32

// A replica is the record of one endpoint. An attempt that fails or is late is a
// strike against it, and a prompt answer clears its strikes.
//
// A success touches only the atomic fields. It may race with a strike and lose
// one update, which the next few attempts make good.
type replica struct {
	id      uint32
	pool    *pool
	replace func() // starts to replace its connection

	strikes  atomic.Int64
	share    atomic.Uint64 // float64 bits; see badShare
	answered atomic.Int64  // when it last answered, however late
	avoided  atomic.Bool
	probeAt  atomic.Int64

	// Each strike starts a new round, and attempts from earlier rounds cannot
	// strike. So one pause or cut counts once, however many calls it catches.
	round atomic.Uint32
	// watched is the first to fall due of the attempts since the last strike or
	// prompt answer. Watching one shows a hang long before any deadline does.
	watched atomic.Pointer[attempt]

	// Guarded by pool.mu.
	address      string
	symptom      string // of the last strike
	struckAt     time.Duration
	avoidedAt    time.Duration
	probesPassed int
	probeOpen    bool // the last probe has had no outcome
	outage       outage
}

// badShare is the share of its recent attempts that were strikes.
func (r *replica) badShare() float64 { return math.Float64frombits(r.share.Load()) }

func (r *replica) setBadShare(share float64) {
	if share < 1e-6 {
		share = 0 // or it would decay into denormals, which are slow
	}
	r.share.Store(math.Float64bits(share))
}

func (r *replica) begin(a *attempt) {
	a.replica, a.round, a.due = r, r.round.Load(), never
	if patience := a.method.patience(); patience > 0 {
		a.due = a.start + max(patience, minLate)
		if watched := r.watched.Load(); watched == nil || a.due < watched.due {
			r.watched.CompareAndSwap(watched, a)
		}
	}
}

// inUse reports whether r is free to take an attempt that is being picked. It
// first gives a strike if the watched attempt is late.
func (r *replica) inUse(picking *attempt) bool {
	if a := r.watched.Load(); a != nil && picking.start > a.due && r.watched.CompareAndSwap(a, nil) {
		r.strike(a, hang(a.method.streams), picking.start, picking.call)
	}
	return !r.avoided.Load()
}

// succeed notes a prompt answer. Here and below, witness is the call that is told
// of any change, or nil.
func (r *replica) succeed(now time.Duration, witness *route.Call) {
	r.watched.Store(nil)
	if !r.avoided.Load() {
		r.strikes.Store(0)
		r.setBadShare(r.badShare() * (1 - badShareWeight))
		return
	}
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	r.passProbeLocked(now, witness)
}

func (r *replica) strike(a *attempt, f fault, now time.Duration, witness *route.Call) {
	if !r.round.CompareAndSwap(a.round, a.round+1) {
		return
	}
	r.watched.Store(nil)
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()

	strikes := min(r.strikes.Load()+1, maxStrikes)
	r.strikes.Store(strikes)
	if strikes == turnShiftStrikes {
		a.method.shiftTurnLocked(a.start, now)
	}
	r.outage.note(f, now, time.Duration(r.answered.Load()), r.badShare())
	r.setBadShare(r.badShare()*(1-badShareWeight) + badShareWeight)
	if f.symptom == hanging && strikes > 1 && time.Duration(r.answered.Load()) > r.struckAt {
		f.symptom = slow // it does answer
	}
	r.symptom, r.struckAt, r.probesPassed, r.probeOpen = f.symptom, now, 0, false

	if r.avoided.Load() {
		r.scheduleProbeLocked(now)
	}
	r.pool.judgeLocked(r, now, witness)
}

// claimProbe reports whether a probe has been due for at least wait, and if so
// makes the attempt that probe.
func (r *replica) claimProbe(a *attempt, wait time.Duration) bool {
	due := func() bool { return a.start-wait >= time.Duration(r.probeAt.Load()) }
	if !due() {
		return false
	}
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	if !due() {
		return false
	}
	if r.probeOpen && r.symptom == failing {
		r.passProbeLocked(a.start, a.call) // a stream may never do more than not fail
	}
	r.probeOpen = true
	r.scheduleProbeLocked(a.start)
	return true
}

func (r *replica) scheduleProbeLocked(now time.Duration) {
	r.probeAt.Store(int64(now + min(max((now-r.avoidedAt)/2, minProbePause), maxProbePause)))
}

func (r *replica) passProbeLocked(now time.Duration, witness *route.Call) {
	r.probeOpen = false
	r.probeAt.Store(int64(now))
	if r.probesPassed++; r.probesPassed >= goodProbes && r.avoided.Load() {
		r.strikes.Store(0)
		r.setBadShare(0)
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

// connected notes a new connection, which may lead to a new process.
func (r *replica) connected(address string) {
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	r.address, r.outage.strikes = address, 0
	r.round.Add(1)
	r.watched.Store(nil)
	r.probeAt.Store(int64(r.pool.now()))
}
