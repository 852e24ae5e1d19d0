package outages

import (
	"fmt"
	"time"

	"google.golang.org/grpc"
	_ "google.golang.org/grpc/balancer/leastrequest"
	_ "google.golang.org/grpc/xds" // registers outlier detection

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
	"github.com/grpcretry/grpcretry/steer"
)

const (
	hedgeDelay    = 15 * time.Millisecond
	hedgeQuantile = 0.95
	// slowBackoff makes three attempts span more than 3 s, whatever the jitter.
	slowBackoff = 1500 * time.Millisecond
)

var (
	bare           = client.Bare().As("no retries")
	ours           = client.Grpcretry()
	middleware     = client.Middleware(client.Backoff)
	builtIn        = client.BuiltIn(client.Backoff)
	tuned          = client.BuiltInTuned(client.Backoff)
	throttled      = client.BuiltInThrottled(client.Backoff)
	failsafeBudget = client.Failsafe(client.Backoff, client.WithBudget)

	// Its name keeps it out of the headline, where all have the same schedule.
	patient = client.BuiltIn(slowBackoff).As(fmt.Sprintf("%v backoff in grpc-go", slowBackoff))

	oursAlone   = setup{Client: ours}
	oursSteered = setup{Client: ours.Balanced("steer", fmt.Sprintf(`{%q: {}}`, steer.Name))}
	// The test server handles every call as a stream.
	oursOnServers = setup{ours.As("grpcretry, on servers too"), []grpc.ServerOption{grpc.StreamInterceptor(grpcretry.StreamServerInterceptor())}}
)

func setups(clients ...client.Client) (all []setup) {
	for _, c := range clients {
		all = append(all, setup{Client: c})
	}
	return all
}

// usualSetups leaves out WaitForReady and redialling, which matter only once a connection is lost.
func usualSetups(more ...setup) []setup {
	return append(setups(bare, ours, middleware, builtIn, tuned, throttled, failsafeBudget), more...)
}

func roundRobin(c client.Client) client.Client {
	return c.Balanced("round_robin", `{"round_robin": {}}`)
}

// outlierDetection ejects a replica that fails half its calls within a second. Of the
// rest it samples so many, and picks the least busy: grpc's default is 2, and its limit 10.
func outlierDetection(c client.Client, label string, choices int, ejection time.Duration) client.Client {
	return c.Balanced(label, fmt.Sprintf(`{"outlier_detection_experimental": {
		"interval": "1s",
		"baseEjectionTime": "%.0fs",
		"maxEjectionPercent": 50,
		"failurePercentageEjection": {"threshold": 50, "enforcementPercentage": 100, "minimumHosts": 2, "requestVolume": 5},
		"childPolicy": [{"least_request_experimental": {"choiceCount": %d}}]
	}}`, ejection.Seconds(), choices))
}

func outliersOfTwo(c client.Client) client.Client {
	return outlierDetection(c, "xDS 2", 2, 5*time.Second)
}

func outliersOfTen(c client.Client) client.Client {
	return outlierDetection(c, "xDS 10", 10, 30*time.Second)
}

func fixed(c client.Client) client.Client {
	return c.As(fmt.Sprintf("%s, after %d ms", c.Name, hedgeDelay.Milliseconds()))
}

func adaptive(c client.Client) client.Client {
	return c.As(fmt.Sprintf("%s, at quantile %v", c.Name, hedgeQuantile))
}
