package grpcretry_test

import (
	"fmt"
	"math"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

func runScenario(t *testing.T, s scenario.Scenario, rate int, opts ...grpcretry.Option) scenario.Result {
	t.Helper()
	result, err := s.Run(rate, func() []grpc.DialOption { return interceptors(opts...) })
	require.NoError(t, err)
	count, share := result.Failed()
	t.Logf("failed %d (%.1f%%), extra load %.1f%%, p99 %v", count, 100*share, 100*result.ExtraLoad(), result.P99())
	return result
}

// inParallel is runInSynctest for long subtests. Each has a clock of its own.
func inParallel(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		synctest.Test(t, test)
	})
}

func isSlowRun() bool { return os.Getenv("CI_SLOW") != "" && !testing.Short() }

func skipUnlessSlowRun(t *testing.T) {
	t.Helper()
	if !isSlowRun() {
		t.Skip("set CI_SLOW to run it")
	}
}

// loads returns 200 calls a second and, if CI_SLOW is set, the others too.
func loads(others ...int) []int {
	if !isSlowRun() {
		others = nil
	}
	return append(others, 200)
}

// A limit is one thing that must hold in a scenario.
type limit func(*testing.T, scenario.Result)

func failedAtMost(share float64) limit {
	return func(t *testing.T, r scenario.Result) {
		_, failed := r.Failed()
		assert.LessOrEqual(t, failed, share, "share of calls failed")
	}
}

func extraLoad(least, most float64) limit {
	return func(t *testing.T, r scenario.Result) {
		assert.GreaterOrEqual(t, r.ExtraLoad(), least, "extra load")
		assert.LessOrEqual(t, r.ExtraLoad(), most, "extra load")
	}
}

func returnsGently(t *testing.T, r scenario.Result) {
	assert.LessOrEqual(t, r.PeakLoad(), 5.0, "peak load")
}

// failsFast is met by a call that only keeps its schedule.
func failsFast(t *testing.T, r scenario.Result) { assert.LessOrEqual(t, r.P99(), 365*ms, "p99") }

func fromTenSeconds(l limit) limit {
	return func(t *testing.T, r scenario.Result) { l(t, r.Since(10*time.Second)) }
}

func check(t *testing.T, s scenario.Scenario, rate int, limits ...limit) {
	t.Helper()
	inParallel(t, fmt.Sprintf("%s at %d a second", s.Name, rate), func(t *testing.T) {
		result := runScenario(t, s, rate)
		for _, l := range limits {
			l(t, result)
		}
	})
}

// checkMean is for a figure that jitter moves by a point between runs.
func checkMean(t *testing.T, s scenario.Scenario, runs int, figure func(scenario.Result) float64, most float64) {
	t.Helper()
	inParallel(t, s.Name, func(t *testing.T) {
		mean := 0.0
		for range runs {
			result := runScenario(t, s, 200)
			assert.Positive(t, result.ExtraLoad(), "the server saw retries")
			mean += figure(result) / float64(runs)
		}
		t.Logf("mean %.4f", mean)
		assert.LessOrEqual(t, mean, most)
	})
}

func shareFailed(r scenario.Result) float64 {
	_, share := r.Failed()
	return share
}

func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("too slow for -short")
	}
}

// The grid has the faults of one server. These are the others, and the headline figures.
func TestOneClientSurvivesOutages(t *testing.T) {
	skipIfShort(t)
	check(t, scenario.Pushback, 200, failedAtMost(0), extraLoad(0.33, 0.34))
	check(t, scenario.Restart, 200, failedAtMost(0), extraLoad(0, 0.001), returnsGently)
	check(t, scenario.BackendAway(3*time.Second), 200, failedAtMost(0), extraLoad(0.55, 1.25), returnsGently)
	check(t, scenario.Blip.Burst(300), 20, failedAtMost(0), extraLoad(2, 2))
	if !isSlowRun() {
		return
	}
	check(t, scenario.Blip.Burst(10_000), 20, failedAtMost(0), extraLoad(2, 2))
	checkMean(t, scenario.ThreeHops, 4, scenario.Result.ExtraLoad, 0.285) // 28%, to the nearest point
	for _, rate := range []int{100, 200, 1000} {
		check(t, scenario.FailFor(240*ms), rate, failedAtMost(0), extraLoad(0.1, 0.22)) // the longest that plain retries always ride out
		check(t, scenario.Gone, rate, failsFast, extraLoad(-1, -1))
		check(t, scenario.BackendGone, rate, extraLoad(0.002, 0.1), fromTenSeconds(failsFast))
		check(t, scenario.OverloadBy(1.3, codes.ResourceExhausted), rate, failedAtMost(0.41), extraLoad(0.01, 0.35))
		check(t, scenario.Neighbour, rate, failedAtMost(0.005), extraLoad(1.05, 1.3))
		check(t, scenario.Restart, rate, failedAtMost(0), extraLoad(0, 0.001), returnsGently)
	}
}

func TestAWorkerGetsItsRetriesBackFromAFlakyServer(t *testing.T) {
	skipIfShort(t)
	worker := scenario.Traffic{Clients: 1, Workers: 1, Answer: 2 * ms}
	check(t, scenario.FlakyAt(0.4).After(3*time.Second).Under(worker), 0, failedAtMost(0.2), extraLoad(0.3, 0.7))
}

func TestRetriesReachTheOtherOfTwoReplicas(t *testing.T) {
	skipIfShort(t)
	for _, rate := range loads(400) {
		inParallel(t, fmt.Sprint("under round_robin at ", rate), func(t *testing.T) {
			result, err := replicas.OneOfTwoFails.Run(rate, append(interceptors(), balancedBy("round_robin"))...)
			require.NoError(t, err)
			_, failed := result.Failed()
			t.Logf("failed %.1f%%, extra load %.1f%%", 100*failed, 100*result.ExtraLoad())
			assert.LessOrEqual(t, failed, 0.14)
			assert.InDelta(t, 0.75, result.ExtraLoad(), 0.1)
		})
	}
}

func TestAFleetSurvivesOutages(t *testing.T) {
	skipUnlessSlowRun(t)
	check(t, scenario.Flaky.Fleet(200), 200, failedAtMost(0.04), extraLoad(0.3, 0.45))
	check(t, scenario.Outage.Fleet(200), 200, extraLoad(0.05, 0.1))
	check(t, scenario.Outage.Fleet(1000), 200, extraLoad(0.05, 0.45))
	checkMean(t, scenario.Overload.Fleet(200), 10, shareFailed, 0.71)
	checkMean(t, scenario.ShedByProxy(2).Fleet(200), 10, shareFailed, 0.74) // the mean is a little over 73%
	for _, clients := range []int{20, 200} {
		check(t, scenario.BackendAway(3*time.Second).Fleet(clients), 200, failedAtMost(0), extraLoad(0.55, 2.5))
		check(t, scenario.Restart.Fleet(clients), 200, failedAtMost(0), extraLoad(0, 0.001), returnsGently)
	}
}

func TestRetryThrottlingHoldsAFleetBackAsInGRPC(t *testing.T) {
	skipIfShort(t)
	for _, tokens := range []int{10, 100} {
		config := fmt.Sprintf(`{"retryThrottling": {"maxTokens": %d, "tokenRatio": 0.1}, "methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3,
			"initialBackoff": "0.1s", "maxBackoff": "5s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`, tokens)
		inParallel(t, fmt.Sprint(tokens, " tokens, over a minute's outage"), func(t *testing.T) {
			outage := scenario.Outage.Fleet(20)
			builtIn, err := outage.Run(20, func() []grpc.DialOption { return []grpc.DialOption{grpc.WithDefaultServiceConfig(config)} })
			require.NoError(t, err)
			extraLoad(builtIn.ExtraLoad()/1.5, builtIn.ExtraLoad()*1.5)(t, runScenario(t, outage, 20, parse(t, config)))
		})
	}
}

func TestMoreAttemptsOutlastAGap(t *testing.T) {
	skipIfShort(t)
	for _, rate := range loads(50, 1000) {
		inParallel(t, fmt.Sprint("2 s at ", rate), func(t *testing.T) {
			gap, eight := scenario.FailFor(2*time.Second), grpcretry.WithMaxAttempts(8)
			ours, plain := runScenario(t, gap, rate, eight), runScenario(t, gap, rate, eight, grpcretry.WithoutBudget())
			failedAtMost(0)(t, ours)
			extraLoad(0.5, 0.6*plain.ExtraLoad())(t, ours)
		})
		inParallel(t, fmt.Sprint("5 s with no limit at ", rate), func(t *testing.T) {
			result := runScenario(t, scenario.FailFor(5*time.Second), rate, grpcretry.WithMaxAttempts(math.MaxInt))
			failedAtMost(0)(t, result)
			extraLoad(0.7, 1.2)(t, result)
		})
	}
}

func TestHedgingCutsTheSlowTail(t *testing.T) {
	skipIfShort(t)
	inParallel(t, "without", func(t *testing.T) {
		result := runScenario(t, scenario.SlowTail, 200)
		assert.Equal(t, 500*ms, result.P99())
		assert.Zero(t, result.ExtraLoad())
	})
	for name, opt := range map[string]grpcretry.Option{
		"fixed":    grpcretry.WithHedging(15 * ms),
		"adaptive": grpcretry.WithAdaptiveHedging(0.95),
	} {
		inParallel(t, name, func(t *testing.T) {
			result := runScenario(t, scenario.SlowTail, 200, opt)
			failed, _ := result.Failed()
			assert.Zero(t, failed)
			assert.LessOrEqual(t, result.P99(), 25*ms)
			assert.LessOrEqual(t, result.ExtraLoad(), 0.07)
		})
		inParallel(t, name+" when all is slow", func(t *testing.T) {
			assert.Less(t, runScenario(t, scenario.Slowdown, 200, opt).ExtraLoad(), 0.15)
		})
	}
}
