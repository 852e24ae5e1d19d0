package grpcretry_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
)

func TestClassify(t *testing.T) {
	upstream := func(code int, err error) error { return &grpcretry.UpstreamError{Code: code, Err: err} }
	exhausted := func(text string) error { return status.Error(codes.ResourceExhausted, text) }
	dial := func(errno error) error { return &net.OpError{Op: "dial", Err: os.NewSyscallError("connect", errno)} }

	for want, errs := range map[grpcretry.Class][]error{
		grpcretry.Stop: {
			context.Canceled, context.DeadlineExceeded, fail(codes.Canceled).Err, fail(codes.DeadlineExceeded).Err,
			errors.Join(down.Err, context.Canceled), upstream(503, context.DeadlineExceeded),
			&grpcretry.Error{Reason: context.Canceled, Last: down.Err},
		},
		grpcretry.Retryable: {
			down.Err, exhausted("quota exceeded"), status.Error(codes.Unavailable, "larger than life"),
			grpcretry.ErrRateLimited, upstream(400, grpcretry.ErrRateLimited),
			upstream(429, nil), upstream(500, nil), upstream(504, fail(codes.NotFound).Err),
			driver.ErrBadConn, dial(syscall.ECONNREFUSED), dial(syscall.ECONNRESET), dial(syscall.EPIPE),
		},
		grpcretry.Terminal: {
			errors.New("other"), io.EOF, dial(syscall.EACCES), (*grpcretry.UpstreamError)(nil), (*grpcretry.Error)(nil),
			&grpcretry.Error{Reason: grpcretry.ErrMaxAttempts, Last: grpcretry.ErrRateLimited},
			upstream(400, nil), upstream(401, down.Err), upstream(499, nil), upstream(505, nil),
			fail(codes.InvalidArgument).Err, fail(codes.Unauthenticated).Err, fail(codes.Aborted).Err, fail(99).Err,
			errors.Join(fail(codes.Internal).Err, driver.ErrBadConn),
			exhausted("grpc: received message larger than max (5 vs. 4)"),
			exhausted("grpc: message too large (5000000000 bytes)"),
			exhausted("gRPC message exceeds maximum size 4: 5"),
			exhausted("CLIENT: Sent message Larger Than max (5 vs. 4)"),
			exhausted("received metadata size exceeds hard limit (5 vs. 4)"),
			exhausted("message size 5 exceeds sendMaxBytes 4"),
			exhausted("read enveloped message: exceeded 4 byte http.MaxBytesReader limit"),
			exhausted("Error decompressing: size limit, of 4 bytes, exceeded while decompressing message"),
			exhausted("Sending message exceeds the maximum configured message size."),
		},
	} {
		for _, err := range errs {
			assert.Equal(t, want, grpcretry.Classify(err), "%v", err)
			assert.Equal(t, want, grpcretry.Classify(fmt.Errorf("larger than: %w", err)), "wrapped %v", err)
			assert.Equal(t, want == grpcretry.Retryable, grpcretry.IsRetryable(err), "%v", err)
		}
	}
	assert.Equal(t, grpcretry.Terminal, grpcretry.Classify(nil))
	assert.Equal(t, "Terminal Retryable Stop 7", fmt.Sprint(grpcretry.Terminal, grpcretry.Retryable, grpcretry.Stop, grpcretry.Class(7)))
}

func TestWithRetryCodes(t *testing.T) {
	listed := grpcretry.WithRetryCodes(codes.Aborted, codes.DeadlineExceeded, codes.Canceled)
	eachShape(t, func(t *testing.T, call shape) {
		r := newRig(t, steps(fail(codes.Aborted), fail(codes.DeadlineExceeded), fail(codes.Canceled), down, stall), listed, grpcretry.WithMaxAttempts(9))
		assertUntouched(t, call(t.Context(), r), codes.Unavailable)
		r.saw(4)

		assertUntouched(t, call(within(t, time.Second), r), codes.DeadlineExceeded)
		require.NoError(t, r.conn.Close())
		assertUntouched(t, call(t.Context(), r), codes.Canceled)
		r.saw(5)
	})
}

func TestWithClassifier(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		var asked journal[grpcretry.Attempt]
		r := newRig(t, steps(tagged(fail(codes.NotFound), "again"), down, stall), grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
			asked.add(a)
			if status.Code(a.Err) == codes.Unavailable {
				return grpcretry.Terminal
			}
			return grpcretry.Retryable
		}))
		assertUntouched(t, call(t.Context(), r), codes.Unavailable)
		got := asked.all()
		require.Len(t, got, 2)
		assert.Equal(t, r.Attempts()[0].Method, got[0].Method)
		assert.Equal(t, []string{"again"}, got[0].Trailer["tag"])
		assert.Equal(t, 2, got[1].Number)

		assertUntouched(t, call(within(t, time.Second), r), codes.DeadlineExceeded)
		r.saw(3)
	})
}

func TestAttemptsShowTheirHeaderAndPeer(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		var asked journal[grpcretry.Attempt]
		events, observer := observe()
		r := newRig(t, steps(tagged(down, "first")), observer, grpcretry.WithReconnectWait(0), grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
			asked.add(a)
			return grpcretry.Retryable
		}))
		time.AfterFunc(10*ms, r.Stop)
		require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrMaxAttempts)
		sent, unsent := asked.all()[0], asked.all()[1]
		assert.Equal(t, []string{"first"}, sent.Header["tag"])
		assert.Equal(t, "bufconn", sent.Peer.String())
		assert.Equal(t, sent, events.all()[0].Attempt)
		assert.Nil(t, unsent.Header)
		assert.Nil(t, unsent.Peer)
		r.saw(1)
	})
}
