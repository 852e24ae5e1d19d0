package peers

import (
	"bytes"
	_ "embed"
	"html/template"
	"slices"

	"github.com/grpcretry/grpcretry/internal/testrig/grid"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

// The layout, in pixels. A README shows the picture unscaled.
const (
	panelsAcross = 2
	pitch        = 12 // of the cells, both ways
	groupGap     = 5
	leftMargin   = 96
	topMargin    = 112
	panelWidth   = 392
	panelHeight  = 182
)

//go:embed picture.svg.tmpl
var pictureSource string

var pictureTemplate = template.Must(template.New("picture").Parse(pictureSource))

type point struct{ X, Y int }

// A text is a label, or the class of a cell.
type text struct {
	point
	Text string
}

type panel struct {
	point
	Title, Counts string
	IsLeftmost    bool
	IsTop         bool
	Cells         []text
}

// picture draws a panel for each card, and the legend in the next place.
func picture(cards []card) ([]byte, error) {
	placeOf := func(i int) point {
		return point{leftMargin + i%panelsAcross*panelWidth, topMargin + i/panelsAcross*panelHeight}
	}
	data := struct {
		Size, Legend            point
		Panels                  []panel
		Traffic, Faults, Groups []text
	}{Legend: placeOf(len(cards))}
	data.Size = point{leftMargin + panelsAcross*panelWidth, data.Legend.Y + panelHeight}

	for _, t := range grid.Traffic {
		data.Traffic = append(data.Traffic, text{point{Y: rowOf(t)}, t.Name})
	}
	for i, f := range grid.Faults {
		data.Faults = append(data.Faults, text{point{X: columnOf(f)}, f.Name})
		if i == 0 || grid.Faults[i-1].Group != f.Group {
			data.Groups = append(data.Groups, text{point{X: columnOf(f), Y: len(data.Groups) % 2 * pitch}, f.Group})
		}
	}
	for i, c := range cards {
		p := panel{
			point: placeOf(i), IsLeftmost: i%panelsAcross == 0, IsTop: i < panelsAcross, Title: c.client,
			Counts: "Holds " + c.tally(needsNoWait) + " cells, and " + c.tally(grid.Cell.NeedsWait) + " that need a wait",
		}
		for _, m := range c.marks {
			p.Cells = append(p.Cells, text{point{columnOf(m.Fault), rowOf(m.Traffic)}, classOf(m)})
		}
		data.Panels = append(data.Panels, p)
	}

	var out bytes.Buffer
	err := pictureTemplate.Execute(&out, data)
	return out.Bytes(), err
}

func rowOf(t scenario.Traffic) int { return pitch * slices.Index(grid.Traffic, t) }

func columnOf(f grid.Fault) int {
	i := slices.IndexFunc(grid.Faults, func(other grid.Fault) bool { return other.String() == f.String() })
	return pitch*i + groupGap*slices.Index(groups(), f.Group)
}

func classOf(m mark) string {
	switch {
	case m.broken == nil:
		return "holds"
	case m.NeedsWait():
		return "wait"
	}
	return "short"
}
