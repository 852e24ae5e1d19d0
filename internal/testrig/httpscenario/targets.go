package httpscenario

import (
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
)

// Rate is the calls a second in all, and the size of a fleet, that the targets are for.
const Rate = 200

// Target is what a scenario may cost one client, and a fleet at a call a second each.
type Target struct {
	Scenario
	One, Fleet Limits

	// NeedsWait is true if it is met by waiting for the server, which Do does not do.
	NeedsWait bool
}

// Limits are shares of the measured calls.
type Limits struct{ Failed, ExtraLoad float64 }

// Check returns how the result goes beyond the limits, or nil.
func (l Limits) Check(r scenario.Result) error {
	if _, failed := r.Failed(); failed > l.Failed {
		return fmt.Errorf("%.1f%% of calls failed, over %.1f%%", 100*failed, 100*l.Failed)
	}
	if load := r.ExtraLoad(); load > l.ExtraLoad {
		return fmt.Errorf("extra load %.1f%%, over %.1f%%", 100*load, 100*l.ExtraLoad)
	}
	return nil
}

// For returns the limits for so many clients.
func (t Target) For(clients int) Limits {
	if clients == 1 {
		return t.One
	}
	return t.Fleet
}

var anyLoad = math.Inf(1)

// Targets are those of the interceptors. A gRPC server's own Unavailable is a 500
// here, since a 502 or 503 is also what a proxy with no backend says.
var Targets = []Target{
	{Scenario: over("30% of attempts get 500", scenario.Flaky, 500), One: Limits{0.035, 0.45}, Fleet: Limits{0.04, 0.45}},
	{Scenario: over("500 for 140 ms", scenario.Blip, 500), One: Limits{0, 0.1}, Fleet: Limits{0, 0.1}},
	{Scenario: outage, One: Limits{1, 0.03}, Fleet: Limits{1, 0.25}},
	{Scenario: outage.from10s(), One: Limits{1, 0.03}, Fleet: Limits{1, 0.08}},
	{Scenario: over("Twice capacity, 429", scenario.Overload, 429), One: Limits{0.72, 0.15}, Fleet: Limits{0.75, anyLoad}},
	{Scenario: over("Twice capacity, 503", scenario.Overload, 503), One: Limits{0.72, 0.15}, Fleet: Limits{0.75, anyLoad}},
	{Scenario: over("429 for 1 s, with Retry-After", scenario.Quota, 429), One: Limits{0, 0.34}, Fleet: Limits{0, 0.34}},
	{Scenario: Away("502 for 3 s", http.StatusBadGateway, 3*time.Second, 10*time.Second), One: noLoss, Fleet: noLoss, NeedsWait: true},
	{Scenario: Away("502 for 60 s", http.StatusBadGateway, time.Hour, time.Minute), One: Limits{1, 0.1}, Fleet: Limits{1, 0.25}},
	{Scenario: Away("Refused for 1.5 s", Refused, 1500*time.Millisecond, 10*time.Second), One: noLoss, Fleet: noLoss, NeedsWait: true},
}

var (
	outage = over("500 for 60 s", scenario.Outage, 500)
	noLoss = Limits{0, anyLoad}
)

func over(name string, s scenario.Scenario, status int) Scenario {
	s.Name = name
	return Scenario{Scenario: s, Status: status}
}

func (s Scenario) from10s() Scenario {
	s.Name, s.From = s.Name+", from 10 s in", 10*time.Second
	return s
}
