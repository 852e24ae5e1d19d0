package replicas

import (
	"math"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/testserver"
)

// A Trouble is what goes wrong in a [Cell]. Unless it says otherwise, it affects
// a third of the replicas, and at least one.
type Trouble struct {
	Name string

	change   func(*visit) // alters what a replica does with an attempt
	early    bool         // change applies during the cell's lead too
	surge    float64      // the extra load, as a share of the cell's
	joins    bool         // the affected replicas are added when the lead is nearly over
	watches  int          // streams that each client keeps open from the start
	stops    bool         // the affected replicas are killed
	restarts bool         // every replica is killed and started again, one after another
}

// A visit is one attempt at one replica.
type visit struct {
	replica, replicas int
	usual             time.Duration // the cell's Work
	since             time.Duration // the end of the lead
	served            int           // attempts that each of the replica's workers has had
	luck              *rand.Rand    // the same for this attempt under every balancer

	// The replica waits for delay, and then fails with err or gives a worker the work.
	delay time.Duration
	err   error
	work  time.Duration
}

func affectedOf(replicas int) int { return max(1, replicas/3) }

func (v *visit) affected() bool { return v.replica < affectedOf(v.replicas) }

func (v *visit) chance(p float64) bool { return v.luck.Float64() < p }

// The troubles that tests name, and those of the grid.
var (
	Far         = Trouble{Name: "half are 60 ms farther away", change: far, early: true}
	Cold        = Trouble{Name: "cold ones are added", change: cold, early: true, joins: true}
	Pausing     = Trouble{Name: "each pauses for 300 ms in 10 s", change: pausing}
	FarAndFlaky = Trouble{Name: "half are far and near ones fail half", change: farAndFlaky, early: true}
	CacheMisses = Trouble{Name: "some refuse and the rest miss a cache", change: refusingBesideCacheMisses}
	Failing     = Trouble{Name: "some fail", change: failing(1, codes.Unavailable)}
	Stopped     = Trouble{Name: "some are stopped", stops: true}

	gridTroubles = []Trouble{
		Far, Cold, Pausing, FarAndFlaky, CacheMisses, Failing,
		{Name: "some fail half", change: flaky},
		{Name: "some refuse", change: refusing},
		{Name: "some refuse and the rest take 1 s", change: refusingBesideLongCalls},
		{Name: "some are ten times slower", change: slow},
		{Name: "some hang", change: hung},
		{Name: "heavy-tailed latency", change: heavyTailed},
		{Name: "two-humped latency", change: twoHumped},
		{Name: "long polls and watches", change: longPolls, joins: true, watches: 30},
		{Name: "a rolling restart", restarts: true},
		{Name: "twice the load", surge: 1},
	}
)

func far(v *visit) {
	if v.replica >= v.replicas/2 {
		v.delay = 60 * time.Millisecond
	}
}

// cold makes a replica ten times slower at first, until it has served some calls.
func cold(v *visit) {
	const warmAfter = 50
	if v.affected() && v.served < warmAfter {
		v.work += 9 * v.work * time.Duration(warmAfter-v.served) / warmAfter
	}
}

func pausing(v *visit) {
	const every, pause = 10 * time.Second, 300 * time.Millisecond
	stagger := every * time.Duration(v.replica) / time.Duration(v.replicas)
	v.delay = max(pause-(v.since+stagger)%every, 0)
}

func slow(v *visit) {
	if v.affected() {
		v.work *= 10
	}
}

func hung(v *visit) {
	if v.affected() {
		v.delay = Hang.Delay
	}
}

func failing(share float64, code codes.Code) func(*visit) {
	err := testserver.Fail(code).Err
	return func(v *visit) {
		if v.affected() && v.chance(share) {
			v.delay = Fail.Delay
			v.err = err
		}
	}
}

var flaky = failing(0.5, codes.Unavailable)

// refusing answers at once with a code that is neither retried nor held against the replica.
var refusing = failing(1, codes.NotFound)

func farAndFlaky(v *visit) {
	far(v)
	if v.since >= 0 {
		flaky(v)
	}
}

func refusingBesideCacheMisses(v *visit) {
	v.work = Answer.Delay
	if v.chance(0.5) {
		v.work = 2*v.usual - Answer.Delay
	}
	refusing(v)
}

func refusingBesideLongCalls(v *visit) {
	v.delay = time.Second
	refusing(v)
}

// heavyTailed draws from a Pareto distribution with the usual mean.
func heavyTailed(v *visit) {
	const shape = 1.5
	least := float64(v.usual) * (shape - 1) / shape
	v.work = min(time.Duration(least/math.Pow(1-v.luck.Float64(), 1/shape)), cellDeadline)
}

// twoHumped keeps the usual mean, but puts most of the work in a tenth of the calls.
func twoHumped(v *visit) {
	v.work /= 10
	if v.chance(0.1) {
		v.work *= 91
	}
}

// longPolls holds a fifth of the calls without a worker. They share the quick calls' method.
func longPolls(v *visit) {
	if v.chance(0.2) {
		v.delay = cellDeadline * 3 / 4
	}
}
