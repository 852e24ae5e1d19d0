package grpcretry_test

import (
	"bytes"
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

type (
	bidi   = grpc.BidiStreamingClient[testpb.Request, testpb.Response]
	upload = grpc.ClientStreamingClient[testpb.Request, testpb.Response]
)

func (r *rig) list(last int64, opts ...grpc.CallOption) grpc.ServerStreamingClient[testpb.Response] {
	r.t.Helper()
	stream, err := r.ServerStream(r.t.Context(), &testpb.Request{Last: last}, opts...)
	require.NoError(r.t, err)
	return stream
}

func (r *rig) bidi(opts ...grpc.CallOption) bidi {
	r.t.Helper()
	stream, err := r.Bidi(r.t.Context(), opts...)
	require.NoError(r.t, err)
	return stream
}

func (r *rig) upload() upload {
	r.t.Helper()
	stream, err := r.ClientStream(r.t.Context())
	require.NoError(r.t, err)
	return stream
}

// sendAll sends ids 1 to n from one reused message, each filled with its id.
func sendAll(stream grpc.ClientStream, n, size int, pace time.Duration) error {
	req := &testpb.Request{Payload: make([]byte, size)}
	for _, req.Id = range upTo(n) {
		copy(req.Payload, bytes.Repeat([]byte{byte(req.Id)}, size))
		if err := stream.SendMsg(req); err != nil {
			return err
		}
		time.Sleep(pace)
	}
	return nil
}

func assertReceives(t *testing.T, stream receiver, want []int64) error {
	t.Helper()
	ids, err := drain(stream)
	assert.Equal(t, want, ids)
	return err
}

// swallowThenFail reads n requests without answering.
func swallowThenFail(n int) step {
	return step{Handle: func(stream testserver.Stream) error {
		for range n {
			if _, err := stream.Recv(); err != nil {
				break
			}
		}
		return down.Err
	}}
}

func TestACommittedStreamIsNotRestarted(t *testing.T) {
	runInSynctest(t, "by a response", func(t *testing.T) {
		events, observer := observe()
		r := newRig(t, always(tagged(downAfter(2), "end")), observer)
		stream := r.list(5)
		assertUntouched(t, assertReceives(t, stream, upTo(2)), codes.Unavailable)
		assertUntouched(t, assertReceives(t, stream, nil), codes.Unavailable)
		assert.Equal(t, []string{"end"}, stream.Trailer()["tag"])
		require.Len(t, events.all(), 1)
		assert.Equal(t, grpcretry.ErrCommitted, events.all()[0].Reason)
		r.saw(1)
	})
	runInSynctest(t, "by headers", func(t *testing.T) {
		r := newRig(t, always(tagged(down, "first")))
		stream := r.list(1)
		header, err := stream.Header()
		require.NoError(t, err)
		assert.Equal(t, []string{"first"}, header["tag"])
		assertUntouched(t, assertReceives(t, stream, nil), codes.Unavailable)
		r.saw(1)
	})
	runInSynctest(t, "by an error from Send", func(t *testing.T) {
		finishes, option := onFinish()
		r := newRig(t, steps(), grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Retryable }))
		stream := r.bidi(grpc.MaxCallSendMsgSize(10), option)
		synctest.Wait()
		err := sendAll(stream, 1, 100, 0)
		assertUntouched(t, err, codes.ResourceExhausted)
		assert.Equal(t, []error{err}, finishes.all())
		assert.Equal(t, err, assertReceives(t, stream, nil))
		r.saw(1)
	})
	for name, c := range map[string]struct {
		count, size int
		pace        time.Duration
	}{
		"by the replay limit":      {20, 16 << 10, ms},
		"by empty messages":        {5000, 0, 0},
		"a minute after message 2": {4, 1, 31 * time.Second},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(downAfter(c.count)))
			stream := r.upload()
			require.NoError(t, sendAll(stream, c.count, c.size, c.pace))
			synctest.Wait()
			assert.Equal(t, io.EOF, stream.Send(&testpb.Request{}))
			_, err := stream.CloseAndRecv()
			assertUntouched(t, err, codes.Unavailable)
			r.saw(1)
		})
	}
}

func TestHeaderWaitsForTheAttemptThatLasts(t *testing.T) {
	runInSynctest(t, "alone", func(t *testing.T) {
		r := newRig(t, steps(down, down, tagged(step{}, "third")))
		stream := r.list(2)
		header, err := stream.Header()
		require.NoError(t, err)
		assert.Equal(t, []string{"third"}, header["tag"])
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		r.saw(3)
	})
	runInSynctest(t, "beside a receiver", func(t *testing.T) {
		r := newRig(t, steps(step{Delay: ms, Err: down.Err}, down, tagged(step{}, "third")))
		stream := r.list(2)
		var headers journal[string]
		for range 2 {
			go func() {
				header, _ := stream.Header()
				headers.add(header["tag"][0])
			}()
		}
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		assert.Equal(t, []string{"third", "third"}, headers.all())
		r.saw(3)
	})
	runInSynctest(t, "when the last never opens", func(t *testing.T) {
		r := newRig(t, always(down), grpcretry.WithReconnectWait(0))
		stream := r.list(2)
		time.AfterFunc(ms, r.Stop)
		header, err := stream.Header()
		require.NoError(t, err)
		assert.Nil(t, header)
		assert.Nil(t, stream.Trailer())
		assertGaveUp(t, assertReceives(t, stream, nil), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		r.saw(1)
	})
	runInSynctest(t, "when none does", func(t *testing.T) {
		r := newRig(t, always(down))
		stream := r.list(2)
		header, err := stream.Header()
		require.NoError(t, err)
		assert.Nil(t, header)
		assertGaveUp(t, assertReceives(t, stream, nil), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		r.saw(3)
	})
}

func TestContextSpansAttempts(t *testing.T) {
	runInSynctest(t, "and ends with the stream", func(t *testing.T) {
		r := newRig(t, steps(down))
		stream := r.list(2)
		assert.Nil(t, stream.Trailer())
		child, cancel := context.WithCancel(stream.Context())
		defer cancel()
		_, hasPeer := peer.FromContext(child)
		assert.True(t, hasPeer)

		_, err := stream.Recv()
		require.NoError(t, err)
		require.NoError(t, child.Err())
		require.NoError(t, context.Cause(stream.Context()))
		require.NoError(t, assertReceives(t, stream, []int64{2}))
		require.Error(t, child.Err())
		r.saw(2)
	})
}

func TestOnFinishFiresForAStreamNeverReadAgain(t *testing.T) {
	for _, reads := range []int{0, 1} {
		for name, end := range map[string]func(*rig, context.CancelFunc){
			"cancelled": func(_ *rig, cancel context.CancelFunc) { cancel() },
			"closed":    func(r *rig, _ context.CancelFunc) { _ = r.conn.Close() },
		} {
			runInSynctest(t, name, func(t *testing.T) {
				r := newRig(t, steps(down))
				finishes, option := onFinish()
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				stream, err := r.Bidi(ctx, option)
				require.NoError(t, err)
				synctest.Wait()
				require.NoError(t, sendAll(stream, 2, 1, ms))
				for range reads {
					_, err = stream.Recv()
					require.NoError(t, err)
				}
				require.Empty(t, finishes.all())

				end(r, cancel)
				require.Len(t, finishes.all(), 1)
				assert.Equal(t, codes.Canceled, status.Code(finishes.all()[0]))
				assert.Error(t, stream.Context().Err())
				r.saw(2)
			})
		}
	}
}

func TestUploadsAreReplayedAsSent(t *testing.T) {
	for name, c := range map[string]struct {
		failure     step
		count, size int
		pace        time.Duration
	}{
		"after the half-close":          {downAfter(99), 10, 100, 0},
		"paced, far past the limit":     {downAfter(1), 50, 16 << 10, ms},
		"paced, after headers":          {tagged(downAfter(1), "x"), 50, 16 << 10, ms},
		"a message over the limit":      {down, 2, 1 << 20, ms},
		"one message, then a long wait": {downAfter(99), 1, 1, time.Hour},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(c.failure))
			stream := r.upload()
			synctest.Wait()
			require.NoError(t, sendAll(stream, c.count, c.size, c.pace))
			resp, err := stream.CloseAndRecv()
			require.NoError(t, err)
			assert.Equal(t, upTo(c.count), resp.GetIds())
			r.saw(2)
			for _, req := range r.Attempts()[1].Requests {
				require.Equal(t, bytes.Repeat([]byte{byte(req.GetId())}, c.size), req.GetPayload())
			}
		})
	}
	runInSynctest(t, "a server stream's request, whatever its size", func(t *testing.T) {
		r := newRig(t, steps(swallowThenFail(1)), grpcretry.WithReplayLimit(0))
		req := &testpb.Request{Last: 2, Payload: make([]byte, 1<<20)}
		stream, err := r.ServerStream(t.Context(), req)
		require.NoError(t, err)
		req.Last = 9
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		r.saw(2)
	})
}

func TestSendGivesUpWithEOF(t *testing.T) {
	runInSynctest(t, "and Recv has the failure", func(t *testing.T) {
		r := newRig(t, always(downAfter(1)))
		stream := r.upload()
		assert.Equal(t, io.EOF, sendAll(stream, 100, 1, ms))
		_, err := stream.CloseAndRecv()
		assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		r.saw(3)
	})
}

func TestSendLosesNoUnreadResponse(t *testing.T) {
	for _, method := range []string{testpb.TestService_Bidi_FullMethodName, "/unregistered.Service/Chat"} {
		runInSynctest(t, method, func(t *testing.T) {
			r := newRig(t, always(downAfter(2)))
			raw, err := r.conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
			require.NoError(t, err)
			assert.Equal(t, io.EOF, sendAll(raw, 3, 1, ms))
			stream := &grpc.GenericClientStream[testpb.Request, testpb.Response]{ClientStream: raw}
			assertUntouched(t, assertReceives(t, stream, upTo(2)), codes.Unavailable)
			r.saw(1)
		})
	}
	runInSynctest(t, "an upload that the server ends early, received while Send finishes it", func(t *testing.T) {
		r := newRig(t, always(step{Handle: func(s testserver.Stream) error { return s.Send(&testpb.Response{Id: 7}) }}))
		var resp testpb.Response
		var stream grpc.ClientStream
		stream = r.open(uploadMethod, grpc.OnFinish(func(error) { assert.NoError(t, stream.RecvMsg(&resp)) }))
		assert.Equal(t, io.EOF, sendAll(stream, 3, 1, ms))
		assert.EqualValues(t, 7, resp.GetId())
		r.saw(1)
	})
}

func TestReplayDoesNotBlockTheReceiver(t *testing.T) {
	runInSynctest(t, "200 KiB on 64 KiB windows", func(t *testing.T) {
		const window, count = 64 << 10, 50
		verbose := step{Handle: func(stream testserver.Stream) error {
			for {
				req, err := stream.Recv()
				if err != nil {
					return nil
				}
				if err := stream.Send(&testpb.Response{Id: req.GetId(), Payload: make([]byte, window)}); err != nil {
					return err
				}
			}
		}}
		server := testserver.Start(steps(swallowThenFail(count+1), verbose), grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window))
		r := dialRig(t, server, append(interceptors(), grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(window))...)
		stream := r.bidi()
		require.NoError(t, sendAll(stream, count, 4<<10, 0))
		require.NoError(t, stream.CloseSend())
		require.NoError(t, assertReceives(t, stream, upTo(count)))
		r.saw(2)
	})
}

func TestAStreamThatFinishedInTimeSucceeds(t *testing.T) {
	runInSynctest(t, "though it is read after the deadline", func(t *testing.T) {
		r := newRig(t, steps())
		stream := r.list(3, grpcretry.WithCallTimeout(time.Second))
		time.Sleep(time.Minute)
		require.NoError(t, assertReceives(t, stream, upTo(3)))
		r.saw(1)
	})
}

func TestFirstResponseTimeout(t *testing.T) {
	timeout := grpcretry.WithFirstResponseTimeout(time.Second)
	for _, name := range []string{"server stream", "client stream", "bidi"} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(stall, step{}, stall, stall, stall), timeout, noJitter)
			require.NoError(t, shapes[name](t.Context(), r))
			r.sawAt(0, 1100*ms)
			assertGaveUp(t, shapes[name](t.Context(), r), grpcretry.ErrMaxAttempts, 3, codes.DeadlineExceeded)
			r.saw(5)
		})
	}
	runInSynctest(t, "in Header", func(t *testing.T) {
		r := newRig(t, steps(stall), timeout, noJitter)
		header, _ := r.list(1).Header()
		assert.NotNil(t, header)
		r.sawAt(0, 1100*ms)
	})
	runInSynctest(t, "while opening", func(t *testing.T) {
		r := newRig(t, steps(), timeout, noJitter)
		r.Stop()
		_, err := r.Bidi(t.Context(), grpc.WaitForReady(true))
		assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.DeadlineExceeded)
		assert.Equal(t, 3300*ms, r.elapsed())
		r.saw(0)
	})
	runInSynctest(t, "not while sending, nor after a response", func(t *testing.T) {
		r := newRig(t, steps(), timeout, grpcretry.WithAttemptTimeout(ms))
		stream := r.bidi()
		require.NoError(t, sendAll(stream, 2, 1, 5*time.Second))
		time.AfterFunc(time.Hour, func() { _ = stream.CloseSend() })
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		r.saw(1)
	})
}

func TestASendAfterTheHalfCloseIsNeverReplayed(t *testing.T) {
	runInSynctest(t, "and fails the stream", func(t *testing.T) {
		r := newRig(t, steps(downAfter(99)))
		stream := r.upload()
		require.NoError(t, sendAll(stream, 1, 1, 0))
		require.NoError(t, stream.CloseSend())
		synctest.Wait()
		assertUntouched(t, stream.Send(&testpb.Request{Id: 2}), codes.Internal)
		require.Error(t, stream.RecvMsg(&testpb.Response{}))
		r.saw(1)
	})
}
