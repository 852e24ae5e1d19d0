// Package client sets up grpcretry and its peers alike: three attempts, a backoff
// that doubles with 20% jitter, and retries for Unavailable and ResourceExhausted.
package client

import (
	"fmt"
	"slices"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// The defaults of grpcretry, which the peers are given.
const (
	Attempts = 3
	Backoff  = 100 * time.Millisecond

	maxBackoff = 5 * time.Second
	jitter     = 0.2
)

// Client is one way to retry.
type Client struct {
	Name string

	// Interceptors is nil if the client has none. It is a function because each
	// connection needs a budget of its own.
	Interceptors func() (grpc.UnaryClientInterceptor, grpc.StreamClientInterceptor)
	Options      []grpc.DialOption

	retryConfig string // the members of its service config, if any, and a comma
}

// DialOptions sets up one connection.
func (c Client) DialOptions() []grpc.DialOption {
	opts := slices.Clone(c.Options)
	if c.Interceptors != nil {
		unary, stream := c.Interceptors()
		opts = append(opts, grpc.WithUnaryInterceptor(unary), grpc.WithStreamInterceptor(stream))
	}
	return opts
}

// As renames the client.
func (c Client) As(name string) Client {
	c.Name = name
	return c
}

// WaitForReady makes calls wait for a connection until their deadline.
func (c Client) WaitForReady() Client {
	return c.with("WaitForReady", grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
}

// FastRedial gives a peer the redial schedule of [grpcretry.DialOptions].
func (c Client) FastRedial() Client {
	return c.with("fast redial", grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.2, Jitter: 0.2, MaxDelay: 10 * time.Second},
		MinConnectTimeout: 20 * time.Second,
	}))
}

// Balanced chooses a balancer, given as one entry of a loadBalancingConfig. The
// caller imports the balancer's package, so that other benchmarks do not pay for it.
func (c Client) Balanced(label, policy string) Client {
	// A later service config replaces an earlier one.
	return c.with(label, grpc.WithDefaultServiceConfig(`{`+c.retryConfig+`"loadBalancingConfig": [`+policy+`]}`))
}

func (c Client) with(label string, opt grpc.DialOption) Client {
	c.Name, c.Options = c.Name+", "+label, append(slices.Clone(c.Options), opt)
	return c
}

// Bare is a connection with no retry policy.
func Bare() Client { return Client{Name: "bare"} }

// Grpcretry installs the two interceptors.
func Grpcretry(opts ...grpcretry.Option) Client {
	return Client{Name: "grpcretry", Interceptors: func() (grpc.UnaryClientInterceptor, grpc.StreamClientInterceptor) {
		return grpcretry.UnaryClientInterceptor(opts...), grpcretry.StreamClientInterceptor(opts...)
	}}
}

// GrpcretryDialOptions is the one-line set-up.
func GrpcretryDialOptions() Client {
	return Client{Name: "grpcretry, DialOptions", Options: grpcretry.DialOptions()}
}

// Middleware is go-grpc-middleware, whose default codes are already the same. Its
// backoff function never sees the error, so it cannot follow pushback. Of streams,
// it takes only server streams.
func Middleware(initial time.Duration) Client {
	opts := []retry.CallOption{
		retry.WithMax(Attempts),
		retry.WithBackoff(retry.BackoffExponentialWithJitterBounded(initial, jitter, maxBackoff)),
	}
	return Client{Name: "go-grpc-middleware", Interceptors: func() (grpc.UnaryClientInterceptor, grpc.StreamClientInterceptor) {
		return retry.UnaryClientInterceptor(opts...), retry.StreamClientInterceptor(opts...)
	}}
}

// BuiltIn is grpc-go's own retry. Its jitter is fixed at 20%, and it takes
// pushback from the trailer only.
func BuiltIn(initial time.Duration) Client { return builtIn("grpc-go", initial, "null") }

// BuiltInTuned adds the deepest throttle that gRPC allows.
func BuiltInTuned(initial time.Duration) Client {
	return builtIn("grpc-go tuned", initial, `{"maxTokens": 1000, "tokenRatio": 0.5}`)
}

// BuiltInThrottled adds the throttle that gRFC A6 gives as its example.
func BuiltInThrottled(initial time.Duration) Client {
	return builtIn("grpc-go throttled", initial, `{"maxTokens": 10, "tokenRatio": 0.1}`)
}

func builtIn(name string, initial time.Duration, throttling string) Client {
	config := fmt.Sprintf(`
		"methodConfig": [{
			"name": [{"service": %q}],
			"retryPolicy": {
				"maxAttempts": %d,
				"initialBackoff": "%.9fs",
				"maxBackoff": "%.9fs",
				"backoffMultiplier": 2,
				"retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]
			}
		}],
		"retryThrottling": %s
	`, testpb.TestService_ServiceDesc.ServiceName, Attempts, initial.Seconds(), maxBackoff.Seconds(), throttling)
	return Client{Name: name, Options: []grpc.DialOption{grpc.WithDefaultServiceConfig("{" + config + "}")}, retryConfig: config + ","}
}
