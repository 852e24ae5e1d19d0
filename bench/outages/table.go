package outages

import (
	"fmt"
	"strings"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
)

// A reading is one figure of one set-up in one trial.
type reading struct {
	setup, trial string
	clients      int
	figure       string
}

func readingOf(setup string, t trial, f figure) reading {
	return reading{setup, t.name, t.clients, f.name}
}

type results map[reading]float64

type column struct {
	trial   trial
	figures []figure
}

func columnOf(t trial, figures ...figure) column { return column{t, figures} }

// A table has a row for each set-up, and plays each in every column's trial.
type table struct {
	heading, legend string
	setups          []setup
	columns         []column
}

func (t table) markdown(all results) string {
	header := []string{"Client"}
	for _, col := range t.columns {
		name := col.trial.name
		if col.trial.clients > 1 {
			name += fmt.Sprintf(", %d clients", col.trial.clients)
		}
		header = append(header, name+": "+col.join(func(f figure) string { return f.name }))
	}
	rows := [][]string{header}
	for _, s := range t.setups {
		row := []string{s.Name}
		for _, col := range t.columns {
			row = append(row, col.join(func(f figure) string { return f.format(all[readingOf(s.Name, col.trial, f)]) }))
		}
		rows = append(rows, row)
	}
	return markdown.Section(t.heading, t.legend, rows)
}

func (c column) join(text func(figure) string) string {
	var parts []string
	for _, f := range c.figures {
		parts = append(parts, text(f))
	}
	return strings.Join(parts, " / ")
}
