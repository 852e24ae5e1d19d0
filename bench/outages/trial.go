// Package outages compares what callers and servers suffer under each client. Its
// entry point is TestReport, since virtual time needs a *testing.T.
package outages

import (
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

// rate is the calls a second of all clients together, unless a trial says otherwise.
const rate = 200

// A setup is a client, and what the services along a chain add to their servers.
type setup struct {
	client.Client
	server []grpc.ServerOption
}

// A trial is a scenario under one load. Its name and its number of clients identify it.
type trial struct {
	name    string
	clients int
	run     func(setup) (outcome, error)
}

// An outcome is a [scenario.Result] or a [replicas.Result]. A few figures need one of the two.
type outcome interface {
	Failed() (count int, share float64)
	ExtraLoad() float64
	Percentile(p int) time.Duration
}

func steady(s scenario.Scenario) trial { return atRate(s.Name, s, rate) }

func fleet(s scenario.Scenario, clients int) trial { return atRate(s.Name, s.Fleet(clients), rate) }

func atRandom(name string, s scenario.Scenario, t scenario.Traffic) trial {
	t.Rate = rate
	return atRate(name, s.Under(t), rate)
}

func atRate(name string, s scenario.Scenario, rate int) trial {
	return trial{name, s.Clients(), func(c setup) (outcome, error) {
		return s.WithServerOptions(c.server...).Run(rate, c.DialOptions)
	}}
}

func replicated(name string, s replicas.Scenario) trial {
	return trial{name, 1, func(c setup) (outcome, error) {
		return s.Run(rate, c.DialOptions()...)
	}}
}

// A figure is one thing to read from an outcome. Lower is always better.
type figure struct {
	name   string
	of     func(outcome) float64
	format func(float64) string
}

var (
	failed = figure{"calls failed", func(o outcome) float64 {
		_, share := o.Failed()
		return share
	}, percent}
	extraLoad = figure{"extra load", outcome.ExtraLoad, percent}
	peakLoad  = figure{
		"peak load",
		func(o outcome) float64 { return o.(scenario.Result).PeakLoad() },
		func(times float64) string { return fmt.Sprintf("%.1f×", times) },
	}
	shareLost = figure{"share lost", func(o outcome) float64 { return max(0, 1-o.(replicas.Result).Share(0)) }, percent}
	p95       = percentile("p95", 95)
	p99       = percentile("p99", 99)
	timeTaken = percentile("time taken", 50)
)

func percentile(name string, p int) figure {
	return figure{
		name,
		func(o outcome) float64 { return o.Percentile(p).Seconds() },
		func(seconds float64) string { return fmt.Sprintf("%.0f ms", 1000*seconds) },
	}
}

// fromTenSeconds leaves out the start of a fault, when no client can know that it will last.
func fromTenSeconds(f figure) figure {
	return figure{f.name + " from 10 s in", func(o outcome) float64 {
		return f.of(o.(scenario.Result).Since(10 * time.Second))
	}, f.format}
}

// percent never rounds a single failure to none.
func percent(share float64) string {
	switch {
	case share == 0:
		return "0%"
	case share < 0.001:
		return fmt.Sprintf("%.2f%%", 100*share)
	case share < 1:
		return fmt.Sprintf("%.1f%%", 100*share)
	}
	return fmt.Sprintf("%.0f%%", 100*share)
}
