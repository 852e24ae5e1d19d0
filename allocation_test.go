package grpcretry_test

import (
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func benchClient(b *testing.B, opts ...grpc.DialOption) testpb.TestServiceClient {
	b.Helper()
	server := testserver.Start(steps())
	conn, err := server.Dial(opts...)
	require.NoError(b, err)
	b.Cleanup(func() {
		_ = conn.Close()
		server.Stop()
	})
	return testpb.NewTestServiceClient(conn)
}

func receiveAll(b *testing.B, c testpb.TestServiceClient, count int64, each func(int64)) {
	b.Helper()
	stream, err := c.ServerStream(b.Context(), &testpb.Request{Last: count})
	require.NoError(b, err)
	var resp testpb.Response
	for stream.RecvMsg(&resp) == nil {
		each(resp.GetId())
	}
	require.Equal(b, count, resp.GetId())
}

// BenchmarkAddedAllocations fails if a success allocates more than it may beyond
// a bare connection's. Both counts are for the whole process, server included.
func BenchmarkAddedAllocations(b *testing.B) {
	unary := func(opts ...grpc.CallOption) func(testpb.TestServiceClient) {
		return func(c testpb.TestServiceClient) { require.NoError(b, shapes["unary"](b.Context(), c, opts...)) }
	}
	stream := func(count int64) func(testpb.TestServiceClient) {
		return func(c testpb.TestServiceClient) { receiveAll(b, c, count, func(int64) {}) }
	}
	_, observer := observe()
	for _, c := range []struct {
		name string
		call func(testpb.TestServiceClient)
		opt  grpcretry.Option
		most float64
	}{
		{"unary", unary(), observer, 3},
		{"unary with rules", unary(), grpcretry.ForIdempotent(noJitter), 3},
		{"unary at most once", unary(), atMostOnce, 3},
		{"unary with a call option", unary(noJitter), observer, 3},
		{"unary with outputs", unary(grpc.Header(new(metadata.MD)), grpc.Peer(new(peer.Peer))), observer, 3},
		{"unary with many options", unary(grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(1<<20), grpc.MaxCallSendMsgSize(1<<20), grpc.CallContentSubtype("proto")), observer, 3},
		{"stream of 1", stream(1), observer, 15},
		{"stream of 100", stream(100), observer, 15},
		{"resumable stream of 100", stream(100), resume, 20},
	} {
		b.Run(c.name, func(b *testing.B) {
			bare, ours := benchClient(b), benchClient(b, interceptors(c.opt)...)
			added := math.Inf(1)
			for b.Loop() {
				added = testing.AllocsPerRun(500, func() { c.call(ours) }) - testing.AllocsPerRun(500, func() { c.call(bare) })
			}
			b.ReportMetric(added, "added-allocs")
			b.ReportMetric(0, "ns/op")
			assert.LessOrEqual(b, added, c.most)
		})
	}
}

func heap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties grpc's pools
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkCommitFreesTheBuffer fails if an open stream keeps its request after a response.
func BenchmarkCommitFreesTheBuffer(b *testing.B) {
	const size = 3 << 20
	client := benchClient(b, interceptors()...)
	req := &testpb.Request{Last: 2, Payload: make([]byte, size)}
	for b.Loop() {
		stream, err := client.ServerStream(b.Context(), req)
		require.NoError(b, err)
		for range req.GetLast() {
			_, err = stream.Recv()
			require.NoError(b, err)
		}
		held := heap()
		_, err = drain(stream)
		require.NoError(b, err)
		held -= heap() // the stream is unreachable now
		b.ReportMetric(held, "B-held")
		assert.Less(b, held, size/2.0)
	}
}

// BenchmarkLongResumableStream fails if the heap grows over a million messages.
func BenchmarkLongResumableStream(b *testing.B) {
	client := benchClient(b, interceptors(resume)...)
	receiveAll(b, client, 1, func(int64) {})
	for b.Loop() {
		before, grown := heap(), math.Inf(1)
		receiveAll(b, client, 1_000_000, func(id int64) {
			if id == 1_000_000 { // the stream is still open, with nothing in flight
				grown = heap() - before
			}
		})
		b.ReportMetric(grown, "B-grown")
		assert.Less(b, grown, 1e6, "a byte a message")
	}
}
