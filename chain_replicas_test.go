package grpcretry_test

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

// lostToABrokenLink calls three replicas, of which one cannot reach its own downstream,
// and returns how many calls fail. pause gives the time between calls.
func lostToABrokenLink(t *testing.T, calls int, pause func() time.Duration, server []grpc.ServerOption, dial ...grpc.DialOption) int {
	t.Helper()
	fleet := new(replicas.Fleet)
	t.Cleanup(fleet.Stop)
	var downstreams []*rig
	for range 3 {
		next := newRig(t, always(step{Delay: 5 * ms}))
		downstreams = append(downstreams, next)
		fleet.Servers = append(fleet.Servers, testserver.Start(always(testserver.ForwardTo(next)), server...))
	}
	downstreams[0].stop()
	conn, _, err := fleet.Dial(fleet.Addresses(), dial...)
	require.NoError(t, err)
	defer conn.Close() //nolint:errcheck // It fails only if already closed.
	conn.Connect()
	synctest.Wait()

	var running sync.WaitGroup
	var lost atomic.Int64
	for range calls {
		running.Go(func() {
			if scenario.Unary(t.Context(), testpb.NewTestServiceClient(conn)) != nil {
				lost.Add(1)
			}
		})
		time.Sleep(pause())
	}
	running.Wait()
	assert.Positive(t, fleet.Counts()[0], "attempts at the replica with the broken link")
	assert.Equal(t, calls-int(lost.Load()), downstreams[1].Count()+downstreams[2].Count(), "attempts further down")
	return int(lost.Load())
}

var balancers = map[string]grpc.DialOption{"round_robin": balancedBy("round_robin"), "steer": steer.DialOption()}

func TestAnotherReplicaSavesACallThatWasAlreadyRetried(t *testing.T) {
	for name, balancer := range balancers {
		runInSynctest(t, name, func(t *testing.T) {
			everyTwoSeconds := func() time.Duration { return 2 * time.Second }
			assert.Zero(t, lostToABrokenLink(t, 45, everyTwoSeconds, serverInterceptors, append(interceptors(), balancer)...))
		})
	}
}

// This test prints the table in docs/chains.md.
func TestCallsLostToABrokenLinkUnderLoad(t *testing.T) {
	skipUnlessSlowRun(t)
	const calls = 3000
	for _, rate := range []float64{0.5, 5, 50, 200} {
		lost := func(name string, server []grpc.ServerOption) (share float64) {
			synctest.Test(t, func(t *testing.T) {
				dice := rand.New(rand.NewPCG(1, 2))
				atRandom := func() time.Duration { return time.Duration(dice.ExpFloat64() / rate * float64(time.Second)) }
				share = float64(lostToABrokenLink(t, calls, atRandom, server, append(interceptors(), balancers[name])...)) / calls
			})
			return share
		}
		for _, name := range []string{"steer", "round_robin"} {
			with, without := lost(name, serverInterceptors), lost(name, nil)
			t.Logf("%v a second, %s: %.1f%% lost with the server interceptors, %.1f%% without", rate, name, 100*with, 100*without)
			assert.LessOrEqual(t, with, 1.25*without+0.015) // the last is chance, over so few calls
		}
	}
}
