package cost

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/bench/internal/client"
)

// noWait is a backoff that is over before anyone can wait for it. Some peers refuse zero.
const noWait = 10 * time.Nanosecond

const (
	small  = 16
	medium = 16 << 10
	large  = 1 << 20
)

var (
	bare           = client.Bare()
	ours           = client.Grpcretry()
	middleware     = client.Middleware(client.Backoff)
	builtIn        = client.BuiltIn(client.Backoff)
	failsafe       = client.Failsafe(client.Backoff, client.NoBudget)
	failsafeBudget = client.Failsafe(client.Backoff, client.WithBudget)
)

// An operation is what gets timed. It reuses its messages, so each goroutine needs its own.
type operation func() error

// A workload prepares an operation on a link.
type workload func(link) (operation, error)

// A link is what a workload calls through.
type link struct {
	grpc.ClientConnInterface
	ctx  context.Context
	opts []grpc.CallOption
}

// A benchCase is one workload, for each client that supports it and for a bare connection.
type benchCase struct {
	name     string
	clients  []client.Client
	work     workload
	fault    fault
	deadline bool
	parallel bool
	perCall  map[string]grpc.CallOption // by client name
}

func runCases(b *testing.B, cases []benchCase) {
	for _, bc := range cases {
		clients := slices.Concat([]client.Client{bare}, bc.clients)
		for _, c := range clients {
			if len(c.Options) == 0 { // dial options do nothing without grpc
				b.Run(name(bc.name, "stub", c.Name), func(b *testing.B) { bc.run(b, c, (&server{fault: bc.fault}).stub(b, c)) })
			}
		}
		for _, c := range clients {
			b.Run(name(bc.name, "bufconn", c.Name), func(b *testing.B) {
				bc.run(b, c, (&server{fault: bc.fault}).dial(b, c.DialOptions()...))
			})
		}
	}
}

func name(benchCase, via, client string) string {
	return "case=" + benchCase + "/via=" + via + "/client=" + client
}

func (bc benchCase) run(b *testing.B, c client.Client, conn grpc.ClientConnInterface) {
	l := link{conn, context.Background(), []grpc.CallOption{grpc.StaticMethod()}} // as generated code passes it
	if opt, ok := bc.perCall[c.Name]; ok {
		l.opts = append(l.opts, opt)
	}
	if bc.deadline {
		l.ctx = withDeadline(b)
	}
	prepare := func() operation {
		op, err := bc.work(l)
		require.NoError(b, err)
		op = bc.expect(c, op)
		require.NoError(b, op()) // also connects, and fills pools
		return op
	}
	if bc.parallel {
		measureParallel(b, prepare)
	} else {
		measure(b, prepare())
	}
}

func withDeadline(b *testing.B) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	b.Cleanup(cancel)
	return ctx
}

var errFaultMissed = errors.New("the call did not fail as the server was told to")

// expect makes op fail unless the case's fault has its effect.
func (bc benchCase) expect(c client.Client, op operation) operation {
	switch {
	case bc.fault == terminal:
		return func() error {
			if status.Code(op()) != codes.InvalidArgument {
				return errFaultMissed
			}
			return nil
		}
	case bc.fault == failedOnce && c.Name == bare.Name:
		_ = op() // the failure that the others retry
	case bc.fault == flaky && c.Name == bare.Name: // the baseline makes the same two attempts
		return func() error {
			if op() == nil {
				return errFaultMissed
			}
			return op()
		}
	}
	return op
}

func measure(b *testing.B, op operation) {
	defer countAllocations(b)()
	for b.Loop() {
		if err := op(); err != nil {
			b.Fatal(err)
		}
	}
}

func measureParallel(b *testing.B, prepare func() operation) {
	ops := make(chan operation, runtime.GOMAXPROCS(0))
	for range cap(ops) {
		ops <- prepare()
	}
	defer countAllocations(b)()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for op := <-ops; pb.Next(); {
			if err := op(); err != nil {
				b.Error(err)
				return
			}
		}
	})
	b.StopTimer()
}

// countAllocations adds mallocs/op, because allocs/op is rounded down: the
// difference of two could be off by one, and 0.9 a message would read as none.
func countAllocations(b *testing.B) (report func()) {
	b.ReportAllocs()
	before := memStats().Mallocs
	return func() { b.ReportMetric(float64(memStats().Mallocs-before)/float64(b.N), "mallocs/op") }
}

func memStats() (stats runtime.MemStats) {
	runtime.ReadMemStats(&stats)
	return stats
}
