package outages

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/grpcretry/grpcretry/bench/internal/markdown"
)

// A comparison picks one figure out of the tables, for the headline.
type comparison struct {
	trial  trial
	figure figure
	ours   setup // fixed, where each peer gets its best
}

// A contender is one name in the headline.
type contender struct {
	label string
	// prefix begins the names of the set-ups that it may choose from. It is empty for grpcretry.
	prefix string
	plain  string // what to call its set-up that adds nothing, if that needs saying
}

type score struct {
	value   float64
	setting string // what the set-up's name adds to the contender's prefix
}

// best returns the contender's lowest figure. Of set-ups that print alike, the plainest wins.
func (c comparison) best(all results, who contender) (score, error) {
	var scores []score
	for r, value := range all {
		setting, eligible := strings.CutPrefix(r.setup, who.prefix)
		if who.prefix == "" {
			setting, eligible = strings.CutPrefix(r.setup, "grpcretry")
			eligible = eligible && r.setup == c.ours.Name
		}
		if eligible && r == readingOf(r.setup, c.trial, c.figure) {
			scores = append(scores, score{value, strings.TrimLeft(setting, ", ")})
		}
	}
	if scores == nil {
		return score{}, fmt.Errorf("no table has %s for %s in %q", c.figure.name, who.label, c.trial.name)
	}
	slices.SortFunc(scores, func(a, b score) int {
		return cmp.Or(cmp.Compare(len(a.setting), len(b.setting)), cmp.Compare(a.setting, b.setting))
	})
	lowest := slices.MinFunc(scores, func(a, b score) int { return cmp.Compare(a.value, b.value) })
	tied := slices.DeleteFunc(slices.Clone(scores), func(s score) bool { return c.figure.format(s.value) != c.figure.format(lowest.value) })
	if len(tied) > 1 && len(tied) == len(scores) {
		tied[0].setting = "any"
	}
	return tied[0], nil
}

// A headline has a row for each comparison, and a column for each contender.
type headline struct {
	legend      string
	contenders  []contender
	comparisons []comparison
}

func (h headline) markdown(all results) (string, error) {
	header := []string{"Scenario: figure", "Clients"}
	for _, who := range h.contenders {
		header = append(header, who.label)
	}
	rows := [][]string{header}
	for _, c := range h.comparisons {
		row := []string{c.trial.name + ": " + c.figure.name, strconv.Itoa(c.trial.clients)}
		for _, who := range h.contenders {
			best, err := c.best(all, who)
			if err != nil {
				return "", err
			}
			cell := c.figure.format(best.value)
			if setting := cmp.Or(best.setting, who.plain); setting != "" {
				cell += " (" + setting + ")"
			}
			row = append(row, cell)
		}
		rows = append(rows, row)
	}
	return markdown.Section("Headline", h.legend, rows), nil
}
