package interop

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

func interceptors(opts ...grpcretry.Option) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor(opts...)),
		grpc.WithStreamInterceptor(grpcretry.StreamClientInterceptor(opts...)),
	}
}

// A client is a connection that records its attempts from below grpcretry, so
// that no count rests on the word of the code under test.
type client struct {
	*grpc.ClientConn
	link link

	mu       sync.Mutex
	started  int
	failures []error
}

func dial(t *testing.T, addr string, opts ...grpc.DialOption) *client {
	t.Helper()
	c := new(client)
	var err error
	c.ClientConn, err = grpc.NewClient("passthrough:///"+addr, slices.Concat(opts, []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(c.link.dial),
		grpc.WithChainUnaryInterceptor(c.unary),
		grpc.WithChainStreamInterceptor(c.stream),
	})...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

func (c *client) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoker(ctx, method, req, reply, cc, c.record(opts)...)
}

func (c *client) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return streamer(ctx, desc, cc, method, c.record(opts)...)
}

func (c *client) record(opts []grpc.CallOption) []grpc.CallOption {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started++
	return append(slices.Clip(opts), grpc.OnFinish(func(err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if err != nil {
			c.failures = append(c.failures, err)
		}
	}))
}

func (c *client) attempts() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.started
}

// failed returns the errors of the attempts that have failed, in order.
func (c *client) failed() []error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.failures)
}

// bounded turns a hang into a failure.
func bounded(t *testing.T) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// receive passes each response to more, until that returns false or the stream
// ends. A clean end is nil.
func receive[Resp any](stream interface{ Recv() (*Resp, error) }, more func(*Resp) bool) error {
	for {
		resp, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil || !more(resp) {
			return err
		}
	}
}

// A shape makes one call of TestService and returns its one response.
type shape func(context.Context, *client, *testpb.Request, ...grpc.CallOption) (*testpb.Response, error)

func unary(ctx context.Context, c *client, req *testpb.Request, opts ...grpc.CallOption) (*testpb.Response, error) {
	return testpb.NewTestServiceClient(c).Unary(ctx, req, opts...)
}

func serverStream(ctx context.Context, c *client, req *testpb.Request, opts ...grpc.CallOption) (last *testpb.Response, err error) {
	stream, err := testpb.NewTestServiceClient(c).ServerStream(ctx, req, opts...)
	if err != nil {
		return nil, err
	}
	err = receive(stream, func(resp *testpb.Response) bool {
		last = resp
		return true
	})
	return last, err
}

func eachShape(t *testing.T, test func(*testing.T, shape)) {
	t.Helper()
	t.Run("unary", func(t *testing.T) { test(t, unary) })
	t.Run("server stream", func(t *testing.T) { test(t, serverStream) })
}

func oneTo(n int64) (ids []int64) {
	for id := range n {
		ids = append(ids, id+1)
	}
	return ids
}

func assertStatus(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	assert.Equal(t, code, status.Code(err), "%v", err)
	assert.Contains(t, status.Convert(err).Message(), text)
}

// assertOnlyAttempt asserts that err is the untouched failure of c's one attempt.
func assertOnlyAttempt(t *testing.T, c *client, err error) {
	t.Helper()
	assert.Equal(t, 1, c.attempts())
	assert.Equal(t, []error{err}, c.failed())
}

// onFirstRetry runs act before the call is first retried or resumed.
func onFirstRetry(act func()) grpcretry.Option {
	var once sync.Once
	return grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
		if e.Kind == grpcretry.EventRetry || e.Kind == grpcretry.EventResume {
			once.Do(act)
		}
	})
}

// onFirstWait runs act before the call's first wait for that cause. The call
// waits for its observer, so a server can take its time to come back.
func onFirstWait(cause grpcretry.Cause, act func()) grpcretry.Option {
	var once sync.Once
	return grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
		if e.Cause == cause {
			once.Do(act)
		}
	})
}
