// Package peers plays the grid for grpcretry and its peers, and reports where each
// falls short. Its entry point is TestReport, since virtual time needs a *testing.T.
package peers

import (
	"fmt"
	"slices"
	"strings"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
	"github.com/grpcretry/grpcretry/internal/testrig/grid"
)

// A card is one client's result in each cell.
type card struct {
	client string
	marks  []mark
}

type mark struct {
	grid.Cell
	broken error // the rules that it broke, or nil
}

// tally says how many of the chosen cells hold.
func (c card) tally(chosen func(grid.Cell) bool) string {
	held, all := 0, 0
	for _, m := range c.marks {
		if !chosen(m.Cell) {
			continue
		}
		all++
		if m.broken == nil {
			held++
		}
	}
	return fmt.Sprintf("%d of %d", held, all)
}

func needsNoWait(c grid.Cell) bool { return !c.NeedsWait() }

// groups returns the names of the groups of faults, in order.
func groups() (names []string) {
	for _, f := range grid.Faults {
		names = append(names, f.Group)
	}
	return slices.Compact(names)
}

// report has a table of counts, and then every cell that falls short.
func report(cards []card) string {
	rows := [][]string{append([]string{"Client", "Cells that need no wait", "Cells that need a wait"}, groups()...)}
	var shortfalls strings.Builder
	for _, c := range cards {
		row := []string{c.client, c.tally(needsNoWait), c.tally(grid.Cell.NeedsWait)}
		for _, group := range groups() {
			row = append(row, c.tally(func(cell grid.Cell) bool { return cell.Fault.Group == group }))
		}
		rows = append(rows, row)

		fmt.Fprintf(&shortfalls, "### Where %s falls short\n\n", c.client)
		for _, m := range c.marks {
			if m.broken != nil {
				fmt.Fprintf(&shortfalls, "- %v: %v\n", m.Cell, m.broken)
			}
		}
		shortfalls.WriteString("\n")
	}
	const legend = "Cells that hold. The grid and its rules are grpcretry's own. Only a client that waits for the server can hold a cell that needs a wait."
	return markdown.Section("The grid", legend, rows) + shortfalls.String()
}
