package grpcretry_test

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/grid"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

func playerOf(call shape, opts ...grpcretry.Option) grid.Player {
	return grid.GRPC(call, func() []grpc.DialOption { return interceptors(opts...) })
}

// cellsThatFallShort plays the cells, and returns the names of those that break a rule.
func cellsThatFallShort(t *testing.T, cells []grid.Cell, player grid.Player, controls grid.Controls) (short []string) {
	t.Helper()
	var mu sync.Mutex
	var broken []string
	t.Run("play", func(t *testing.T) {
		for _, cell := range cells {
			t.Run(cell.String(), func(t *testing.T) {
				t.Parallel()
				if err := cell.Check(cell.Play(t, player), cell.Baseline(t, controls)); err != nil {
					mu.Lock()
					defer mu.Unlock()
					short = append(short, cell.String())
					broken = append(broken, cell.String()+": "+err.Error())
				}
			})
		}
	})
	slices.Sort(broken)
	t.Logf("%d of %d cells hold\n%s", len(cells)-len(short), len(cells), strings.Join(broken, "\n"))
	return short
}

// assertCellsHold checks every cell but the known shortfalls. Jitter is random, so a cell
// near its limit can miss by chance. It is then played five more times, and must hold in most.
func assertCellsHold(t *testing.T, cells []grid.Cell, player grid.Player, controls grid.Controls) {
	t.Helper()
	short := cellsThatFallShort(t, cells, player, controls)
	for _, cell := range cells {
		if slices.Contains(short, cell.String()) && !slices.Contains(knownShortfalls, cell.String()) {
			misses := cellsThatFallShort(t, slices.Repeat([]grid.Cell{cell}, 5), player, controls)
			assert.LessOrEqual(t, len(misses), 2, "%v", cell)
		}
	}
}

// cellsOf returns the cells with one of the kinds of traffic and one of the faults.
func cellsOf(t *testing.T, traffic, faults []string) []grid.Cell {
	t.Helper()
	cells := slices.DeleteFunc(grid.Cells(), func(c grid.Cell) bool {
		return !slices.Contains(traffic, c.Traffic.Name) || !slices.Contains(faults, c.Fault.String())
	})
	assert.Len(t, cells, len(traffic)*len(faults))
	return cells
}

var knownShortfalls = []string{
	// An overload costs more calls than the rules allow, though fewer than with plain retries.
	"1,000 clients; Overload: 1.2×",
	"1,000 clients; Bare 503: 2× overload",
	"200 clients; Overload: 1.2×",
	"short deadline; Overload: 1.2×",
	"bursts; Bare 503: 2× overload",
	// Two failed calls in a row stop its retries for a time. This holds in some runs and not in others.
	"one worker; Flaky: 40%",
}

func TestTheGrid(t *testing.T) {
	skipUnlessSlowRun(t)
	cells := grid.Cells()
	assert.LessOrEqual(t, float64(len(knownShortfalls)), 0.02*float64(len(cells)))
	assertCellsHold(t, cells, playerOf(scenario.Unary), grid.GRPCControls(scenario.Unary))
}

func TestASampleOfTheGrid(t *testing.T) {
	skipIfShort(t)
	cells := slices.Concat(
		cellsOf(t, []string{"20 workers"}, []string{"Quota: stated delay"}),
		cellsOf(t, []string{"callers cancel"}, []string{"Server is away: 60 s"}),
		cellsOf(t, []string{"busy client"}, []string{"Server is away: 0.7 s"}),
		cellsOf(t, []string{"40 clients"}, []string{"Proxy has no backend: 4 s", "Overload: 2×"}))
	assertCellsHold(t, cells, playerOf(scenario.Unary), grid.GRPCControls(scenario.Unary))
}

// The rules must be able to fail, in both directions.
func TestTheGridFindsFaultWithSimplerClients(t *testing.T) {
	skipIfShort(t)
	for name, c := range map[string]struct {
		opts   options
		faults []string
	}{
		"no retries": {options{grpcretry.Disable()}, []string{"Flaky: 25%", "Quota: stated delay"}},
		"no budget":  {options{grpcretry.WithoutBudget()}, []string{"Server is away: 60 s"}},
		"no wait":    {options{grpcretry.WithReconnectWait(0)}, []string{"Proxy has no backend: 1.5 s"}},
	} {
		t.Run(name, func(t *testing.T) {
			cells := cellsOf(t, []string{"one worker"}, c.faults)
			assert.Len(t, cellsThatFallShort(t, cells, playerOf(scenario.Unary, c.opts...), grid.GRPCControls(scenario.Unary)), len(cells))
		})
	}
}

// The coarse grid has one fault of each kind.
var (
	coarseTraffic = []string{"busy client", "40 clients", "20 workers"}
	coarseFaults  = []string{
		"Server is away: 0.7 s", "Server is away: 60 s", "Proxy has no backend: 1.5 s",
		"Flaky: 25%", "Overload: 2×", "Quota: stated delay", "Bare 503: 2% bad requests",
	}
)

func TestTheCoarseGridHoldsForEveryKindOfCall(t *testing.T) {
	skipUnlessSlowRun(t)
	for name, c := range map[string]struct {
		call shape
		opts options
	}{
		"server stream": {shapes["server stream"], nil},
		"client stream": {shapes["client stream"], nil},
		"bidi":          {shapes["bidi"], nil},
		"resumable":     {shapes["server stream"], options{resume}},
		"hedged":        {shapes["unary"], options{grpcretry.WithHedging(150 * ms)}},
	} {
		t.Run(name, func(t *testing.T) {
			cells := cellsOf(t, coarseTraffic, coarseFaults)
			assertCellsHold(t, cells, playerOf(c.call, c.opts...), grid.GRPCControls(c.call))
		})
	}
}

func TestAtMostOnceRepeatsNothingInTheCoarseGrid(t *testing.T) {
	skipUnlessSlowRun(t)
	for _, cell := range cellsOf(t, coarseTraffic[:2], coarseFaults) {
		t.Run(cell.String(), func(t *testing.T) {
			t.Parallel()
			result := cell.Play(t, playerOf(scenario.Unary, atMostOnce))
			assert.Zero(t, result.ExtraLoad())
			assert.LessOrEqual(t, result.Percentile(99), 2*ms, "nor does it wait")
		})
	}
}

func TestTheCoarseGridHoldsOverHTTP(t *testing.T) {
	skipUnlessSlowRun(t)
	cells := cellsOf(t,
		append([]string{"callers cancel", "200 clients"}, coarseTraffic...),
		append([]string{"Proxy has no backend: 60 s", "Bare 503: 2× overload"}, coarseFaults...))
	t.Run("Transport", func(t *testing.T) {
		assertCellsHold(t, cells, grid.HTTP(scenario.Transport), grid.HTTPControls())
	})
	t.Run("Do", func(t *testing.T) {
		cells := slices.DeleteFunc(cells, grid.Cell.NeedsWait) // Do waits for no server
		assertCellsHold(t, cells, grid.HTTP(scenario.Do), grid.HTTPControls())
	})
}
