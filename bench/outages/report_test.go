package outages

import (
	"flag"
	"os"
	"runtime/debug"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

var tablePath = flag.String("table", "", "write the Markdown tables to this file")

func TestReport(t *testing.T) {
	if *tablePath == "" {
		t.Skip("needs -table, which bench/run passes")
	}
	defer debug.SetGCPercent(debug.SetGCPercent(300)) // time is virtual, so this changes no figure
	all := play(t, tables...)

	report, err := summary.markdown(all)
	require.NoError(t, err)
	for _, table := range tables {
		report += table.markdown(all)
	}
	require.NoError(t, os.WriteFile(*tablePath, []byte(report), 0o644))
}

// play runs every cell of the tables. Each has its own clock, so they can share the processors.
func play(t *testing.T, tables ...table) results {
	var mu sync.Mutex
	all := results{}
	cell := func(t *testing.T, s setup, col column) {
		t.Parallel()
		synctest.Test(t, func(t *testing.T) {
			outcome, err := col.trial.run(s)
			require.NoError(t, err)
			mu.Lock()
			defer mu.Unlock()
			for _, f := range col.figures {
				all[readingOf(s.Name, col.trial, f)] = f.of(outcome)
			}
		})
	}
	t.Run("play", func(t *testing.T) {
		for _, table := range tables {
			for _, s := range table.setups {
				for _, col := range table.columns {
					t.Run(table.heading+"/"+s.Name+"/"+col.trial.name, func(t *testing.T) { cell(t, s, col) })
				}
			}
		}
	})
	require.False(t, t.Failed(), "a run failed")
	return all
}
