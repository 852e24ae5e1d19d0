package grpcretry_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestSucceedsOnTheThirdAttempt(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(down, fail(codes.ResourceExhausted)), noJitter)
		require.NoError(t, call(t.Context(), r))
		r.sawAt(0, 100*ms, 300*ms)
	})
}

func TestOtherCodesComeBackUntouched(t *testing.T) {
	for _, code := range []codes.Code{codes.InvalidArgument, codes.Unauthenticated, codes.Internal, codes.Canceled, codes.DeadlineExceeded, 99} {
		eachShape(t, func(t *testing.T, call shape) {
			r := newRig(t, steps(down, fail(code)))
			assertUntouched(t, call(t.Context(), r), code)
			r.saw(2)
		})
	}
}

func TestGivingUpKeepsTheServersStatus(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		failure := fail(codes.Unavailable, &errdetails.ErrorInfo{Reason: "MAINTENANCE"})
		r := newRig(t, always(failure), noJitter)
		err := call(t.Context(), r)

		assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		assert.ErrorIs(t, err, failure.Err)
		assert.True(t, proto.Equal(status.Convert(failure.Err).Proto(), status.Convert(err).Proto()))
		assert.Equal(t, 300*ms, r.elapsed(), "no wait after the last attempt")
		r.saw(3)
	})
}

func TestAttemptsHaveNoHiddenCap(t *testing.T) {
	runInSynctest(t, "until the deadline", func(t *testing.T) {
		r := newRig(t, always(down), grpcretry.WithMaxAttempts(math.MaxInt), grpcretry.WithBackoff(time.Second, time.Second), noJitter)
		assertGaveUp(t, r.call(grpcretry.WithCallTimeout(2000*time.Second)), grpcretry.ErrDeadlineTooNear, 2000, codes.Unavailable)
		r.saw(2000)
	})
}

func TestHeadersDoNotPreventARetry(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(step{Header: metadata.Pairs("request-id", "1"), Err: down.Err}))
		require.NoError(t, call(t.Context(), r))
		r.saw(2)
	})
}

func TestSizeLimitsAreAttemptedOnce(t *testing.T) {
	big := &testpb.Request{Payload: make([]byte, 1<<20)}
	for name, c := range map[string]struct {
		server []grpc.ServerOption
		call   []grpc.CallOption
	}{
		"server receives": {server: []grpc.ServerOption{grpc.MaxRecvMsgSize(100)}},
		"server sends":    {server: []grpc.ServerOption{grpc.MaxSendMsgSize(100)}},
		"client receives": {call: []grpc.CallOption{grpc.MaxCallRecvMsgSize(100)}},
		"client sends":    {call: []grpc.CallOption{grpc.MaxCallSendMsgSize(100)}},
		"even if listed":  {call: []grpc.CallOption{grpc.MaxCallRecvMsgSize(100), grpcretry.WithRetryCodes(codes.ResourceExhausted)}},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, testserver.Start(steps(), c.server...), interceptors()...)
			_, err := r.Unary(t.Context(), big, c.call...)
			assertUntouched(t, err, codes.ResourceExhausted)
			assert.Zero(t, r.elapsed())
			if name == "client sends" { // its headers may be withdrawn before they leave
				assert.LessOrEqual(t, r.Count(), 1)
				return
			}
			r.saw(1)
		})
	}
	runInSynctest(t, "a large request is retried", func(t *testing.T) {
		r := newRig(t, steps(down))
		resp, err := r.Unary(t.Context(), big)
		require.NoError(t, err)
		assert.Len(t, resp.GetPayload(), 1<<20)
		r.saw(2)
	})
}

func TestDeadlineTooNearForTheBackoff(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, always(down))
		assertGaveUp(t, call(within(t, 40*ms), r), grpcretry.ErrDeadlineTooNear, 1, codes.Unavailable)
		assert.Zero(t, r.elapsed())
		r.saw(1)
	})
}

func TestDeadlineInsideTheSecondAttempt(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(down, stall, down, stall))
		for _, err := range []error{call(within(t, time.Second), r), call(t.Context(), r, grpcretry.WithCallTimeout(time.Second))} {
			assertGaveUp(t, err, context.DeadlineExceeded, 2, codes.DeadlineExceeded)
			assert.ErrorIs(t, err, down.Err)
		}
		assert.Equal(t, 2*time.Second, r.elapsed())
		r.saw(4)
	})
}

func TestCancellationEndsAWait(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, always(down))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(10*ms, cancel)
		assertGaveUp(t, call(ctx, r), context.Canceled, 1, codes.Canceled)
		assert.Equal(t, 10*ms, r.elapsed())
		r.saw(1)
	})
}

func TestClosingTheConnectionEndsAWait(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, always(pushback("30000")))
		time.AfterFunc(10*ms, func() { _ = r.conn.Close() })
		assertGaveUp(t, call(t.Context(), r), grpcretry.ErrConnClosed, 1, codes.Canceled)
		assert.Equal(t, 10*ms, r.elapsed())
		r.saw(1)
	})
}

// lateContext is past its deadline, but its timer has yet to fire.
type lateContext struct {
	context.Context
	deadline time.Time
}

func (c lateContext) Deadline() (time.Time, bool) { return c.deadline, true }

func TestAnEndedContextSendsNothing(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps())
		finishes, option := onFinish()
		err := call(lateContext{t.Context(), time.Now()}, r, option)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Equal(t, []error{err}, finishes.all())
		r.saw(0)
	})
}

func TestTimeoutsGoByTheClock(t *testing.T) {
	// This makes certain what is otherwise a race: that the caller hears what the
	// handler made of its expired context.
	dial := below(func(invoke invocation, opts []grpc.CallOption) error {
		err := invoke(opts...)
		if status.Code(err) == codes.DeadlineExceeded {
			return status.Error(codes.Unknown, "query failed")
		}
		return err
	}, noJitter)
	runInSynctest(t, "an attempt is retried", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps(stall)), dial...)
		require.NoError(t, r.call(grpcretry.WithAttemptTimeout(time.Second)))
		r.sawAt(0, 1100*ms)
	})
	runInSynctest(t, "the last attempt", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(stall)), dial...)
		assertGaveUp(t, r.call(grpcretry.WithAttemptTimeout(time.Second)), grpcretry.ErrMaxAttempts, 3, codes.DeadlineExceeded)
		r.saw(3)
	})
	runInSynctest(t, "the caller's deadline", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(stall)), dial...)
		err := r.call(grpcretry.WithCallTimeout(time.Second), grpcretry.WithAttemptTimeout(time.Minute))
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		r.saw(1)
	})
}

func TestRetriesAreNumbered(t *testing.T) {
	const key = "grpc-previous-rpc-attempts"
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(down, down))
		md := metadata.Pairs(key, "7", "tenant", "a")
		require.NoError(t, call(metadata.NewOutgoingContext(t.Context(), md), r))
		r.saw(3)
		for i, want := range []string{"7", "1", "2"} {
			assert.Equal(t, []string{want}, r.Attempts()[i].Metadata[key])
			assert.Equal(t, []string{"a"}, r.Attempts()[i].Metadata["tenant"])
		}
		assert.Equal(t, []string{"7"}, md[key])
	})
}

func tagged(s step, tag string) step {
	s.Header, s.Trailer = metadata.Pairs("tag", tag), metadata.Pairs("tag", tag)
	return s
}

func TestOutputsShowTheDecidingAttempt(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(tagged(down, "first"), tagged(step{}, "second"), tagged(down, "third")), grpcretry.WithReconnectWait(0))
		var header, trailer metadata.MD
		var from peer.Peer
		finishes, option := onFinish()
		opts := []grpc.CallOption{grpc.Header(&header), &grpc.TrailerCallOption{TrailerAddr: &trailer}, grpc.Peer(&from), option}

		require.NoError(t, call(t.Context(), r, opts...))
		assert.Equal(t, []string{"second"}, header["tag"])
		assert.Equal(t, []string{"second"}, trailer["tag"])
		assert.NotNil(t, from.Addr)

		time.AfterFunc(10*ms, r.Stop)
		err := call(t.Context(), r, opts...)
		assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		assert.Empty(t, header, "the last attempt was never sent")
		assert.Empty(t, trailer)
		assert.Nil(t, from.Addr)
		assert.Equal(t, []error{nil, err}, finishes.all())
		r.saw(3)
	})
}

func TestTheCallersOptionSliceIsNotWritten(t *testing.T) {
	runInSynctest(t, "spare capacity", func(t *testing.T) {
		r := newRig(t, steps(down, step{}, down))
		opts := append(make([]grpc.CallOption, 0, 8), grpc.Trailer(new(metadata.MD)), noJitter)
		before := fmt.Sprint(opts[:8])
		require.NoError(t, r.conn.Invoke(t.Context(), unaryMethod, &testpb.Request{}, &testpb.Response{}, opts...))
		_, err := r.conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, uploadMethod, opts...)
		require.NoError(t, err)
		assert.Equal(t, before, fmt.Sprint(opts[:8]))
		r.saw(3)
	})
}

func TestDisable(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, always(pushback("10")), grpcretry.Disable(), grpcretry.WithHedging(ms))
		assertUntouched(t, call(t.Context(), r), codes.Unavailable)
		assert.Zero(t, r.elapsed())
		r.saw(1)
	})
}

func TestAFalseEOFFromAUnaryAttemptIsUnavailable(t *testing.T) {
	for _, eof := range []error{io.EOF, fmt.Errorf("max retries exhausted: failed after 2 attempts: %w", io.EOF)} {
		runInSynctest(t, eof.Error(), func(t *testing.T) {
			r := dialRig(t, testserver.Start(always(down)), below(func(invoke invocation, opts []grpc.CallOption) error {
				_ = invoke(opts...)
				return eof
			})...)
			err := r.call()
			assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
			assert.NotErrorIs(t, err, io.EOF)
			assertGaveUp(t, r.call(grpcretry.AtMostOnce(true)), grpcretry.ErrMaybeSent, 1, codes.Unavailable)
			r.saw(4)
		})
	}
}

func TestWithoutARealConnection(t *testing.T) {
	for name, cc := range map[string]*grpc.ClientConn{"nil": nil, "zero": {}} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, testserver.Start(always(down)))
			_, observer := observe()
			err := grpcretry.UnaryClientInterceptor(observer, grpcretry.WithHedging(ms))(t.Context(), unaryMethod, &testpb.Request{}, &testpb.Response{}, cc,
				func(ctx context.Context, method string, req, reply any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
					return r.conn.Invoke(ctx, method, req, reply)
				})
			assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
			r.saw(3)

			_, err = grpcretry.StreamClientInterceptor(observer)(t.Context(), &grpc.StreamDesc{}, cc, unaryMethod,
				func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
					return nil, down.Err
				})
			assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		})
	}
}
