// Package grid crosses every kind of traffic with every kind of fault. In each cell it
// holds a client to rules that compare it with plain retries and with no retries.
package grid

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

const ms = time.Millisecond

// Traffic makes about 200 calls a second in all, but for the lone worker's 50.
var Traffic = []scenario.Traffic{
	{Name: "busy client", Clients: 1, Rate: 200},
	{Name: "slow answers", Clients: 1, Rate: 200, Answer: 700 * ms, Failure: 700 * ms},
	{Name: "short deadline", Clients: 1, Rate: 200, Patience: 250 * ms},
	{Name: "callers cancel", Clients: 1, Rate: 200, Answer: 20 * ms, Failure: 700 * ms, Patience: 2 * time.Second, Cancels: true},
	{Name: "10 clients", Clients: 10, Rate: 200},
	{Name: "40 clients", Clients: 40, Rate: 200},
	{Name: "200 clients", Clients: 200, Rate: 200},
	{Name: "1,000 clients", Clients: 1000, Rate: 200},
	{Name: "one worker", Clients: 1, Rate: 50, Workers: 1, Answer: 20 * ms},
	{Name: "20 workers", Clients: 1, Rate: 200, Workers: 20, Answer: 100 * ms},
	{Name: "bursts", Clients: 1, Rate: 200, Burst: 200},
}

// A Fault is a scenario, with what the rules need to know of it.
type Fault struct {
	scenario.Scenario
	Group string // of like faults

	kind     kind
	gap      time.Duration // of kind gaps
	proxied  bool          // failures look like a proxy with no backend
	busyOnly bool
}

func (f Fault) String() string { return f.Group + ": " + f.Name }

type kind int

const (
	passing kind = iota
	gaps
	lasting
	overload
)

// Faults lists like ones together.
var Faults = slices.Concat(outages("Server is away", false), outages("Proxy has no backend", true), []Fault{
	fault("Flaky", "10%", scenario.FlakyAt(0.1), Fault{}),
	fault("Flaky", "25%", scenario.FlakyAt(0.25), Fault{}),
	fault("Flaky", "40%", scenario.FlakyAt(0.4), Fault{}),
	fault("Flaky", "50%", scenario.FlakyAt(0.5), Fault{busyOnly: true}),
	fault("Overload", "1.2×", scenario.OverloadBy(1.2, codes.ResourceExhausted), Fault{kind: overload}),
	fault("Overload", "2×", scenario.OverloadBy(2, codes.ResourceExhausted), Fault{kind: overload}),
	fault("Overload", "3×", scenario.OverloadBy(3, codes.ResourceExhausted), Fault{kind: overload}),
	fault("Quota", "no delay", scenario.QuotaOf(0.7, false), Fault{}),
	fault("Quota", "stated delay", scenario.QuotaOf(0.7, true), Fault{}),
	fault("Bare 503", "25% flaky", scenario.FlakyAt(0.25).AsProxy(), Fault{}),
	fault("Bare 503", "2× overload", scenario.ShedByProxy(2), Fault{kind: overload}),
	fault("Bare 503", "2% bad requests", scenario.BadRequests(50).AsProxy(), Fault{}),
})

func fault(group, name string, s scenario.Scenario, f Fault) Fault {
	if f.proxied {
		s = s.AsProxy()
	}
	s.Name = name
	f.Scenario, f.Group = s, group
	return f
}

func outages(group string, proxied bool) (faults []Fault) {
	for _, gap := range []time.Duration{100 * ms, 350 * ms, 700 * ms, 1500 * ms, 4 * time.Second, 15 * time.Second} {
		faults = append(faults, fault(group, fmt.Sprint(gap.Seconds(), " s"), scenario.Gaps(gap, 8*time.Second), Fault{kind: gaps, gap: gap, proxied: proxied}))
	}
	return append(faults,
		fault(group, "60 s", scenario.Outage, Fault{kind: lasting, proxied: proxied}),
		fault(group, "flapping", scenario.Gaps(500*ms, 600*ms), Fault{proxied: proxied}))
}

// A Cell is one kind of traffic that meets one fault.
type Cell struct {
	Traffic scenario.Traffic
	Fault   Fault
}

// Cells returns the whole grid.
func Cells() (cells []Cell) {
	for _, t := range Traffic {
		for _, f := range Faults {
			if isBusy := t.Clients == 1 && t.Workers == 0; isBusy || !f.busyOnly {
				cells = append(cells, Cell{t, f})
			}
		}
	}
	return cells
}

func (c Cell) String() string { return c.Traffic.Name + "; " + c.Fault.String() }
