package outages

import (
	"fmt"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

// The trials that the headline or the chart shows too.
var (
	quota           = steady(scenario.Quota)
	flakyFleet      = fleet(scenario.Flaky, 200)
	overloadedFleet = fleet(scenario.Overload, 200)
	downFleet       = fleet(scenario.Outage, 200)
	downQuietFleet  = fleet(scenario.Outage, 1000)
	burst           = atRate("300 calls at once meet a 140 ms blip", scenario.Blip.Burst(300), rate)
	backendAway     = steady(scenario.BackendAway(3 * time.Second))
	loneCall        = atRate("A lone call meets a 140 ms blip behind a proxy", scenario.BackendAway(140*time.Millisecond).Burst(1), 1)
	quietChain      = atRate("Three hops at a call a second, the last down", scenario.ThreeHops, 1)
	oneHangs        = replicated("One of three replicas hangs", replicas.OneHangs)
	pinnedHung      = replicated("One address, pinned to a hung replica", replicas.PinnedHung)
)

var tables = []table{
	{
		heading: "Failing server",
		legend: "One client. failsafe-go reads RetryInfo through a delay function, which is not given trailers; " +
			"grpc-go follows only the trailer, and go-grpc-middleware neither. " +
			"failsafe-go's budget counts only retries in flight, so it does little when failures are quick.",
		setups: usualSetups(),
		columns: []column{
			columnOf(steady(scenario.Flaky), failed),
			columnOf(steady(scenario.FlakyAt(0.7)), failed, extraLoad),
			columnOf(steady(scenario.Outage), extraLoad),
			columnOf(steady(scenario.Overload), failed),
			columnOf(steady(scenario.OverloadBy(1.3, codes.ResourceExhausted)), failed),
			columnOf(steady(scenario.Neighbour), failed),
			columnOf(quota, failed),
			columnOf(steady(scenario.Pushback), failed),
		},
	},
	{
		heading: "Fleet",
		legend: "Each client has its own connection and budget. One of 200 makes a call a second, and one of 1,000 a call every 5 s, " +
			"which gives its budget little to learn from.",
		setups: usualSetups(),
		columns: []column{
			columnOf(flakyFleet, failed),
			columnOf(downFleet, extraLoad, fromTenSeconds(extraLoad)),
			columnOf(overloadedFleet, failed),
			columnOf(fleet(scenario.ShedByProxy(2), 200), failed),
			columnOf(fleet(scenario.Flaky, 1000), failed),
			columnOf(downQuietFleet, extraLoad, fromTenSeconds(extraLoad)),
			columnOf(fleet(scenario.Overload, 1000), failed),
		},
	},
	{
		heading: "Beyond the grid",
		legend:  "Faults that the grid lacks, and in which plain retries do better. Calls come at random times.",
		setups:  usualSetups(),
		columns: []column{
			columnOf(atRandom("Down for 1 s in every 2", scenario.Gaps(time.Second, time.Second), scenario.Traffic{Clients: 40}), failed),
			columnOf(atRandom("Down for 2 s in every 3, with 700 ms replies", scenario.Gaps(2*time.Second, time.Second),
				scenario.Traffic{Clients: 1, Answer: 700 * time.Millisecond, Failure: 700 * time.Millisecond}), failed),
			columnOf(atRandom("40% fail after a 3 s outage", scenario.FlakyAt(0.4).After(3*time.Second), scenario.Traffic{Clients: 200}), failed),
		},
	},
	{
		heading: "Burst",
		legend:  "One client. A burst starts with the blip, and no call follows it.",
		setups:  usualSetups(),
		columns: []column{
			columnOf(steady(scenario.Blip), failed),
			columnOf(burst, failed),
			columnOf(atRate("3,000 calls at once meet it", scenario.Blip.Burst(3000), rate), failed),
		},
	},
	{
		heading: "Proxy",
		legend: "An HTTP/2 proxy answers 502 while its backend is away, so the connection stays up and WaitForReady does nothing. " +
			"Calls are counted until 2 s after its return. " +
			"A backoff chosen to outlast the gap rides it out in any library, but slows every other retry too.",
		setups: usualSetups(setup{Client: patient}),
		columns: []column{
			columnOf(backendAway, failed),
			columnOf(fleet(scenario.BackendAway(3*time.Second), 200), failed),
			columnOf(steady(scenario.BackendGone), extraLoad, fromTenSeconds(p99)),
			columnOf(loneCall, failed, timeTaken),
		},
	},
	{
		heading: "Chain",
		legend: "A client calls through two services, and all three retry alike. Load is measured at the last server, over 30 s. " +
			`"On servers too" adds the server interceptor. A peer that retries at one hop only would add at most 200%.`,
		setups: usualSetups(oursOnServers),
		columns: []column{
			columnOf(atRate("Three hops at 50 calls a second, the last down", scenario.ThreeHops, 50), extraLoad),
			columnOf(quietChain, extraLoad),
			columnOf(atRate("Three hops at 50 calls a second, 30% fail at the last", scenario.Flaky.Behind(2), 50), failed),
		},
	},
	{
		heading: "Replicas",
		legend: `One client, and 30 s from the start of the fault. "xDS" is grpc-go's experimental outlier detection, every second, over least_request: ` +
			`"xDS 2" samples 2 replicas for each call, which is the default, and ejects for 5 s; "xDS 10" samples 10 and ejects for 30 s. ` +
			`"Share lost" is the part of its even share that the replica did not get. One address hides all three replicas, as a Kubernetes Service does; ` +
			"a peer then stays until the server ends its connection, as MaxConnectionAge does.",
		setups: append(setups(
			roundRobin(ours), roundRobin(builtIn), outliersOfTwo(builtIn),
			outliersOfTen(builtIn), outliersOfTen(tuned), outliersOfTen(throttled),
			outliersOfTen(middleware), outliersOfTen(failsafeBudget),
		), oursSteered),
		columns: []column{
			columnOf(replicated("One of two replicas fails", replicas.OneOfTwoFails), failed, p99),
			columnOf(oneHangs, failed),
			columnOf(replicated("One of three takes 500 ms", replicas.OneIsSlow), p95, p99),
			columnOf(replicated("One of three fails for 5 s", replicas.OneRecovers), failed, shareLost),
			columnOf(replicated("One address, pinned to a failing replica", replicas.PinnedFailing), failed),
			columnOf(pinnedHung, failed),
		},
	},
	{
		heading: "Lost connection",
		legend: "One client. Fast redial is the schedule of DialOptions. Peak load is the busiest 200 ms, as a multiple of the usual. " +
			"grpc jitters each redial, so a difference of up to a third in the restart's figures can be chance.",
		setups: setups(
			bare, ours, client.GrpcretryDialOptions(),
			middleware, middleware.WaitForReady(),
			builtIn, tuned, tuned.WaitForReady(), tuned.FastRedial(), tuned.WaitForReady().FastRedial(),
			failsafeBudget, failsafeBudget.WaitForReady(),
		),
		columns: []column{
			columnOf(steady(scenario.Restart), failed, p99, peakLoad),
			columnOf(steady(scenario.Gone), p99),
		},
	},
	{
		heading: "Slow tail",
		legend:  "One client. Answers take 5 to 10 ms, and a stall 500 ms. grpc-go and go-grpc-middleware do not hedge.",
		setups: setups(
			bare.As("no hedging"),
			fixed(client.Grpcretry(grpcretry.WithHedging(hedgeDelay))),
			fixed(client.FailsafeHedging(hedgeDelay, client.NoBudget)),
			fixed(client.FailsafeHedging(hedgeDelay, client.WithBudget)),
			adaptive(client.Grpcretry(grpcretry.WithAdaptiveHedging(hedgeQuantile))),
			adaptive(client.FailsafeAdaptiveHedging(hedgeQuantile, client.NoBudget)),
			adaptive(client.FailsafeAdaptiveHedging(hedgeQuantile, client.WithBudget)),
		),
		columns: []column{
			columnOf(steady(scenario.SlowTail), p99, extraLoad),
			columnOf(steady(scenario.Slowdown), extraLoad),
		},
	},
}

var (
	oursContender       = contender{label: "grpcretry"}
	middlewareContender = contender{label: middleware.Name, prefix: middleware.Name}
	failsafeContender   = contender{label: failsafeBudget.Name, prefix: failsafeBudget.Name}
)

var summary = headline{
	legend: fmt.Sprintf("Real gRPC in virtual time, at %d calls a second in all unless a row says otherwise, with 10 s deadlines. "+
		"Lower is better, and jitter moves figures between runs. Every client makes 3 attempts, with a backoff that doubles from 100 ms. "+
		"A longer one also rides out the proxy's 3 s, at a cost that the Proxy table shows. "+
		"Each peer has its best set-up for that row, of those in the tables below. "+
		`grpc-go is "plain" with no retryThrottling, "throttled" with gRFC A6's example (10 tokens, ratio 0.1), and "tuned" with 1,000 tokens and ratio 0.5. `+
		`"xDS" is outlier detection over least_request, with so many choices.`, rate),
	contenders: []contender{oursContender, middlewareContender, {"grpc-go's retry, best setting", builtIn.Name, "plain"}, failsafeContender},
	comparisons: []comparison{
		{flakyFleet, failed, oursAlone},
		{overloadedFleet, failed, oursAlone},
		{downFleet, extraLoad, oursAlone},
		{downQuietFleet, extraLoad, oursAlone},
		{burst, failed, oursAlone},
		{quota, failed, oursAlone},
		{backendAway, failed, oursAlone},
		{loneCall, timeTaken, oursAlone},
		{quietChain, extraLoad, oursOnServers},
		{oneHangs, failed, oursSteered},
		{pinnedHung, failed, oursSteered},
	},
}
