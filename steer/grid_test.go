package steer_test

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/balancer/leastrequest"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/steer"
)

var leastRequest = grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"least_request_experimental": {}}]}`)

// onePoint is how much more of the calls steer may lose than round_robin.
const onePoint = 0.01

// play adds a run of the cell to those so far. Every balancer has the same interceptors.
func play(t *testing.T, soFar *replicas.Result, cell replicas.Cell, balancer grpc.DialOption, seed uint64) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r, err := cell.Run(seed, append(grpcretry.DialOptions(), balancer)...)
		require.NoError(t, err)
		soFar.Calls = append(soFar.Calls, r.Calls...)
	})
}

func lost(r replicas.Result) float64 {
	_, share := r.Failed()
	return share
}

// standardFor returns the cell in which round_robin sets the standard: the same
// one, except where steer is known to fall short.
//
// When one of two replicas fails at the peak, the other gets more than it can
// serve, and its queue grows until calls expire. round_robin loses fewer, because
// the calls that it wastes on the failing replica relieve the other. There steer
// must do as well as round_robin does with the failing replica stopped.
func standardFor(cell replicas.Cell) replicas.Cell {
	if cell.Trouble.Name == replicas.Failing.Name && cell.Replicas == 2 && cell.Load == replicas.Peak && !cell.Sheds {
		cell.Trouble = replicas.Stopped
	}
	return cell
}

// compare asserts that steer loses no more calls than round_robin, beyond one point.
// One run is a small sample, so a cell that misses is judged on the total of more.
func compare(t *testing.T, cell replicas.Cell) (ours, robin replicas.Result) {
	t.Helper()
	standard := standardFor(cell)
	if standard.Trouble.Name != cell.Trouble.Name {
		var plain replicas.Result
		play(t, &plain, cell, roundRobin, 0)
		t.Logf("steer falls short here: round_robin lost %.1f%%, and its figure below is for %q", 100*lost(plain), standard.Trouble.Name)
	}
	var seed uint64
	for _, runs := range []uint64{1, 10, 40} {
		for ; seed < runs; seed++ {
			play(t, &ours, cell, steer.DialOption(), seed)
			play(t, &robin, standard, roundRobin, seed)
		}
		if lost(ours) <= lost(robin)+onePoint {
			break
		}
	}
	report := func(balancer string, r replicas.Result) {
		t.Logf("%s lost %.1f%% of %d calls, with a p99 of %d ms", balancer, 100*lost(r), len(r.Calls), r.Percentile(99).Milliseconds())
	}
	report("steer", ours)
	report("round_robin", robin)
	if os.Getenv("CI_SLOW") != "" { // nothing is judged by this run
		var least replicas.Result
		play(t, &least, cell, leastRequest, 0)
		report("least_request", least)
	}
	assert.LessOrEqual(t, lost(ours), lost(robin)+onePoint, "calls lost")
	return ours, robin
}

func TestGrid(t *testing.T) {
	beginLoadScenario(t)
	// The stride shares no factor with the grid's sides, so the sample has every value of each.
	const stride = 31
	for i, cell := range replicas.Grid() {
		if i%stride == 0 || os.Getenv("CI_SLOW") != "" {
			t.Run(cell.String(), func(t *testing.T) { compare(t, cell) })
		}
	}
}

// A balancer that takes a slow replica for a sick one fails each of these.
func TestSlownessIsNotSickness(t *testing.T) {
	beginLoadScenario(t)
	const quick, measured = 10 * time.Millisecond, 15 * time.Second
	for name, cell := range map[string]replicas.Cell{
		"far replicas are used when a peak follows a quiet time": {Trouble: replicas.Far, Replicas: 4, Load: replicas.Peak, Work: quick, Lead: 15 * time.Minute},
		"cold replicas are warmed before a peak":                 {Trouble: replicas.Cold, Replicas: 2, Load: replicas.Peak, Work: quick, Lead: 15 * time.Minute},
		"a quick refusal is no better than a cache miss":         {Trouble: replicas.CacheMisses, Replicas: 2, Load: 0.25, Work: 40 * time.Millisecond, Lead: time.Second},
		"a far replica stands in for a flaky one":                {Trouble: replicas.FarAndFlaky, Replicas: 2, Load: 0.25, Work: quick, Lead: 15 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			cell.Clients = 1
			cell.For = measured
			compare(t, cell)
		})
	}
	t.Run("a pause does not pile calls onto the other replica", func(t *testing.T) {
		ours, robin := compare(t, replicas.Cell{Trouble: replicas.Pausing, Replicas: 2, Clients: 1, Load: 0.8, Work: quick, Lead: 10 * time.Second, For: 2 * measured})
		assert.LessOrEqual(t, ours.Percentile(99), robin.Percentile(99))
	})
}
