package recipes

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
)

// A tokenCache is per-RPC credentials whose calls share one token, and one fetch of it.
type tokenCache struct {
	fetch func(context.Context) (string, error)

	lock    chan struct{} // not a mutex, so that a call can leave at its deadline
	token   string
	err     error
	fetched time.Time
}

func newTokenCache(fetch func(context.Context) (string, error)) *tokenCache {
	return &tokenCache{fetch: fetch, lock: make(chan struct{}, 1)}
}

// get fetches if there is no token, or if the one there is has reached maxAge.
// A failure stands for 100 ms, so that a crowd of calls does not queue up to repeat it.
func (c *tokenCache) get(ctx context.Context, maxAge time.Duration) (string, error) {
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	if c.err != nil {
		maxAge = 100 * time.Millisecond
	}
	if time.Since(c.fetched) >= maxAge {
		token, err := c.fetch(ctx)
		if ctx.Err() != nil { // which says nothing to other calls
			return "", ctx.Err()
		}
		c.token, c.err, c.fetched = token, err, time.Now()
	}
	return c.token, c.err
}

func (c *tokenCache) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	token, err := c.get(ctx, time.Hour)
	if grpcretry.IsRetryable(err) {
		return nil, status.Errorf(codes.Unavailable, "fetching a token: %v", err)
	}
	return map[string]string{"authorization": "Bearer " + token}, err
}

func (*tokenCache) RequireTransportSecurity() bool { return true }

// refresh replaces a token that is a second old or more. The next attempt reports any failure.
func (c *tokenCache) refresh(ctx context.Context) { _, _ = c.get(ctx, time.Second) }

func refreshOnce(tokens *tokenCache) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		err := invoke(ctx, method, req, reply, cc, opts...)
		if status.Code(err) == codes.Unauthenticated {
			tokens.refresh(ctx)
			err = invoke(ctx, method, req, reply, cc, opts...)
		}
		return err
	}
}
