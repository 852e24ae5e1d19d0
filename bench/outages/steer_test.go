package outages

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSteerLosesThirtyTimesFewerCallsToAHangThanOutlierDetection(t *testing.T) {
	if testing.Short() {
		t.Skip("too slow for -short")
	}
	peer := outliersOfTwo(builtIn)
	all := play(t, table{setups: append(setups(peer), oursSteered), columns: []column{columnOf(oneHangs, failed)}})
	ours, theirs := all[readingOf(oursSteered.Name, oneHangs, failed)], all[readingOf(peer.Name, oneHangs, failed)]
	t.Logf("steer lost %s of calls, and outlier detection over least_request %s", percent(ours), percent(theirs))
	assert.Less(t, 30*ours, theirs)
}
