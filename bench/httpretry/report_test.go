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

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
	"github.com/grpcretry/grpcretry/internal/testrig/httpscenario"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

var tablePath = flag.String("table", "", "write the report to this file")

type column struct {
	name   string
	client httpscenario.Client
}

func (w wrapper) column() column {
	return column{w.name, func(base http.RoundTripper) func(context.Context) error { return httpscenario.Through(w.wrap(base)) }}
}

const doName = "Retrier.Do"

var columns = []column{
	ours.column(), {doName, httpscenario.Do},
	retryable.column(), failsafePlain.column(), failsafeBudget.column(), failsafeBreaker.column(),
}

func run(t *testing.T, s httpscenario.Scenario, rate, clients int, c column) (result scenario.Result) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		var err error
		result, err = s.Run(rate, clients, c.client)
		require.NoError(t, err)
	})
	return result
}

func outageSection(t *testing.T, heading string, clients int) (section string, misses []string) {
	t.Helper()
	rows := [][]string{{"Scenario"}}
	for _, c := range columns {
		rows[0] = append(rows[0], c.name)
	}
	for _, target := range httpscenario.Targets {
		row := []string{target.Name}
		for _, c := range columns {
			result := run(t, target.Scenario, httpscenario.Rate, clients, c)
			_, failed := result.Failed()
			row = append(row, fmt.Sprintf("%.1f%% / %.0f%% / %d ms", 100*failed, 100*result.ExtraLoad(), result.P99().Milliseconds()))
			judged := c.name == ours.name || c.name == doName && !target.NeedsWait
			if err := target.For(clients).Check(result); judged && err != nil {
				misses = append(misses, fmt.Sprintf("%s, %s, %s: %v", c.name, heading, target.Name, err))
			}
		}
		rows = append(rows, row)
	}
	legend := fmt.Sprintf("Calls failed / extra load / p99, at %d calls a second in all. A refused dial counts as load.", httpscenario.Rate)
	return markdown.Section("HTTP: "+heading, legend, rows), misses
}

func TestReport(t *testing.T) {
	if *tablePath == "" {
		t.Skip("bench/run prints the report")
	}
	var report strings.Builder
	var misses []string
	add := func(section string, missed []string) {
		report.WriteString(section)
		misses = append(misses, missed...)
	}
	add(costSection())
	add(outageSection(t, "one client", 1))
	add(outageSection(t, fmt.Sprintf("a fleet of %d", httpscenario.Rate), httpscenario.Rate))

	report.WriteString("## HTTP: verdict\n\n")
	if len(misses) == 0 {
		report.WriteString("Every target is met.\n")
	}
	for _, miss := range misses {
		fmt.Fprintf(&report, "- Missed: %s.\n", miss)
	}
	require.NoError(t, os.WriteFile(*tablePath, []byte(report.String()), 0o644))
}

// A peer that was set up wrongly would make the comparison worthless.
func TestEveryClientRetriesAndFollowsRetryAfter(t *testing.T) {
	quota := httpscenario.Scenario{Scenario: scenario.Quota, Status: http.StatusTooManyRequests}
	for _, c := range columns {
		t.Run(c.name, func(t *testing.T) {
			result := run(t, quota, 1, 1, c)
			failed, _ := result.Failed()
			assert.Zero(t, failed)
			assert.Len(t, result.Arrivals, len(result.Calls)+1)
		})
	}
}
