package outages

import (
	"bytes"
	_ "embed"
	"html/template"
)

// The layout, in pixels. A README shows the chart unscaled.
const (
	panelsAcross = 3
	labelWidth   = 205
	panelWidth   = 225
	longestBar   = 150
	titleHeight  = 56
	barPitch     = 24
	panelGap     = 16
	footerHeight = 30
)

//go:embed chart.svg.tmpl
var chartSource string

var chartTemplate = template.Must(template.New("chart").Parse(chartSource))

// A chart has a panel for each comparison, with a bar for each contender.
type chart struct {
	contenders []contender
	panels     []panel
	footer     string
}

type panel struct {
	title, detail string
	comparison
}

type drawnPanel struct {
	X, Y          int
	Title, Detail string
	Bars          []drawnBar
}

type drawnBar struct {
	Y            int
	Length       float64
	Label, Value string // only the leftmost panels have labels
	Ours         bool
}

func (c chart) svg(all results) ([]byte, error) {
	panelHeight := titleHeight + len(c.contenders)*barPitch + panelGap
	var panels []drawnPanel
	for i, p := range c.panels {
		bars, err := c.bars(all, p.comparison, i%panelsAcross == 0)
		if err != nil {
			return nil, err
		}
		panels = append(panels, drawnPanel{labelWidth + i%panelsAcross*panelWidth, i / panelsAcross * panelHeight, p.title, p.detail, bars})
	}
	var out bytes.Buffer
	err := chartTemplate.Execute(&out, struct {
		Width, Height int
		Panels        []drawnPanel
		Footer        string
	}{labelWidth + panelsAcross*panelWidth, panels[len(panels)-1].Y + panelHeight + footerHeight, panels, c.footer})
	return out.Bytes(), err
}

func (c chart) bars(all results, of comparison, labelled bool) ([]drawnBar, error) {
	bars, highest := make([]drawnBar, len(c.contenders)), 0.0
	for i, who := range c.contenders {
		best, err := of.best(all, who)
		if err != nil {
			return nil, err
		}
		bars[i] = drawnBar{Y: titleHeight + i*barPitch, Length: best.value, Value: of.figure.format(best.value), Ours: who.prefix == ""}
		if labelled {
			bars[i].Label = who.label
		}
		highest = max(highest, best.value)
	}
	for i, bar := range bars {
		bars[i].Length = 2 // so that zero shows too
		if bar.Length > 0 {
			bars[i].Length = max(2, longestBar*bar.Length/highest)
		}
	}
	return bars, nil
}
