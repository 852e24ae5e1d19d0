// Package outages compares what callers and servers suffer under each client. Its
// entry point is TestReport, since virtual time needs a *testing.T.
package outages

import (
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/replicas"
	"github.com/grpcretry/grpcretry/internal/scenario"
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

type outcome struct {
	scenario.Result
	sickShare float64 // the first replica's part of an even share, if there are replicas
}

func steady(s scenario.Scenario) trial { return atRate(s.Name, s, rate) }

func fleet(s scenario.Scenario, clients int) trial { return atRate(s.Name, s.Fleet(clients), rate) }

func atRate(name string, s scenario.Scenario, rate int) trial {
	return trial{name, s.Clients(), func(c setup) (outcome, error) {
		result, err := s.WithServerOptions(c.server...).Run(rate, c.DialOptions)
		return outcome{Result: result}, err
	}}
}

func replicated(name string, s replicas.Scenario) trial {
	return trial{name, 1, func(c setup) (outcome, error) {
		r, err := s.Run(rate, c.DialOptions()...)
		if err != nil {
			return outcome{}, err
		}
		var result scenario.Result
		for _, c := range r.Calls {
			result.Calls = append(result.Calls, scenario.Call{Took: c.Took, Err: c.Err})
		}
		for _, attempts := range r.Attempts {
			result.Arrivals = append(result.Arrivals, make([]time.Duration, attempts)...)
		}
		return outcome{result, r.Share(0)}, nil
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
	peakLoad  = figure{"peak load", outcome.PeakLoad, func(times float64) string { return fmt.Sprintf("%.1f×", times) }}
	shareLost = figure{"share lost", func(o outcome) float64 { return max(0, 1-o.sickShare) }, percent}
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
		return f.of(outcome{Result: o.Since(10 * time.Second)})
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
