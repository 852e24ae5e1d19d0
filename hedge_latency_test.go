package grpcretry

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestLatencyQuantile(t *testing.T) {
	var w latencyWindow
	for i := range 500 {
		assert.Equal(t, i >= 40, w.quantile(0.95) > 0, "with %d samples", i)
		w.add(time.Duration(i+1) * time.Millisecond)
	}
	for _, q := range []float64{0.1, 0.5, 0.95} {
		ratio := float64(w.quantile(q)) / (q * float64(500*time.Millisecond))
		assert.InDelta(t, 1.06, ratio, 0.06, "quantile %v", q)
	}
}

func TestOldAndExtremeLatencies(t *testing.T) {
	var w latencyWindow
	for sample, want := range map[time.Duration]time.Duration{0: time.Microsecond, time.Second: time.Second, math.MaxInt64: 71 * time.Minute} {
		for range latencySamples {
			w.add(sample)
		}
		assert.InEpsilon(t, float64(want), float64(w.quantile(0.9999)), 0.1)
	}
}
