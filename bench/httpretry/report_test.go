package httpretry

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

var tablePath = flag.String("table", "", "write the report to this file")

type column struct {
	name   string
	client scenario.HTTPClient
}

func (w wrapper) column() column {
	return column{w.name, func(base http.RoundTripper) func(context.Context) error { return scenario.Get(w.wrap(base)) }}
}

// rate is the calls a second in all, and the size of a fleet.
const rate = 200

var columns = []column{
	ours.column(), {"Retrier.Do", scenario.Do},
	retryable.column(), failsafePlain.column(), failsafeBudget.column(), failsafeBreaker.column(),
}

var scenarios = []scenario.Scenario{
	scenario.Flaky, scenario.Blip, scenario.Outage, scenario.Overload, scenario.ShedByProxy(2), scenario.Quota,
	scenario.BackendAway(3 * time.Second), scenario.BackendGone, scenario.Restart,
}

func run(t *testing.T, s scenario.Scenario, rate int, c column) (result scenario.Result) {
	t.Helper()
	synctest.Test(t, func(*testing.T) { result = s.RunHTTP(rate, c.client) })
	return result
}

func outageSection(t *testing.T, heading string, clients int) string {
	t.Helper()
	rows := [][]string{{"Scenario"}}
	for _, c := range columns {
		rows[0] = append(rows[0], c.name)
	}
	for _, s := range scenarios {
		row := []string{s.Name}
		for _, c := range columns {
			result := run(t, s.Fleet(clients), rate, c)
			_, failed := result.Failed()
			row = append(row, fmt.Sprintf("%.1f%% / %.0f%% / %d ms", 100*failed, 100*result.ExtraLoad(), result.P99().Milliseconds()))
		}
		rows = append(rows, row)
	}
	legend := fmt.Sprintf("Calls failed / extra load / p99, at %d calls a second in all. A server's own failure is a 500, "+
		"its refusal a 429, and a proxy's a 502 or 503. A refused dial counts as load.", rate)
	return markdown.Section("HTTP: "+heading, legend, rows)
}

func TestReport(t *testing.T) {
	if *tablePath == "" {
		t.Skip("bench/run prints the report")
	}
	var report strings.Builder
	report.WriteString(outageSection(t, "one client", 1))
	report.WriteString(outageSection(t, fmt.Sprintf("a fleet of %d", rate), rate))
	cost, misses := costSection()
	report.WriteString(cost)

	report.WriteString("## HTTP: verdict\n\n")
	if len(misses) == 0 {
		report.WriteString("Every cost target is met.\n")
	}
	for _, miss := range misses {
		fmt.Fprintf(&report, "- Missed: %s.\n", miss)
	}
	require.NoError(t, os.WriteFile(*tablePath, []byte(report.String()), 0o644))
}

// A peer that was set up wrongly would make the comparison worthless.
func TestEveryClientRetriesAndFollowsRetryAfter(t *testing.T) {
	for _, c := range columns {
		t.Run(c.name, func(t *testing.T) {
			result := run(t, scenario.Quota, 1, c)
			failed, _ := result.Failed()
			assert.Zero(t, failed)
			assert.Len(t, result.Arrivals, len(result.Calls)+1)
		})
	}
}
