package grid

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

// chance is how far the share of calls lost to an overload moves between runs of one client.
const chance = 0.01

// NeedsWait reports whether the cell has a rule that only a wait for the server can
// meet: a proxy's gap that outlasts three attempts must cost almost no call.
func (c Cell) NeedsWait() bool { return c.mustRideOutGap() && c.Fault.gap > 240*ms }

func (c Cell) mustRideOutGap() bool {
	f := c.Fault
	return f.kind == gaps && f.proxied && f.gap <= 4*time.Second && f.gap < c.Traffic.Deadline()/2
}

// Check returns the rules that a client's result breaks, or nil if the cell holds.
func (c Cell) Check(got scenario.Result, base Baseline) error {
	var broken []string
	atMost := func(what string, value, limit float64) {
		if value > limit {
			broken = append(broken, fmt.Sprintf("%s: %.4g, over %.4g", what, value, limit))
		}
	}
	_, lost := got.Failed()
	t, f := c.Traffic, c.Fault

	switch f.kind {
	case passing, gaps:
		_, plainLost := base.plain.Failed()
		atMost("share of calls lost", lost, 1.25*plainLost+0.004)
		if t.Workers > 0 {
			atMost("share of plain retries' work left undone", 1-float64(got.Succeeded())/float64(base.plain.Succeeded()), 0.3)
		}
	case lasting:
		atMost("extra load", got.ExtraLoad(), c.loadAllowed(got))
		if t.Workers > 0 {
			atMost("attempts", float64(got.Attempts()), float64(base.plain.Attempts()))
		}
	case overload:
		_, plainLost := base.plain.Failed()
		_, unretriedLost := base.unretried.Failed()
		atMost("share of calls lost, beside no retries", lost, unretriedLost+c.overloadMargin())
		atMost("share of calls lost, beside plain retries", lost, plainLost+chance)
	}
	if f.kind == gaps {
		atMost("seconds that a success took", got.SlowestSuccess().Seconds(), max(base.plain.SlowestSuccess(), f.gap*5/2).Seconds()+0.6)
	}
	if c.mustRideOutGap() {
		atMost("share of calls lost to a proxy's gap", lost, 0.001)
	}
	if broken != nil {
		return errors.New(strings.Join(broken, "; "))
	}
	return nil
}

// loadAllowed is the extra load that a lasting outage may bring. Each client, and each
// call of a burst, needs some attempts to learn that the outage lasts.
func (c Cell) loadAllowed(got scenario.Result) float64 {
	share, each := 0.05, 6
	if c.isSlow() {
		share = 0.12
	}
	if c.Fault.proxied {
		each = 10
	}
	failed, _ := got.Failed()
	return share + float64(each*max(c.Traffic.Clients, c.Traffic.Burst))/float64(failed+got.Succeeded())
}

// overloadMargin is wider for the clients that take longest to learn of an overload.
func (c Cell) overloadMargin() float64 {
	if isQuietest := c.Traffic.Clients > c.Traffic.Rate; isQuietest || c.isSlow() {
		return 0.23
	}
	return 0.16
}

func (c Cell) isSlow() bool { return c.Traffic.Failure >= 700*ms }
