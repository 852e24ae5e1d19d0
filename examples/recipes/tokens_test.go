package recipes

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// overPipes lets a token travel without TLS.
type overPipes struct{ *tokenCache }

func (overPipes) RequireTransportSecurity() bool { return false }

// withTokens gives each client a cache of its own. A fetch takes 20 ms.
func (l load) withTokens(t *testing.T, server *testserver.Server, issue func() (string, error)) (f fleet, fetches *atomic.Int64) {
	t.Helper()
	f, fetches = fleet{rate: l.rate}, new(atomic.Int64)
	for range l.clients {
		tokens := newTokenCache(func(ctx context.Context) (string, error) {
			fetches.Add(1)
			_ = testserver.Sleep(ctx, 20*time.Millisecond)
			return issue()
		})
		opts := []grpc.DialOption{grpc.WithPerRPCCredentials(overPipes{tokens}), grpc.WithChainUnaryInterceptor(refreshOnce(tokens))}
		f.clients = append(f.clients, connect(t, server, append(opts, grpcretry.DialOptions()...)...))
	}
	return f, fetches
}

func accepting(t *testing.T, valid func() (string, error)) *testserver.Server {
	t.Helper()
	return start(t, func(a testserver.Attempt) testserver.Step {
		step := testserver.Step{Delay: 50 * time.Millisecond}
		if token, _ := valid(); a.Metadata["authorization"][0] != "Bearer "+token {
			step.Err = status.Error(codes.Unauthenticated, "bad token")
		}
		return step
	})
}

func always(token string) func() (string, error) { return func() (string, error) { return token, nil } }

func TestRefreshOnce(t *testing.T) {
	underLoads(t, "a revoked token", func(t *testing.T, l load) {
		revoked := time.Now().Add(4 * time.Second)
		current := func() (string, error) {
			if time.Now().Before(revoked) {
				return "old", nil
			}
			return "new", nil
		}
		server := accepting(t, current)
		f, fetches := l.withTokens(t, server, current)
		r := f.run(10*time.Second, get)
		assert.Zero(t, r.failed)
		assert.EqualValues(t, 2*l.clients, fetches.Load())
		assert.InDelta(t, r.calls+l.clients, server.Count(), float64(l.rate)/10)
	})
	underLoads(t, "no token will do", func(t *testing.T, l load) {
		server := accepting(t, always("good"))
		f, fetches := l.withTokens(t, server, always("bad"))
		r := f.run(10*time.Second, get)
		assert.Equal(t, r.calls, r.failed)
		assert.Equal(t, 2*r.calls, server.Count())
		assert.LessOrEqual(t, fetches.Load(), int64(11*l.clients))
	})
}

func TestTokenEndpointDown(t *testing.T) {
	downFor := func(d time.Duration, err error) func() (string, error) {
		back := time.Now().Add(d)
		return func() (string, error) {
			if time.Now().Before(back) {
				return "", err
			}
			return "good", nil
		}
	}
	overloaded := &grpcretry.UpstreamError{Code: http.StatusServiceUnavailable}
	underLoads(t, "a blip", func(t *testing.T, l load) {
		server := accepting(t, always("good"))
		f, _ := l.withTokens(t, server, downFor(120*time.Millisecond, overloaded))
		r := f.run(healthy, get)
		assert.Zero(t, r.failed)
		assert.Equal(t, r.calls, server.Count())
	})
	underLoads(t, "an outage", func(t *testing.T, l load) {
		server := accepting(t, always("good"))
		f, fetches := l.withTokens(t, server, downFor(time.Hour, overloaded))
		r := f.run(10*time.Second, func(ctx context.Context, c pb.TestServiceClient) error {
			err := get(ctx, c)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			return err
		})
		assert.Less(t, r.slowest, time.Second)
		assert.LessOrEqual(t, fetches.Load(), int64(min(100*l.clients, 3*r.calls)))
		assert.Zero(t, server.Count())
	})
	synctest.Test(t, func(t *testing.T) {
		server := accepting(t, always("good"))
		f, fetches := load{1, 1}.withTokens(t, server, downFor(time.Hour, errors.New("invalid client secret")))
		assert.Equal(t, codes.Unauthenticated, status.Code(get(t.Context(), f.clients[0])))
		assert.EqualValues(t, 1, fetches.Load())
		assert.Zero(t, server.Count())
	})
}
