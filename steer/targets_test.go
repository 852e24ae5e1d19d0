package steer_test

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/steer"
)

func run(t *testing.T, s replicas.Scenario, rate int, balancer grpc.DialOption) replicas.Result {
	t.Helper()
	r, err := s.Run(rate, append(grpcretry.DialOptions(), balancer)...)
	require.NoError(t, err)
	count, share := r.Failed()
	t.Logf("failed %d (%.2f%%), p95 %v, p99 %v, replica 0's share %.0f%%, load %+.1f%%, dials %d",
		count, 100*share, r.Percentile(95), r.Percentile(99), 100*r.Share(0), 100*r.ExtraLoad(), r.Dials)
	return r
}

func TestTargets(t *testing.T) {
	beginLoadScenario(t)
	const quick = 10 * time.Millisecond
	for _, target := range []struct {
		replicas.Scenario
		failed, extraLoad float64 // at most
		quickPercent      int     // of the calls
		share             float64 // replica 0's, at least
		dials             int
	}{
		{Scenario: replicas.OneOfTwoFails, extraLoad: 0.01},
		{Scenario: replicas.OneOfThreeFails, extraLoad: 0.01, quickPercent: 99},
		{Scenario: replicas.OneHangs, failed: 0.002},
		{Scenario: replicas.OneIsSlow, quickPercent: 95},
		{Scenario: replicas.OneRecovers, extraLoad: 0.01, share: 0.65},
		{Scenario: replicas.PinnedFailing, failed: 0.03, extraLoad: 0.06, dials: 1},
		{Scenario: replicas.PinnedHung, failed: 0.15, dials: 1},
		{Scenario: replicas.PinnedHalfOpen, failed: 0.15, dials: 1},
		{Scenario: replicas.AllFlaky, failed: 0.035, extraLoad: 0.45, share: 1},
		{Scenario: replicas.AllBlip, extraLoad: 0.01, share: 0.99},
		{Scenario: replicas.AllDown, failed: 1, extraLoad: 0.06, share: 0.99, dials: 5},
	} {
		runInSynctest(t, target.Name, func(t *testing.T) {
			r := run(t, target.Scenario, 200, steer.DialOption())
			_, failed := r.Failed()
			assert.LessOrEqual(t, failed, target.failed, "calls failed")
			assert.LessOrEqual(t, r.ExtraLoad(), target.extraLoad, "extra load")
			assert.GreaterOrEqual(t, r.Share(0), target.share, "replica 0's share")
			assert.LessOrEqual(t, r.Dials, target.dials, "new connections")
			if target.quickPercent > 0 {
				assert.LessOrEqual(t, r.Percentile(target.quickPercent), quick)
			}
		})
	}
}

// The defaults must suit more than the targets' rate, fleet and fault.
func TestVariationsAgainstRoundRobin(t *testing.T) {
	skipUnlessSlow(t)
	beginLoadScenario(t)
	vary := func(s replicas.Scenario, name string, change func(*replicas.Scenario)) replicas.Scenario {
		s.Name += ", but " + name
		change(&s)
		return s
	}
	sick := func(s replicas.Scenario, sick, of int) replicas.Scenario {
		return vary(s, fmt.Sprint(sick, " of ", of), func(s *replicas.Scenario) { s.Sick, s.Replicas = sick, of })
	}
	lasting := func(s replicas.Scenario, d time.Duration) replicas.Scenario {
		return vary(s, fmt.Sprint("for ", d), func(s *replicas.Scenario) { s.For = d })
	}
	better := []replicas.Scenario{
		replicas.OneOfTwoFails, replicas.OneOfThreeFails, replicas.OneHangs, replicas.OneIsSlow,
		replicas.PinnedFailing, replicas.PinnedHung, replicas.PinnedHalfOpen,
		sick(replicas.OneHangs, 1, 2), sick(replicas.OneHangs, 2, 3), sick(replicas.OneOfThreeFails, 2, 3),
		sick(replicas.PinnedFailing, 2, 3), lasting(replicas.OneHangs, 15*time.Second),
	}
	noWorse := []replicas.Scenario{
		replicas.OneRecovers, replicas.AllFlaky, replicas.AllBlip, replicas.AllDown,
		sick(replicas.OneHangs, 3, 30), sick(replicas.OneHangs, 3, 3), sick(replicas.OneIsSlow, 3, 3), sick(replicas.OneOfThreeFails, 9, 10),
		lasting(replicas.OneOfThreeFails, 200*time.Millisecond), lasting(replicas.OneHangs, time.Second), lasting(replicas.AllDown, 5*time.Second),
		vary(replicas.OneOfThreeFails, "half the time", func(s *replicas.Scenario) { s.Spared = 0.5 }),
	}
	// Only these run at the highest rate, which takes long.
	busy := []replicas.Scenario{replicas.OneOfTwoFails, replicas.OneHangs, replicas.PinnedFailing, replicas.AllFlaky, replicas.AllDown}
	// hurt is the share of calls that failed or were slow.
	hurt := func(r replicas.Result) (share float64) {
		for _, c := range r.Calls {
			if c.Err != nil || c.Took > 50*time.Millisecond {
				share += 1 / float64(len(r.Calls))
			}
		}
		return share
	}
	for _, rate := range []int{5, 50, 1000} {
		for i, s := range append(better, noWorse...) {
			if rate == 1000 && !slices.ContainsFunc(busy, func(b replicas.Scenario) bool { return b.Name == s.Name }) {
				continue
			}
			runInSynctest(t, fmt.Sprint(rate, " a second/", s.Name), func(t *testing.T) {
				ours, theirs := run(t, s, rate, steer.DialOption()), run(t, s, rate, roundRobin)
				noise := 2 / math.Sqrt(float64(len(ours.Calls)))
				_, ourFailures := ours.Failed()
				_, theirFailures := theirs.Failed()
				assert.LessOrEqual(t, ourFailures, theirFailures+noise/2, "calls failed")
				// Where retries reach a healthy replica, the budget allows them: at most two for each call saved.
				saved := max(theirFailures-ourFailures, 0)
				assert.LessOrEqual(t, ours.ExtraLoad(), max(theirs.ExtraLoad(), 2*saved)+2*noise, "extra load")
				// A slow replica that has answered before its next turn has no load to show.
				unseen := s.Fault.Delay == replicas.Crawl.Delay && time.Duration(s.Replicas)*time.Second/time.Duration(rate) > s.Fault.Delay
				if i < len(better) && !unseen {
					assert.Less(t, hurt(ours), hurt(theirs)/2, "calls failed or slow")
				} else {
					assert.LessOrEqual(t, hurt(ours), hurt(theirs)+noise, "calls failed or slow")
				}
			})
		}
	}
}
