package grpcretry_test

// These tests have lower interceptors that make RPCs of their own with the options
// that they were given.

import (
	"context"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// An opening is the rest of a stream attempt, on a connection of the interceptor's choice.
type opening = func(*grpc.ClientConn, ...grpc.CallOption) (grpc.ClientStream, error)

// belowStreams returns the retry interceptors with a stream one under them.
func belowStreams(intercept func(opening, *grpc.ClientConn, []grpc.CallOption) (grpc.ClientStream, error), opts ...grpcretry.Option) []grpc.DialOption {
	return append(interceptors(opts...), grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			return intercept(func(cc *grpc.ClientConn, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				return open(ctx, desc, cc, method, opts...)
			}, cc, opts)
		}))
}

func TestABackgroundRefreshReachesNoOtherCall(t *testing.T) {
	for name, cached := range map[string]error{"a cached answer": nil, "a cached failure": fail(codes.NotFound).Err} {
		runInSynctest(t, name, func(t *testing.T) {
			var refreshes sync.WaitGroup
			cache := dialRig(t, testserver.Start(always(after(ms, pushback("-1")))), below(func(invoke invocation, opts []grpc.CallOption) error {
				refreshes.Go(func() { assert.Error(t, invoke(opts...)) })
				return cached
			})...)
			other := dialRig(t, testserver.Start(failsFirstAttempts), below(func(invoke invocation, opts []grpc.CallOption) error {
				defer refreshes.Wait()
				return invoke(opts...)
			})...)
			for range 20 {
				require.ErrorIs(t, cache.call(), cached)
				require.NoError(t, other.call())
			}
			cache.saw(20)
			other.saw(40)
		})
	}
}

type addressless struct{ net.Conn }

func (addressless) RemoteAddr() net.Addr { return nil }
func (addressless) LocalAddr() net.Addr  { return nil }

func TestAtMostOnceOnAConnectionWithNoAddress(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		server := testserver.Start(steps(down))
		r := dialRig(t, server, append(interceptors(atMostOnce), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := server.DialContext(ctx, address)
			return addressless{conn}, err
		}))...)
		require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrMaybeSent)
		r.stopFor(1500 * ms)
		require.NoError(t, call(t.Context(), r), "it still waits out a restart")
		r.saw(2)
	})
}

func TestAtMostOnceBesideASideCallThatIsNeverSent(t *testing.T) {
	type sideCall = func(...grpc.CallOption)
	for name, intercept := range map[string]func(sideCall, invocation, []grpc.CallOption) error{
		"before": func(side sideCall, invoke invocation, opts []grpc.CallOption) error {
			side(opts...)
			return invoke(opts...)
		},
		"after": func(side sideCall, invoke invocation, opts []grpc.CallOption) error {
			defer side(opts...)
			return invoke(opts...)
		},
		"which alone gets the options": func(side sideCall, invoke invocation, opts []grpc.CallOption) error {
			side(opts...)
			return invoke()
		},
	} {
		for kind, dial := range map[string][]grpc.DialOption{"bare": nil, "retried": interceptors()} {
			runInSynctest(t, name+", "+kind, func(t *testing.T) {
				audit := dialRig(t, testserver.Start(steps()), dial...)
				audit.stop()
				side := func(opts ...grpc.CallOption) { assert.Error(t, audit.call(opts...)) }
				r := dialRig(t, testserver.Start(always(down)), below(func(invoke invocation, opts []grpc.CallOption) error {
					return intercept(side, invoke, opts)
				}, atMostOnce)...)
				require.ErrorIs(t, r.call(), grpcretry.ErrMaybeSent)
				r.saw(1)
			})
		}
	}
	runInSynctest(t, "a stream that is opened and used below", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(down)), belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(cc, opts...)
			require.NoError(t, err)
			return nil, stream.RecvMsg(&testpb.Response{})
		}, atMostOnce)...)
		require.ErrorIs(t, shapes["bidi"](t.Context(), r), grpcretry.ErrMaybeSent)
		r.saw(1)
	})
}

func TestAnotherRPCsEndIsNotTheStreams(t *testing.T) {
	runInSynctest(t, "an open that fails over to a backup", func(t *testing.T) {
		backup := dialRig(t, testserver.Start(always(step{Delay: time.Second})))
		r := dialRig(t, testserver.Start(steps()), belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
			_, err := open(cc, opts...)
			require.Error(t, err)
			return open(backup.conn, opts...)
		})...)
		r.stop()
		for _, name := range []string{"server stream", "client stream", "bidi"} {
			finishes, option := onFinish()
			require.NoError(t, shapes[name](t.Context(), r, option))
			assert.Equal(t, []error{nil}, finishes.all())
		}
		backup.saw(3)

		finishes, option := onFinish()
		_, err := r.Bidi(within(t, ms), option)
		require.NoError(t, err)
		time.Sleep(2 * ms)
		require.Len(t, finishes.all(), 1, "one that is never read still finishes")
		assert.Equal(t, codes.DeadlineExceeded, status.Code(finishes.all()[0]))
	})
	runInSynctest(t, "a mirror that fails later", func(t *testing.T) {
		mirror := dialRig(t, testserver.Start(always(after(ms, pushback("-1")))))
		r := dialRig(t, testserver.Start(steps(after(time.Second, down))), belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
			copied, err := open(mirror.conn, opts...)
			require.NoError(t, err)
			go func() { assert.Error(t, copied.RecvMsg(&testpb.Response{})) }()
			return open(cc, opts...)
		})...)
		stream := r.list(2)
		time.Sleep(10 * ms)
		synctest.Wait()
		assert.False(t, r.Attempts()[0].Abandoned)
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		r.saw(2)
	})
}

func TestTwoRetryInterceptorsDoNotWaitForAWrongAddress(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := dialRig(t, testserver.Start(steps()), append(interceptors(), grpcretry.DialOptions(noJitter)...)...)
		r.stop()
		for range 2 {
			require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrMaxAttempts)
		}
		assert.Equal(t, 600*ms, r.elapsed())
		r.saw(0)
	})
}
