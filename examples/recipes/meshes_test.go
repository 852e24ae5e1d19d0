package recipes

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func reply(code codes.Code, text string, trailer ...string) testserver.Step {
	return testserver.Step{Err: status.Error(code, text), Trailer: metadata.Pairs(trailer...)}
}

// The replies are scripted after Envoy's source.
func TestEnvoy(t *testing.T) {
	const reset = "upstream connect error or disconnect/reset before headers. reset reason: "
	for name, refusal := range map[string]testserver.Step{
		"circuit breaker":                     reply(codes.Unavailable, reset+"overflow", "x-envoy-overloaded", "true"),
		"circuit breaker, headers suppressed": reply(codes.Unavailable, reset+"overflow"),
		"global limit":                        reply(codes.Unavailable, "", "x-envoy-ratelimited", "true"),
		"local limit":                         reply(codes.Unavailable, "local_rate_limited"),
		"local limit as ResourceExhausted":    reply(codes.ResourceExhausted, "local_rate_limited"),
	} {
		underLoads(t, name, func(t *testing.T, l load) {
			server := start(t, testserver.Always(refusal))
			r := l.connect(t, server, grpcretry.DialOptions(behindEnvoy())...).run(healthy, get)
			assert.Equal(t, result{calls: server.Count(), failed: server.Count()}, r)
		})
	}
	for name, g := range map[string]gap{"no backend": noBackend, "refused": {new(reply(codes.Unavailable, reset+"remote connection failure"))}} {
		underLoads(t, "a restart is still ridden out, "+name, func(t *testing.T, l load) {
			server := g.start(t, healthy, 3*time.Second)
			r := l.connect(t, server, grpcretry.DialOptions(behindEnvoy())...).run(10*time.Second, get)
			assert.Zero(t, r.failed)
			assert.Less(t, attemptsPerCall(t, server, r), 2.5, "each quiet client looks for the backend by itself")
		})
	}
}

// The replies are scripted after Linkerd's source.
func TestLinkerd(t *testing.T) {
	const text = "logical service 10.0.0.1:80: service in fail-fast"
	failFast := reply(codes.DeadlineExceeded, text, "l5d-proxy-error", text)
	underLoads(t, "a restart", func(t *testing.T, l load) {
		server := gap{&failFast}.start(t, healthy, 5*time.Second)
		r := l.connect(t, server, behindLinkerd()...).run(12*time.Second, get)
		assert.Zero(t, r.failed)
		assert.Less(t, attemptsPerCall(t, server, r), 4.0)
	})
	underLoads(t, "the budget holds in a long outage", func(t *testing.T, l load) {
		server := gap{&failFast}.start(t, 0, time.Hour)
		f := l.connect(t, server, behindLinkerd()...)
		first := f.run(20*time.Second, get)
		attemptsPerCall(t, server, first)
		before := server.Count()
		later := f.run(20*time.Second, get)
		assert.Less(t, float64(server.Count()-before)/float64(later.calls), 2.0)
	})
	assert.Equal(t, 1, failing(t, failFast, "/a.B/C", grpcretry.DialOptions()...))
	assert.Equal(t, 8, failing(t, failFast, "/a.B/C", behindLinkerd()...))
	timeout := reply(codes.DeadlineExceeded, "response timed out", "l5d-proxy-error", "response timed out")
	assert.Equal(t, 1, failing(t, timeout, "/a.B/C", behindLinkerd()...))
}
