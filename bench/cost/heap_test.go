package cost

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/replay"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// BenchmarkHeap reports the live heap of a client stream that has sent as many
// messages as grpcretry's replay limit allows.
func BenchmarkHeap(b *testing.B) {
	for _, bc := range []struct {
		name string
		size int
	}{{"empty messages", 0}, {"16 B messages", small}, {"16 KiB messages", medium}, {"one 250 KiB message", 250 << 10}} {
		req := &testpb.Request{Payload: make([]byte, bc.size)}
		for _, c := range []client.Client{bare, oursNoWait, client.BuiltIn(noWait)} {
			b.Run(name(bc.name, "bufconn", c.Name), func(b *testing.B) {
				var held float64
				for b.Loop() {
					held = heapPerStream(b, c, req)
				}
				b.ReportMetric(0, "ns/op") // mostly the collector's
				b.ReportMetric(held, "held-B")
				b.ReportMetric(replayLimit, "limit-B")
			})
		}
	}
}

func heapPerStream(b *testing.B, c client.Client, req *testpb.Request) float64 {
	s := &server{fault: flaky}
	if c.Name == bare.Name {
		s.fault = healthy
	}
	conn := s.dial(b, c.DialOptions()...)
	l := link{conn, context.Background(), []grpc.CallOption{grpc.StaticMethod()}}
	messages := replayLimit / (proto.Size(req) + replay.Overhead)
	var streams []grpc.ClientStream
	fill := func(n int) {
		for range n {
			stream, err := clientStream.open(l, req, messages)
			require.NoError(b, err)
			streams = append(streams, stream)
		}
		// Messages still in the transport would count as held.
		require.Eventually(b, func() bool { return s.uploaded.Load() == int64(len(streams)*messages) }, time.Minute, time.Millisecond)
	}

	const measured = 8
	fill(1) // pays for the connection
	before := liveHeap()
	fill(measured)
	held := liveHeap() - before

	// The server fails each first attempt, so only a stream that was uncommitted can succeed.
	for _, stream := range streams {
		require.NoError(b, clientStream.finish(stream, new(testpb.Response), 1))
	}
	return held / measured
}

func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // a sync.Pool survives one collection
	return float64(memStats().HeapAlloc)
}
