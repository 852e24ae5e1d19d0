package peers

import (
	"encoding/xml"
	"flag"
	"os"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/grid"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

var (
	tablePath   = flag.String("table", "", "write the Markdown report to this file")
	picturePath = flag.String("picture", "", "write the SVG picture to this file")
)

var clients = []client.Client{
	client.Grpcretry(),
	client.Middleware(client.Backoff),
	client.BuiltInThrottled(client.Backoff).As("grpc-go's retry, 10-token throttle"),
	client.BuiltInTuned(client.Backoff).As("grpc-go's retry, 1,000-token throttle"),
	client.Failsafe(client.Backoff, client.WithBudget),
}

// play judges every client in a cell against the same baseline.
func play(t *testing.T, cells []grid.Cell, clients []client.Client) (cards []card) {
	for _, c := range clients {
		cards = append(cards, card{c.Name, make([]mark, len(cells))})
	}
	t.Run("play", func(t *testing.T) {
		for i, cell := range cells {
			t.Run(cell.String(), func(t *testing.T) {
				t.Parallel()
				baseline := cell.Baseline(t, grid.GRPCControls(scenario.Unary))
				for j, c := range clients {
					cards[j].marks[i] = mark{cell, cell.Check(cell.Play(t, grid.GRPC(scenario.Unary, c.DialOptions)), baseline)}
				}
			})
		}
	})
	require.False(t, t.Failed(), "a run failed")
	return cards
}

func TestReport(t *testing.T) {
	if *tablePath == "" || *picturePath == "" {
		t.Skip("needs -table and -picture, which bench/run passes")
	}
	defer debug.SetGCPercent(debug.SetGCPercent(300)) // time is virtual, so this changes no figure
	cards := play(t, grid.Cells(), clients)
	require.NoError(t, os.WriteFile(*tablePath, []byte(report(cards)), 0o644))
	svg, err := picture(cards)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(*picturePath, svg, 0o644))
}

func TestThreeCellsFromRunToPicture(t *testing.T) {
	cells := slices.DeleteFunc(grid.Cells(), func(c grid.Cell) bool {
		faults := []string{"Server is away: 60 s", "Proxy has no backend: 1.5 s", "Flaky: 10%"}
		return c.Traffic.Name != "one worker" || !slices.Contains(faults, c.Fault.String())
	})
	cards := play(t, cells, clients[:2])
	assert.Contains(t, report(cards), "| grpcretry | 2 of 2 | 1 of 1 |")
	assert.Contains(t, report(cards), "| go-grpc-middleware | 1 of 2 | 0 of 1 |")

	svg, err := picture(cards)
	require.NoError(t, err)
	var drawn struct {
		Cells []struct {
			Class string `xml:"class,attr"`
		} `xml:"g>g>rect"`
	}
	require.NoError(t, xml.Unmarshal(svg, &drawn))
	var classes []string
	for _, cell := range drawn.Cells {
		classes = append(classes, cell.Class)
	}
	assert.Equal(t, []string{"holds", "holds", "holds", "short", "wait", "holds"}, classes)
}
