package outages

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

func TestABlipFromRunToTable(t *testing.T) {
	blip := table{"Blip", "Legend.", setups(bare, ours), []column{columnOf(fleet(scenario.Blip, 2), failed, p95)}}
	all := play(t, blip)

	// 140 ms holds 28 of the 400 calls.
	assert.Regexp(t, `^## Blip

Legend.

\| Client \| Everything fails for 140 ms, 2 clients: calls failed / p95 \|
\|---\|--:\|
\| no retries \| 7.0% / 2 ms \|
\| grpcretry \| 0% / \d{2,3} ms \|

$`, blip.markdown(all))
}

func TestEachClientOfAFleetHasItsOwnBudget(t *testing.T) {
	// Each client makes one call in the fault, so only a shared budget could refuse a retry.
	outage := scenario.Outage
	outage.To /= 60
	one, many := atRate("", outage, 100), atRate("", outage.Fleet(100), 100)
	all := play(t, table{setups: setups(ours, throttled), columns: []column{columnOf(one, extraLoad), columnOf(many, extraLoad)}})
	for _, name := range []string{ours.Name, throttled.Name} {
		assert.InDelta(t, 2, all[readingOf(name, many, extraLoad)], 1e-9, name)
	}
	assert.Less(t, all[readingOf(throttled.Name, one, extraLoad)], 0.1)
}

func TestOnlyTheServerInterceptorStopsAChainMultiplying(t *testing.T) {
	all := play(t, table{setups: []setup{{Client: middleware}, oursOnServers}, columns: []column{columnOf(quietChain, extraLoad)}})
	assert.InDelta(t, 26, all[readingOf(middleware.Name, quietChain, extraLoad)], 1e-9)
	assert.LessOrEqual(t, all[readingOf(oursOnServers.Name, quietChain, extraLoad)], 2.0)
}

// A mistake in a peer's balancer config would flatter grpcretry.
func TestOutlierDetectionEjectsAFailingReplica(t *testing.T) {
	if testing.Short() {
		t.Skip("too slow for -short")
	}
	failing, peer := replicated("", replicas.OneOfTwoFails), outliersOfTen(builtIn)
	all := play(t, table{setups: setups(peer), columns: []column{columnOf(failing, failed, shareLost)}})
	assert.Less(t, all[readingOf(peer.Name, failing, failed)], 0.02)
	assert.Greater(t, all[readingOf(peer.Name, failing, shareLost)], 0.8)
}

func TestPeersGetTheirBestSetUpAndWeDoNot(t *testing.T) {
	all := results{
		readingOf(ours.Name, quietChain, failed):          0.1,
		readingOf(oursOnServers.Name, quietChain, failed): 0.2,
		readingOf(builtIn.Name, quietChain, failed):       0.5,
		readingOf(tuned.Name, quietChain, failed):         0.4,
		readingOf(patient.Name, quietChain, failed):       0,
		readingOf(builtIn.Name, quietChain, extraLoad):    0,

		readingOf(ours.Name, flakyFleet, failed):      0.0002,
		readingOf(builtIn.Name, flakyFleet, failed):   0.0281,
		readingOf(tuned.Name, flakyFleet, failed):     0.028,
		readingOf(throttled.Name, flakyFleet, failed): 0.2,

		readingOf(ours.Name, burst, failed):    0,
		readingOf(builtIn.Name, burst, failed): 1,
		readingOf(tuned.Name, burst, failed):   1,
	}
	contenders := []contender{oursContender, {"peer", builtIn.Name, "plain"}}
	chain := comparison{quietChain, failed, oursOnServers}

	text, err := headline{"Legend.", contenders, []comparison{chain, {flakyFleet, failed, oursAlone}, {burst, failed, oursAlone}}}.markdown(all)
	require.NoError(t, err)
	assert.Contains(t, text, quietChain.name+": calls failed | 1 | 20.0% (on servers too) | 40.0% (tuned) |\n")
	assert.Contains(t, text, "| 30% of attempts fail: calls failed | 200 | 0.02% | 2.8% (plain) |\n")
	assert.Contains(t, text, "| 1 | 0% | 100% (any) |\n")

	_, err = chain.best(all, middlewareContender)
	assert.ErrorContains(t, err, "no table has calls failed for go-grpc-middleware")
}

func TestTheTablesHoldAllThatTheHeadlineShows(t *testing.T) {
	all := results{}
	for _, table := range tables {
		for _, s := range table.setups {
			for _, col := range table.columns {
				for _, f := range col.figures {
					r := readingOf(s.Name, col.trial, f)
					require.NotContains(t, all, r, "two trials have one name")
					all[r] = 1
				}
			}
		}
	}
	_, err := summary.markdown(all)
	assert.NoError(t, err)
}
