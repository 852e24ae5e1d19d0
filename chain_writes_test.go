package grpcretry_test

// These tests count how often a write runs when its handler fails and the caller would retry.

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// posting makes a POST, and returns an error for anything but a whole 200.
func posting(site *siteRig) func(context.Context) error {
	return func(ctx context.Context) error {
		return errorOf(fetch(site.client, newRequest(ctx, http.MethodPost, strings.NewReader("order"))))
	}
}

// errorOf drops any Retry-After, as most callers' code does.
func errorOf(got siteOutcome) error {
	if got.err == nil && got.code != http.StatusOK {
		return &grpcretry.UpstreamError{Code: got.code}
	}
	return got.err
}

var (
	brokenBody   = reply(http.StatusOK, "half", "Content-Length", "100")
	neverAnswers = func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() }
)

func TestAPostThatMayHaveRunIsNotRepeated(t *testing.T) {
	for failure, answer := range map[string]http.HandlerFunc{
		"the client's timeout": neverAnswers, "a broken body": brokenBody, "a lost connection": hangUp, "a 500": reply500,
	} {
		for name, handle := range handlings {
			eachHandlerShape(t, failure+", "+name, func(t *testing.T, call shape) {
				site := newSite(t, false, play(answer))
				site.client.Timeout = time.Second
				edge, _ := hop(t, func(ctx context.Context) error { return handle(posting(site)(ctx)) })
				require.Error(t, call(t.Context(), edge))
				site.saw(1)
			})
		}
	}
	eachHandlerShape(t, "it is still running", func(t *testing.T, call shape) {
		site := newSite(t, false, play(neverAnswers))
		edge, _ := hop(t, func(ctx context.Context) error {
			go func() { assert.Error(t, posting(site)(ctx)) }()
			time.Sleep(ms)
			return down.Err
		})
		require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrPushback)
		site.saw(1)
	})
	eachHandlerShape(t, "it was made on another context", func(t *testing.T, call shape) {
		site := newSite(t, false, play(hangUp))
		edge, _ := hop(t, func(context.Context) error { return posting(site)(t.Context()) })
		require.Error(t, call(t.Context(), edge))
		site.saw(1)
	})
	eachHandlerShape(t, "a second one is refused", func(t *testing.T, call shape) {
		site := newSite(t, false, play(reply200, reply(429, "")), grpcretry.Disable())
		edge, _ := hop(t, func(ctx context.Context) error { return errors.Join(posting(site)(ctx), posting(site)(ctx), down.Err) })
		require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrPushback)
		site.saw(2)
	})
}

func TestAWriteThatNeverRanIsLeftToTheCaller(t *testing.T) {
	once := grpcretry.WithMaxAttempts(1)
	eachHandlerShape(t, "a POST that got 429", func(t *testing.T, call shape) {
		site := newSite(t, false, play(reply(429, "", "Retry-After", "5")), once)
		edge, _ := hop(t, posting(site))
		require.NoError(t, call(t.Context(), edge))
		site.sawAt(0, 5*time.Second)
	})
	eachHandlerShape(t, "a POST that was never sent", func(t *testing.T, call shape) {
		site := newSite(t, false, nil, once)
		site.stopFor(50 * ms)
		edge, _ := hop(t, posting(site))
		require.NoError(t, call(t.Context(), edge))
		site.sawAt(100 * ms)
	})
	eachHandlerShape(t, "an AtMostOnce call that was never sent", func(t *testing.T, call shape) {
		last := newRig(t, steps(), atMostOnce, once)
		last.stop()
		edge, m := hop(t, func(ctx context.Context) error { return call(ctx, last) })
		require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrMaxAttempts)
		assert.EqualValues(t, 3, m.calls.Load())
		last.saw(0)
	})
}

func TestAWriteThatFailsBeforeItIsSentGetsNoPushback(t *testing.T) {
	eachHandlerShape(t, "though its error is terminal", func(t *testing.T, call shape) {
		last := dialRig(t, testserver.Start(steps()), append(interceptors(atMostOnce), grpc.WithPerRPCCredentials(noToken{}))...)
		_, got := replyOf(t, call, func(ctx context.Context) error { return handlings["flattened"](call(ctx, last)) })
		assert.Empty(t, got)
		last.saw(0)
	})
}

type noToken struct{}

func (noToken) RequireTransportSecurity() bool { return false }
func (noToken) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return nil, errors.New("no token")
}

func TestARequestThatIsSafeToRepeatIsNoWrite(t *testing.T) {
	for method, key := range map[string][]string{http.MethodPut: nil, http.MethodPost: {"order-1"}} {
		eachHandlerShape(t, method, func(t *testing.T, call shape) {
			site := newSite(t, false, nil)
			edge, _ := hop(t, func(ctx context.Context) error {
				req := newRequest(ctx, method, strings.NewReader("order"))
				req.Header["Idempotency-Key"] = key
				assert.Equal(t, gotOK, fetch(site.client, req))
				return down.Err
			})
			require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrMaxAttempts)
			site.saw(3)
		})
	}
}

func TestAWriteIsNotRepeatedWhateverElseTheReplySays(t *testing.T) {
	for name, failure := range map[string]func(context.Context, *rig) error{
		"RetryAfter": func(context.Context, *rig) error { return &grpcretry.UpstreamError{Code: 429, RetryAfter: time.Second} },
		"RetryInfo":  func(context.Context, *rig) error { return retryInfo(time.Second).Err },
		"its own trailer": func(ctx context.Context, _ *rig) error {
			return errors.Join(grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "10")), down.Err)
		},
		"a forwarded trailer": func(ctx context.Context, other *rig) error { return forwarding(other)(ctx) },
	} {
		for caller, dial := range map[string][]grpc.DialOption{"this package": interceptors(), "grpc's own retry": {builtInRetry}} {
			eachHandlerShape(t, name+", "+caller, func(t *testing.T, call shape) {
				last, other := newRig(t, steps(), atMostOnce), dialRig(t, testserver.Start(always(pushback("10"))))
				edge, _ := hop(t, func(ctx context.Context) error {
					assert.NoError(t, calling(last)(ctx))
					return failure(ctx, other)
				}, dial...)
				require.Error(t, call(t.Context(), edge))
				last.saw(1)
			})
		}
	}
}

func TestAWriteIsNotRepeatedFromTwoHopsUp(t *testing.T) {
	writer := func(t *testing.T, last *rig) *rig {
		client, _ := hop(t, func(ctx context.Context) error {
			return cmp.Or(calling(last, atMostOnce)(ctx), grpcretry.ErrRateLimited)
		})
		return client
	}
	eachHandlerShape(t, "through a service that makes every error Unavailable", func(t *testing.T, call shape) {
		last := newRig(t, steps())
		next := writer(t, last)
		edge, _ := hop(t, func(ctx context.Context) error { return handlings["flattened"](call(ctx, next)) })
		require.ErrorIs(t, call(t.Context(), edge), grpcretry.ErrPushback)
		last.saw(1)
	})
	runInSynctest(t, "through a service that lacks the interceptors", func(t *testing.T) {
		last := newRig(t, steps())
		edge := newRig(t, always(testserver.ForwardTo(writer(t, last))))
		assertUntouched(t, edge.call(), codes.Unknown)
		last.saw(1)
	})
}
