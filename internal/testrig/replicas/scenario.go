package replicas

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const (
	// Healthy is how long a scenario runs before its fault.
	Healthy = scenario.Healthy
	// Measured is how long it runs from the start of the fault.
	Measured = 30 * time.Second
)

// What a replica does with an attempt.
var (
	Answer = testserver.Step{Delay: 2 * time.Millisecond}
	Fail   = testserver.Step{Delay: Answer.Delay, Err: testserver.Fail(codes.Unavailable).Err}
	Hang   = testserver.Step{Delay: time.Hour}
	Crawl  = testserver.Step{Delay: 500 * time.Millisecond}
)

// A Scenario is one kind of trouble. Copy one and change its fields for a variation.
type Scenario struct {
	Name     string
	Replicas int
	Sick     int // how many have the fault, from replica 0 on

	Fault  testserver.Step
	Spared float64       // the share of attempts that a sick replica answers even so
	For    time.Duration // how long the fault lasts; zero is for good

	Pinned   bool // the client has only the [Virtual] address
	HalfOpen bool // see [Fleet.HalfOpen]
}

// The scenarios.
var (
	OneOfTwoFails   = Scenario{Name: "One of two fails at once", Replicas: 2, Sick: 1, Fault: Fail}
	OneOfThreeFails = Scenario{Name: "One of three fails at once", Replicas: 3, Sick: 1, Fault: Fail}
	OneHangs        = Scenario{Name: "One of three hangs", Replicas: 3, Sick: 1, Fault: Hang}
	OneIsSlow       = Scenario{Name: "One of three takes 500 ms", Replicas: 3, Sick: 1, Fault: Crawl}
	OneRecovers     = Scenario{Name: "One of three fails for 5 s", Replicas: 3, Sick: 1, Fault: Fail, For: 5 * time.Second}
	PinnedFailing   = Scenario{Name: "One address, pinned to a failing replica", Replicas: 3, Sick: 1, Fault: Fail, Pinned: true}
	PinnedHung      = Scenario{Name: "One address, pinned to a hung replica", Replicas: 3, Sick: 1, Fault: Hang, Pinned: true}
	PinnedHalfOpen  = Scenario{Name: "One address, a half-open connection", Replicas: 3, Pinned: true, HalfOpen: true}
	AllFlaky        = Scenario{Name: "All three fail 30% of attempts", Replicas: 3, Sick: 3, Fault: Fail, Spared: 0.7}
	AllBlip         = Scenario{Name: "All three fail for 140 ms", Replicas: 3, Sick: 3, Fault: Fail, For: 140 * time.Millisecond}
	AllDown         = Scenario{Name: "All three are down", Replicas: 3, Sick: 3, Fault: Fail}
)

// Call is the record of one call.
type Call = scenario.Call

// Result covers what began at or after the start of the fault.
type Result struct {
	scenario.Calls
	Attempts []int // by replica
	Dials    int
}

// Run makes rate calls a second, in an open loop, and waits for them all. The
// options choose the client's balancer and interceptors.
func (s Scenario) Run(rate int, opts ...grpc.DialOption) (result Result, err error) {
	fault := time.Now().Add(Healthy)
	fleet := Start(s.Replicas, s.script(fault))
	defer fleet.Stop()
	addresses := fleet.Addresses()
	if s.Pinned {
		addresses = []string{Virtual}
	}
	conn, _, err := fleet.Dial(addresses, opts...)
	if err != nil {
		return result, err
	}
	defer conn.Close() //nolint:errcheck // It fails only if already closed.
	if s.HalfOpen {
		defer time.AfterFunc(Healthy, fleet.HalfOpen).Stop()
	}

	client := testpb.NewTestServiceClient(conn)
	calls := Load(rate, Healthy+Measured, func(ctx context.Context, _ int) error {
		_, err := client.Unary(ctx, &testpb.Request{})
		return err
	})
	return fleet.result(calls.StartingFrom(Healthy), fault), nil
}

// result adds to the calls what the replicas have seen since the fault began.
func (f *Fleet) result(calls scenario.Calls, fault time.Time) Result {
	result := Result{Calls: calls, Dials: len(slices.DeleteFunc(f.Dials(), fault.After))}
	for _, server := range f.Servers {
		result.Attempts = append(result.Attempts, len(slices.DeleteFunc(server.Arrivals(), fault.After)))
	}
	return result
}

func (s Scenario) script(fault time.Time) func(int, testserver.Attempt) testserver.Step {
	return func(replica int, a testserver.Attempt) testserver.Step {
		since := a.At.Sub(fault)
		if replica >= s.Sick || since < 0 || s.For > 0 && since >= s.For || Draw(replica, a) < s.Spared {
			return Answer
		}
		return s.Fault
	}
}

// Draw returns a number from 0 to 1 that looks random, and is fixed for each attempt.
func Draw(replica int, a testserver.Attempt) float64 {
	return rand.New(rand.NewPCG(uint64(replica), uint64(a.Number))).Float64()
}

// Load starts rate calls a second for d, each with a 10 s deadline, and waits for them all.
func Load(rate int, d time.Duration, call func(ctx context.Context, i int) error) scenario.Calls {
	return scenario.Load{Rate: rate, For: d}.Run(time.Now(), call)
}

// Share returns a replica's attempts as a part of an even share of the calls.
func (r Result) Share(replica int) float64 {
	return float64(r.Attempts[replica]*len(r.Attempts)) / float64(len(r.Calls))
}

// ExtraLoad returns the attempts beyond one per call, as a share of the calls.
func (r Result) ExtraLoad() float64 {
	total := 0
	for _, count := range r.Attempts {
		total += count
	}
	return float64(total)/float64(len(r.Calls)) - 1
}
