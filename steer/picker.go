package steer

import (
	"math/rand/v2"
	"slices"

	"google.golang.org/grpc/balancer"

	"github.com/grpcretry/grpcretry/internal/route"
)

// A readyReplica is a replica with the picker of its connection.
type readyReplica struct {
	*replica
	balancer.Picker
}

type picker struct {
	pool  *pool
	ready []readyReplica // never empty
}

func (p *picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	a := &attempt{call: route.FromContext(info.Ctx), method: p.pool.method(info.FullMethodName), start: p.pool.now()}
	var chosen readyReplica
	if a.call == nil {
		chosen = p.first(a)
	} else {
		a.call.Try(func(tried []uint32) uint32 {
			if len(tried) == 0 {
				chosen = p.first(a)
			} else {
				chosen = p.other(a, tried)
			}
			return chosen.id
		})
	}
	result, err := chosen.Pick(info)
	if err == nil {
		chosen.begin(a)
		result.Done = a.done // pickfirst sets none
	}
	return result, err
}

func (p *picker) at(turn uint64) readyReplica { return p.ready[turn%uint64(len(p.ready))] }

// first chooses for a call's first attempt: the next replica in turn that is not
// avoided, or is due a probe.
func (p *picker) first(a *attempt) readyReplica {
	turn := a.method.turn.Add(1)
	for skipped := range uint64(len(p.ready)) {
		if r := p.at(turn + skipped); r.inUse(a) || r.claimProbe(a, 0) {
			if skipped > 0 {
				a.method.turn.Add(skipped) // or r would get its own turn as well
			}
			return r
		}
	}
	return p.at(turn)
}

// other chooses for a later attempt: a replica that the call has not tried, or
// else the one that it tried longest ago. It takes no turn from the rotation,
// which with two replicas would give every first attempt to the one that fails.
func (p *picker) other(a *attempt, tried []uint32) readyReplica {
	start := uint64(rand.Uint32())
	best, bestRank := p.at(start), len(tried)
	for i := range uint64(len(p.ready)) {
		r := p.at(start + i)
		rank := slices.Index(tried, r.id)
		switch {
		case !r.inUse(a):
			// A call in trouble is a probe only if no first attempt has come to be one.
			if r.claimProbe(a, maxProbePause) {
				return r
			}
		case rank < 0:
			return r
		case rank < bestRank:
			best, bestRank = r, rank
		}
	}
	return best
}
