package grpcretry_test

// These tests have another interceptor below the retries, which runs once per attempt.

import (
	"context"
	"fmt"
	"io"
	"slices"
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
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// An invocation is the rest of a unary attempt.
type invocation = func(...grpc.CallOption) error

// below returns the retry interceptors with a unary one under them.
func below(intercept func(invocation, []grpc.CallOption) error, opts ...grpcretry.Option) []grpc.DialOption {
	return append(interceptors(opts...), grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return intercept(func(opts ...grpc.CallOption) error { return invoke(ctx, method, req, reply, cc, opts...) }, opts)
		}))
}

type watchedStream struct {
	grpc.ClientStream
	before func(m any) error
}

func (s watchedStream) SendMsg(m any) error {
	if err := s.before(m); err != nil {
		return err
	}
	return s.ClientStream.SendMsg(m)
}

// beforeSend returns the retry interceptors with one under them that sees each message sent.
func beforeSend(before func(m any) error) []grpc.DialOption {
	return append(interceptors(), grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, cc, method, opts...)
			return watchedStream{stream, before}, err
		}))
}

func TestLowerInterceptorsCannotHarmOtherCalls(t *testing.T) {
	runInSynctest(t, "by filtering options in place", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps()), below(func(invoke invocation, opts []grpc.CallOption) error {
			return invoke(slices.Delete(opts, 0, 1)...)
		})...)
		for range 20 {
			require.NoError(t, r.call())
		}
		r.saw(20)
	})
	runInSynctest(t, "by invoking after they have returned", func(t *testing.T) {
		var refresh func() error
		cached := dialRig(t, testserver.Start(always(tagged(step{}, "cached"))), below(func(invoke invocation, opts []grpc.CallOption) error {
			refresh = func() error { return invoke(opts...) }
			return nil
		})...)
		other := newRig(t, steps(), atMostOnce, grpcretry.WithBackoff(ms, ms))
		other.stop()
		for range 20 {
			require.NoError(t, cached.call())
			require.NoError(t, refresh())
			require.ErrorIs(t, other.call(), grpcretry.ErrMaxAttempts)

			var trailer metadata.MD
			require.NoError(t, cached.call())
			time.AfterFunc(0, func() { assert.NoError(t, refresh()) })
			require.Error(t, other.call(grpc.Trailer(&trailer), grpcretry.WithoutBudget()))
			require.Empty(t, trailer)
		}
		cached.saw(40)
	})
}

func TestACacheHitDoesNotEndAnOutage(t *testing.T) {
	runInSynctest(t, "since no server answered", func(t *testing.T) {
		hit := false
		r := dialRig(t, testserver.Start(steps()), below(func(invoke invocation, opts []grpc.CallOption) error {
			if hit {
				return nil
			}
			return invoke(opts...)
		})...)
		require.NoError(t, r.call())
		r.stop()
		for _, hit = range []bool{false, true, false} {
			assert.Equal(t, hit, r.call() == nil)
		}
		assert.Less(t, r.elapsed(), 8*time.Second)
		r.saw(1)
	})
}

func TestALowerErrorThatWrapsEOFIsItsOwn(t *testing.T) {
	own := fmt.Errorf("reading the token: %w", io.EOF)
	runInSynctest(t, "unary", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps()), below(func(invocation, []grpc.CallOption) error { return own })...)
		assert.Same(t, own, r.call())
		r.saw(0)
	})
	runInSynctest(t, "stream", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps()), beforeSend(func(any) error { return own })...)
		assert.Same(t, own, r.upload().Send(&testpb.Request{}))
		r.saw(1)
	})
}

func TestAFailedReplayIsNeverHalfClosed(t *testing.T) {
	runInSynctest(t, "a lower interceptor refuses a message", func(t *testing.T) {
		refusal, sends := status.Error(codes.PermissionDenied, "no"), 0
		r := dialRig(t, testserver.Start(steps(downAfter(99))), beforeSend(func(any) error {
			time.Sleep(ms)
			if sends++; sends == 5 {
				return refusal
			}
			return nil
		})...)
		stream := r.upload()
		require.NoError(t, sendAll(stream, 3, 1, 0))
		_, err := stream.CloseAndRecv()
		require.ErrorIs(t, err, refusal)
		r.saw(2)
		assert.False(t, r.Attempts()[1].HalfClosed)
	})
}

// legacyRequest has the shape of a gogo message.
type legacyRequest struct {
	ID int64 `protobuf:"varint,1,opt,name=id,proto3"`
}

func (r *legacyRequest) Reset()       { *r = legacyRequest{} }
func (*legacyRequest) String() string { return "" }
func (*legacyRequest) ProtoMessage()  {}

func TestReplayShowsLowerInterceptorsRealMessages(t *testing.T) {
	for name, req := range map[string]any{"generated": &testpb.Request{Id: 1}, "nil": (*testpb.Request)(nil), "legacy": &legacyRequest{ID: 1}} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, testserver.Start(steps(downAfter(99))), beforeSend(func(m any) error {
				assert.IsType(t, req, m)
				return nil
			})...)
			stream := r.open(uploadMethod)
			require.NoError(t, stream.SendMsg(req))
			require.NoError(t, stream.CloseSend())
			require.NoError(t, stream.RecvMsg(&testpb.Response{}))
			r.saw(2)
			assert.Equal(t, idsOf(r.Attempts()[0].Requests), idsOf(r.Attempts()[1].Requests))
		})
	}
}

func TestALowerSendsErrorComesBeforeTheDecision(t *testing.T) {
	aborted := fail(codes.Aborted).Err
	for name, c := range map[string]struct {
		opt      grpcretry.Option
		attempts int
	}{
		"listed":     {grpcretry.WithRetryCodes(codes.Unavailable, codes.Aborted), 2},
		"not listed": {noJitter, 1},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			sends := 0
			r := dialRig(t, testserver.Start(steps()), beforeSend(func(any) error {
				if sends++; sends == 1 {
					return aborted
				}
				return nil
			})...)
			stream := r.bidi(c.opt)
			synctest.Wait()
			if err := stream.Send(&testpb.Request{Last: 1}); c.attempts == 1 {
				assert.Same(t, aborted, err)
			} else {
				require.NoError(t, err)
				require.NoError(t, assertReceives(t, stream, upTo(1)))
			}
			r.saw(c.attempts)
		})
	}
}
