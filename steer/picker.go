package steer

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/balancer"

	"github.com/grpcretry/grpcretry/internal/route"
)

// choices is how many replicas a pick compares, which bounds its cost in a large service.
const choices = 10

// A readyReplica is a replica with the link that its new attempts use.
type readyReplica struct {
	*replica
	balancer.Picker // the link's
	link            *link
}

type picker struct {
	pool  *pool
	ready []readyReplica // never empty
}

func (p *picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	call, m, now := route.FromContext(info.Ctx), p.pool.method(info.FullMethodName), p.pool.now()
	var chosen *readyReplica
	call.Try(func(tried []uint32) uint32 {
		if len(tried) == 0 {
			chosen = p.first(m, now)
		} else {
			chosen = p.other(m, tried, now)
		}
		return chosen.id
	})
	result, err := chosen.Pick(info)
	if err != nil {
		return result, err
	}
	if !chosen.link.hold() {
		return balancer.PickResult{}, balancer.ErrNoSubConnAvailable // grpc asks the newer picker
	}
	result.Done = beginAttempt(chosen, m, call, now).done // pickfirst sets none
	return result, nil
}

func (p *picker) at(turn uint64) *readyReplica { return &p.ready[turn%uint64(len(p.ready))] }

// first chooses the replica for a call's first attempt.
func (p *picker) first(m *method, now time.Duration) *readyReplica {
	turn := m.turn.Add(1)
	skipped, _ := p.leastLoaded(m, turn, now, func(r *replica) bool { return r.usable(now) })
	if skipped > 0 {
		m.turn.Add(skipped) // or the chosen replica would get its own turn as well
	}
	return p.at(turn + skipped)
}

// other chooses for a later attempt: a replica that the call has not tried, or
// else the one that it tried longest ago. It takes no turn from the rotation,
// which with two replicas would give every first attempt to the one that fails.
func (p *picker) other(m *method, tried []uint32, now time.Duration) *readyReplica {
	// A call in trouble serves as a probe only if no first attempt has come to be one.
	usable := func(r *replica) bool { return r.usable(now - maxProbePause) }
	start := uint64(rand.Uint32())
	skipped, found := p.leastLoaded(m, start, now, func(r *replica) bool { return usable(r) && !slices.Contains(tried, r.id) })
	for i := 0; !found && i < len(tried); i++ {
		skipped, found = p.leastLoaded(m, start, now, func(r *replica) bool { return usable(r) && r.id == tried[i] })
	}
	return p.at(start + skipped)
}

// leastLoaded compares the next eligible replicas in turn from start, and returns
// how far on the least loaded one is. Of equals it takes the first.
func (p *picker) leastLoaded(m *method, start uint64, now time.Duration, eligible func(*replica) bool) (skipped uint64, found bool) {
	least, compared := math.Inf(1), 0
	for i := uint64(0); i < uint64(len(p.ready)) && compared < choices && least > 0; i++ {
		r := p.at(start + i).replica
		if !eligible(r) {
			continue
		}
		compared++
		if weight := r.loads.of(m).weight(m, now); weight < least {
			least = weight
			skipped = i
		}
	}
	return skipped, compared > 0
}
