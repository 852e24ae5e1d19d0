package httpretry

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"slices"
	"testing"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
)

// stub answers at once, so that only the wrapper is timed. It runs the hooks that
// net/http would, since those are part of Transport's cost.
type stub struct{}

func (stub) RoundTrip(req *http.Request) (*http.Response, error) {
	if trace := httptrace.ContextClientTrace(req.Context()); trace != nil {
		trace.GetConn("example.com:80")
		trace.GotConn(httptrace.GotConnInfo{Reused: true})
		if trace.GotFirstResponseByte != nil {
			trace.GotFirstResponseByte()
		}
	}
	if req.Body != nil {
		_, _ = io.Copy(io.Discard, req.Body)
		_ = req.Body.Close()
	}
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: req}, nil
}

var (
	bare         = wrapper{"bare", func(base http.RoundTripper) http.RoundTripper { return base }}
	costWrappers = []wrapper{bare, ours, retryable, failsafePlain}
)

type request struct {
	name, method string
	body         []byte
	cancellable  bool
	header       http.Header
}

var requests = []request{
	{name: "GET", method: http.MethodGet},
	{name: "GET, cancellable", method: http.MethodGet, cancellable: true},
	{name: "GET with 3 header fields", method: http.MethodGet, header: http.Header{
		"Accept": {"application/json"}, "Authorization": {"Bearer token"}, "User-Agent": {"shop/1"},
	}},
	{name: "POST of nothing, cancellable", method: http.MethodPost, cancellable: true},
	{name: "POST of 1 KiB, cancellable", method: http.MethodPost, body: make([]byte, 1<<10), cancellable: true},
}

func (r request) benchmark(w wrapper) func(*testing.B) {
	return func(b *testing.B) {
		ctx, transport := context.Background(), w.wrap(stub{})
		if r.cancellable {
			ctx = b.Context()
		}
		reader := bytes.NewReader(r.body)
		req, err := http.NewRequestWithContext(ctx, r.method, "http://example.com/", reader)
		if err != nil {
			b.Fatal(err)
		}
		maps.Copy(req.Header, r.header)
		body := req.Body
		if r.body == nil {
			body, req.GetBody = nil, nil
		}
		b.ReportAllocs()
		for b.Loop() {
			reader.Reset(r.body)
			req.Body = body // go-retryablehttp replaces it
			resp, err := transport.RoundTrip(req)
			if err != nil {
				b.Fatal(err)
			}
			_ = resp.Body.Close()
		}
	}
}

func BenchmarkSuccess(b *testing.B) {
	for _, r := range requests {
		for _, w := range costWrappers {
			b.Run(r.name+"/"+w.name, r.benchmark(w))
		}
	}
}

const costRounds = 9

// measure returns each wrapper's quickest round, which is the one least disturbed.
// The wrappers take turns, so that a slow spell hits them all alike.
func (r request) measure() map[string]testing.BenchmarkResult {
	best := map[string]testing.BenchmarkResult{}
	for round := range costRounds {
		for _, w := range costWrappers {
			if result := testing.Benchmark(r.benchmark(w)); round == 0 || result.NsPerOp() < best[w.name].NsPerOp() {
				best[w.name] = result
			}
		}
	}
	return best
}

func costSection() (section string, misses []string) {
	rows := [][]string{{"Request"}}
	for _, w := range costWrappers[1:] {
		rows[0] = append(rows[0], w.name)
	}
	rows[0] = append(rows[0], "Transport ÷ failsafe-go")
	for _, r := range requests {
		best, row := r.measure(), []string{r.name}
		added := func(w wrapper) int64 { return best[w.name].NsPerOp() - best[bare.name].NsPerOp() }
		for _, w := range costWrappers[1:] {
			row = append(row, fmt.Sprintf("%d ns / %d", added(w), best[w.name].AllocsPerOp()-best[bare.name].AllocsPerOp()))
		}
		ratio := float64(added(ours)) / float64(added(failsafePlain))
		if ratio > 0.5 || slices.ContainsFunc(costWrappers, func(w wrapper) bool { return best[w.name].N == 0 }) {
			misses = append(misses, fmt.Sprintf("Transport, %s: adds %.2f of failsafe-go's time, and the target is 0.50", r.name, ratio))
		}
		rows = append(rows, append(row, fmt.Sprintf("%.2f", ratio)))
	}
	return markdown.Section("HTTP: the cost of a success", "Time / allocations added to a RoundTripper that answers at once.", rows), misses
}
