package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
)

// A target holds if the worst of its rows is at most the bound.
type target struct {
	claim    string
	rows     []row
	figure   func(*results, row) float64
	bound    float64
	decimals int // to which the figure is rounded, so that a stray allocation of the runtime does not decide
}

var (
	success   = []string{"Unary: success", "Unary: success, deadline", "Unary: success, after a failure"}
	hedged    = []string{"Unary: hedge in time", "Unary: hedge in time, deadline"}
	committed = []string{"Committed: server, receive", "Committed: server, receive, resumable", "Committed: client, send", "Committed: bidi, send and receive"}
	filled    = []string{"Heap: empty messages", "Heap: 16 B messages", "Heap: 16 KiB messages", "Heap: one 250 KiB message"}
)

// The long stream is counted over the stub: end to end, grpc's own allocations
// vary by far more than the bound.
var streamed = []row{
	{"Stream: server, 1 response", bufconn},
	{"Stream: server, 1 response, deadline", bufconn},
	{"Stream: server, 1,000 responses", stub},
}

var targets = []target{
	{"Unary success: own time over failsafe-go's with a budget", on(stub, success), against("failsafe-go with budget"), 0.4, 2},
	{"Unary success: added allocations, end to end", on(bufconn, success), allocations, 3, 0},
	{"Terminal error: own time over a success's", on(stub, []string{"Unary: terminal error"}), overSuccess, 2, 2},
	{"Committed stream: added allocations per message", on(stub, committed), allocations, 0, 2},
	{"Committed stream: time per message over a bare one's", on(bufconn, committed), overBare, 1.05, 2},
	{"Short server stream: time over a bare one's", streamed[:2], overBare, 1.1, 2},
	{"Server stream of any length: added allocations", streamed, allocations, 15, 0},
	{"Uncommitted stream: added heap over the replay limit", on(bufconn, filled), func(r *results, at row) float64 { return r.limits(at, ours) }, 2, 1},
	{"Hedge answered in time: own time over failsafe-go's", on(stub, hedged), against("failsafe-go"), 0.99, 2},
}

func on(via string, names []string) (rows []row) {
	for _, name := range names {
		rows = append(rows, row{name, via})
	}
	return rows
}

func against(peer string) func(*results, row) float64 {
	return func(r *results, at row) float64 { return r.against(at, peer) }
}

func overBare(r *results, at row) float64 {
	return r.median(at, ours, seconds) / r.median(at, bare, seconds)
}

func overSuccess(r *results, at row) float64 {
	return r.added(at, ours, seconds) / r.added(row{success[0], stub}, ours, seconds)
}

func allocations(r *results, at row) float64 { return r.added(at, ours, mallocs) }

func (r *results) verdicts(targets []target) string {
	table := [][]string{{"Target", "At most", "Measured", "Worst case", "Verdict"}}
	for _, t := range targets {
		table = append(table, append([]string{t.claim, fmt.Sprint(t.bound)}, t.judge(r)...))
	}
	return markdown.Section("Targets", "Each is judged by the worst of its cases.", table)
}

// judge returns the worst figure, its case and the verdict.
func (t target) judge(r *results) []string {
	var figures []float64
	for _, at := range t.rows {
		figure := t.figure(r, at)
		if math.IsNaN(figure) {
			return []string{"–", at.name, "**not measured**"}
		}
		figures = append(figures, figure)
	}
	worst, scale := slices.Max(figures), math.Pow10(t.decimals)
	rounded, verdict := float64(int(math.Round(worst*scale)))/scale, "met"
	if rounded > t.bound {
		verdict = "**missed**"
	}
	return []string{fmt.Sprintf("%.*f", t.decimals, rounded), t.rows[slices.Index(figures, worst)].name, verdict}
}
