package grpcretry

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	latencySamples    = 512
	minLatencySamples = 32

	// Buckets grow by 9% each, from a microsecond to over an hour.
	latencyBuckets     = 256
	bucketsPerDoubling = 8
)

// A latencyWindow is a histogram of a method's last 512 latencies. It takes no lock, so
// a reading may be off by the samples being added. The zero value is ready.
type latencyWindow struct {
	added  atomic.Uint64
	ring   [latencySamples]atomic.Int32 // each sample's bucket; 0 is an unused slot
	counts [latencyBuckets + 1]atomic.Int32
}

// add records a sample in place of the oldest.
func (w *latencyWindow) add(d time.Duration) {
	doublings := math.Log2(max(1, float64(d)/float64(time.Microsecond)))
	bucket := min(int32(doublings*bucketsPerDoubling)+1, latencyBuckets)
	w.counts[bucket].Add(1)
	oldest := w.ring[w.added.Add(1)%latencySamples].Swap(bucket)
	w.counts[oldest].Add(-1)
}

// quantile returns the upper edge of the bucket that holds quantile q. It
// returns 0 until the window is full or has enough samples to expect two above q.
func (w *latencyWindow) quantile(q float64) time.Duration {
	samples := min(w.added.Load(), latencySamples)
	above := float64(samples) * (1 - q)
	if samples < minLatencySamples || above < 2 && samples < latencySamples {
		return 0
	}
	bucket := latencyBuckets
	for ; bucket > 1; bucket-- {
		if above -= float64(w.counts[bucket].Load()); above < 0 {
			break
		}
	}
	return time.Duration(math.Exp2(float64(bucket)/bucketsPerDoubling) * float64(time.Microsecond))
}
