package grpcretry_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/scenario"
)

func runScenario(t *testing.T, s scenario.Scenario, rate int, opts ...grpcretry.Option) scenario.Result {
	t.Helper()
	result, err := s.Run(rate, func() []grpc.DialOption { return interceptors(opts...) })
	require.NoError(t, err)
	count, share := result.Failed()
	t.Logf("failed %d (%.1f%%), extra load %.1f%%, p99 %v", count, 100*share, 100*result.ExtraLoad(), result.P99())
	return result
}

func TestDefaultsSurviveOutages(t *testing.T) {
	targets := []struct {
		scenario         scenario.Scenario
		failed           float64
		minLoad, maxLoad float64 // extra attempts at the server
	}{
		{scenario.Flaky, 0.035, 0.35, 0.45},
		{scenario.Blip, 0, 0.07, 0.1},
		{scenario.Outage, 1, 0.01, 0.03},
		{scenario.Overload, 0.72, 0.01, 0.15},
		{scenario.Quota, 0, 0.33, 0.34},
		{scenario.Pushback, 0, 0.33, 0.34},
		{scenario.Restart, 0, 0, 0.001},
		{scenario.Gone, 1, -1, -1},
		{scenario.ThreeHops, 1, 0.01, 0.12},
	}
	rates := []int{200, 1000}
	if testing.Short() {
		rates = rates[:1]
	}
	for _, rate := range rates {
		for _, target := range targets {
			runInSynctest(t, fmt.Sprintf("%s at %d a second", target.scenario.Name, rate), func(t *testing.T) {
				result := runScenario(t, target.scenario, rate)
				_, failed := result.Failed()
				assert.LessOrEqual(t, failed, target.failed)
				assert.GreaterOrEqual(t, result.ExtraLoad(), target.minLoad)
				assert.LessOrEqual(t, result.ExtraLoad(), target.maxLoad)
				if target.scenario.Name == scenario.Gone.Name {
					assert.LessOrEqual(t, result.P99(), 50*ms)
				}
			})
		}
	}
}

func TestHedgingCutsTheSlowTail(t *testing.T) {
	runInSynctest(t, "without", func(t *testing.T) {
		result := runScenario(t, scenario.SlowTail, 200)
		assert.Equal(t, 500*ms, result.P99())
		assert.Zero(t, result.ExtraLoad())
	})
	for name, opt := range map[string]grpcretry.Option{
		"fixed":    grpcretry.WithHedging(15 * ms),
		"adaptive": grpcretry.WithAdaptiveHedging(0.95),
	} {
		runInSynctest(t, name, func(t *testing.T) {
			result := runScenario(t, scenario.SlowTail, 200, opt)
			failed, _ := result.Failed()
			assert.Zero(t, failed)
			assert.LessOrEqual(t, result.P99(), 25*ms)
			assert.LessOrEqual(t, result.ExtraLoad(), 0.07)
		})
		runInSynctest(t, name+" when all is slow", func(t *testing.T) {
			assert.Less(t, runScenario(t, scenario.Slowdown, 200, opt).ExtraLoad(), 0.15)
		})
	}
}
