package grpcretry_test

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const (
	ms = time.Millisecond

	service      = "/grpcretry.test.v1.TestService/"
	unaryMethod  = testpb.TestService_Unary_FullMethodName
	uploadMethod = testpb.TestService_ClientStream_FullMethodName
)

type (
	step    = testserver.Step
	options = []grpcretry.Option
)

var (
	steps  = testserver.Steps
	always = testserver.Always
	fail   = testserver.Fail

	down     = fail(codes.Unavailable)
	stall    = step{Delay: 24 * time.Hour}
	noJitter = grpcretry.WithJitter(0)
)

func downAfter(n int) step { return step{Err: down.Err, After: n} }

func pushback(values ...string) step {
	return step{Err: down.Err, Trailer: metadata.MD{"grpc-retry-pushback-ms": values}}
}

// runInSynctest runs a subtest in virtual time. It fails if a goroutine is left behind.
func runInSynctest(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func interceptors(opts ...grpcretry.Option) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor(opts...)),
		grpc.WithStreamInterceptor(grpcretry.StreamClientInterceptor(opts...)),
	}
}

// A rig is a scripted server and a client of it.
type rig struct {
	testpb.TestServiceClient
	*testserver.Server
	t     *testing.T
	conn  *grpc.ClientConn
	start time.Time
}

func newRig(t *testing.T, script testserver.Script, opts ...grpcretry.Option) *rig {
	t.Helper()
	return dialRig(t, testserver.Start(script), interceptors(opts...)...)
}

func dialRig(t *testing.T, server *testserver.Server, opts ...grpc.DialOption) *rig {
	t.Helper()
	conn, err := server.Dial(opts...)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = conn.Close()
		server.Stop()
	})
	return &rig{testpb.NewTestServiceClient(conn), server, t, conn, time.Now()}
}

func (r *rig) call(opts ...grpc.CallOption) error {
	return shapes["unary"](r.t.Context(), r, opts...)
}

func (r *rig) elapsed() time.Duration { return time.Since(r.start) }

// saw asserts how many attempts reached the server.
func (r *rig) saw(attempts int) {
	r.t.Helper()
	synctest.Wait()
	require.Equal(r.t, attempts, r.Count(), "attempts at the server")
}

// sawAt asserts when each attempt reached the server.
func (r *rig) sawAt(times ...time.Duration) {
	r.t.Helper()
	synctest.Wait()
	var got []time.Duration
	for _, a := range r.Attempts() {
		got = append(got, a.At.Sub(r.start))
	}
	assert.Equal(r.t, times, got, "arrival of each attempt")
}

// A shape makes one whole call, with one request and one response.
type shape = scenario.Shape

var shapes = map[string]shape{
	"unary": scenario.Unary,
	"server stream": func(ctx context.Context, c testpb.TestServiceClient, opts ...grpc.CallOption) error {
		stream, err := c.ServerStream(ctx, &testpb.Request{Last: 1}, opts...)
		if err == nil {
			_, err = drain(stream)
		}
		return err
	},
	"client stream": func(ctx context.Context, c testpb.TestServiceClient, opts ...grpc.CallOption) error {
		stream, err := c.ClientStream(ctx, opts...)
		if err == nil {
			_ = stream.Send(&testpb.Request{Id: 1}) // Recv has the outcome
			_, err = stream.CloseAndRecv()
		}
		return err
	},
	"bidi": func(ctx context.Context, c testpb.TestServiceClient, opts ...grpc.CallOption) error {
		stream, err := c.Bidi(ctx, opts...)
		if err == nil {
			_ = stream.Send(&testpb.Request{Id: 1})
			_ = stream.CloseSend()
			_, err = drain(stream)
		}
		return err
	},
}

func eachShape(t *testing.T, test func(*testing.T, shape)) {
	t.Helper()
	for name, call := range shapes {
		runInSynctest(t, name, func(t *testing.T) { test(t, call) })
	}
}

type receiver interface {
	Recv() (*testpb.Response, error)
}

// drain returns the ids received, and nil for a clean end.
func drain(stream receiver) (ids []int64, err error) {
	for {
		resp, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return ids, nil
		}
		if err != nil {
			return ids, err
		}
		ids = append(ids, resp.GetId())
	}
}

func upTo(n int) (ids []int64) {
	for id := range int64(n) {
		ids = append(ids, id+1)
	}
	return ids
}

func idsOf(requests []*testpb.Request) (ids []int64) {
	for _, req := range requests {
		ids = append(ids, req.GetId())
	}
	return ids
}

func within(t *testing.T, d time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func assertGaveUp(t *testing.T, err, reason error, attempts int, code codes.Code) {
	t.Helper()
	var gaveUp *grpcretry.Error
	require.ErrorAs(t, err, &gaveUp)
	require.ErrorIs(t, gaveUp.Reason, reason)
	assert.Equal(t, attempts, gaveUp.Attempts)
	assert.Equal(t, code, status.Code(err))
}

func assertUntouched(t *testing.T, err error, code codes.Code) {
	t.Helper()
	assert.Equal(t, code, status.Code(err), "%v", err)
	assert.IsType(t, down.Err, err) //nolint:testifylint // A wrapper is what must not be there.
}

func assertBetween(t *testing.T, got, low, high time.Duration) {
	t.Helper()
	assert.True(t, low <= got && got <= high, "got %v, want %v to %v", got, low, high)
}

// A journal collects values from any goroutine.
type journal[T any] struct {
	mu     sync.Mutex
	values []T
}

func (j *journal[T]) add(value T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.values = append(j.values, value)
}

func (j *journal[T]) all() []T {
	synctest.Wait()
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.values)
}

func observe() (*journal[grpcretry.Event], grpcretry.Option) {
	events := new(journal[grpcretry.Event])
	return events, grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) { events.add(e) })
}

func kinds(events []grpcretry.Event) (names []string) {
	for _, e := range events {
		names = append(names, e.Kind.String())
	}
	return names
}

func onFinish() (*journal[error], grpc.CallOption) {
	finishes := new(journal[error])
	return finishes, grpc.OnFinish(finishes.add)
}

// repeats returns how often to repeat a random trial: n times in CI, and a fifth as often at a desk.
func repeats(n int) int {
	if os.Getenv("CI") == "" {
		return n / 5
	}
	return n
}

// skipIfFixed is for controls, which show a defect of grpc-go's. Its cure is no failure.
func skipIfFixed(t *testing.T, reproduced bool) {
	t.Helper()
	if !reproduced {
		t.Skip("this grpc-go lacks the defect, so its workaround may be due to go")
	}
}
