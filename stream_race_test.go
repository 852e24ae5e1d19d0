package grpcretry_test

// These tests widen the moments in which two goroutines meet on a stream.

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// A slowSender's SendMsg takes a second to return.
type slowSender struct{ grpc.ClientStream }

func (s slowSender) SendMsg(m any) error {
	defer time.Sleep(time.Second)
	return s.ClientStream.SendMsg(m)
}

func withSlowSends(opts ...grpcretry.Option) []grpc.DialOption {
	return belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := open(cc, opts...)
		return slowSender{stream}, err
	}, opts...)
}

// withLateOnFinish delays the retry interceptor's OnFinish by a second.
func withLateOnFinish() []grpc.DialOption {
	return belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
		return open(cc, append([]grpc.CallOption{grpc.OnFinish(func(error) { time.Sleep(time.Second) })}, opts...)...)
	})
}

func TestARetryWaitsForOthersOnTheStream(t *testing.T) {
	runInSynctest(t, "a send that is about to commit it", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps(swallowThenFail(1))), withSlowSends(grpcretry.WithReplayLimit(0))...)
		stream := r.bidi()
		go func() { _ = stream.Send(&testpb.Request{Id: 1}) }()
		_, err := stream.Recv()
		assert.Equal(t, down.Err.Error(), err.Error())
		r.saw(1)
	})
	runInSynctest(t, "a Header that is finishing the RPC", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps(pushback("-1"))), withLateOnFinish()...)
		stream := r.bidi()
		go func() { _, _ = stream.Header() }()
		time.Sleep(ms)
		require.ErrorIs(t, assertReceives(t, stream, nil), grpcretry.ErrPushback)
		r.saw(1)
	})
}

func TestOutputsAreFilledThoughOnFinishIsLate(t *testing.T) {
	runInSynctest(t, "after a cancellation", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(stall)), withLateOnFinish()...)
		var from peer.Peer
		stream, err := r.Bidi(within(t, ms), grpc.Peer(&from))
		require.NoError(t, err)
		time.Sleep(2 * ms)
		require.Error(t, assertReceives(t, stream, nil))
		assert.NotNil(t, from.Addr)
		time.Sleep(time.Second)
		r.saw(1)
	})
}

// A revivable stands in for grpc-go's stream with its headers lost. Its send fails,
// and a receive then succeeds unless Context has ended grpc's own retry.
type revivable struct {
	grpc.ClientStream
	committed atomic.Bool
}

func (s *revivable) Context() context.Context {
	s.committed.Store(true)
	return s.ClientStream.Context()
}

func (*revivable) SendMsg(any) error {
	time.Sleep(10 * ms)
	return io.EOF
}

func (s *revivable) RecvMsg(any) error {
	if time.Sleep(time.Second); s.committed.Load() {
		return down.Err
	}
	return nil
}

func TestNoOrderOfSendAndReceiveRevivesAStream(t *testing.T) {
	for name, at := range map[string]struct{ send, receive time.Duration }{
		"receive first":           {ms, 0},
		"receive during the send": {0, ms},
		"receive after the send":  {0, 20 * ms},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, testserver.Start(always(stall)), belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
				stream, err := open(cc, opts...)
				return &revivable{ClientStream: stream}, err
			}, grpcretry.WithMaxAttempts(1))...)
			stream := r.upload()
			time.AfterFunc(at.send, func() { assert.Equal(t, io.EOF, stream.Send(&testpb.Request{})) })
			time.Sleep(at.receive)
			require.ErrorIs(t, stream.RecvMsg(&testpb.Response{}), down.Err)
			r.saw(1)
		})
	}
}

// A nonReentrant stream stands for one with a mutex over its methods.
type nonReentrant struct {
	grpc.ClientStream
	t    *testing.T
	busy atomic.Bool
}

func (s *nonReentrant) enter() (leave func()) {
	assert.False(s.t, s.busy.Swap(true), "a method was called from inside another")
	return func() { s.busy.Store(false) }
}

func (s *nonReentrant) SendMsg(m any) error {
	defer s.enter()()
	return s.ClientStream.SendMsg(m)
}

func (s *nonReentrant) RecvMsg(m any) error {
	defer s.enter()()
	return s.ClientStream.RecvMsg(m)
}

func (s *nonReentrant) Trailer() metadata.MD {
	defer s.enter()()
	return s.ClientStream.Trailer()
}

func TestALowerStreamIsNotEnteredTwice(t *testing.T) {
	guarded := func(t *testing.T) []grpc.DialOption {
		return belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(cc, opts...)
			return &nonReentrant{ClientStream: stream, t: t}, err
		})
	}
	runInSynctest(t, "when grpc's retry runs out in a send", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(after(2*time.Minute, down))), append(guarded(t), builtInRetry)...)
		require.ErrorIs(t, sendAll(r.upload(), 99, 1, 7*time.Second), io.EOF)
		r.saw(2)
	})
	runInSynctest(t, "on a cancellation", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps()), guarded(t)...)
		for range 50 {
			stream, err := r.Bidi(within(t, ms))
			require.NoError(t, err)
			require.NoError(t, stream.Send(&testpb.Request{Id: 1}))
			require.Error(t, assertReceives(t, stream, upTo(1)))
		}
		r.saw(50)
	})
}
