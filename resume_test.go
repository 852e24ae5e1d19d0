package grpcretry_test

import (
	"context"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// resumeWith moves past each id. Id 0 is a greeting.
func resumeWith(progress func(id int64) grpcretry.Progress) grpcretry.Option {
	return grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
		req.After = max(req.GetAfter(), got.GetId())
		return progress(got.GetId())
	})
}

var resume = resumeWith(func(int64) grpcretry.Progress { return grpcretry.Resumable })

func (r *rig) subscribe(last int64) bidi {
	r.t.Helper()
	stream := r.bidi()
	require.NoError(r.t, stream.Send(&testpb.Request{Last: last}))
	return stream
}

func greetThenFail(open time.Duration) step {
	return step{Handle: func(s testserver.Stream) error {
		_, _ = s.Recv()
		_ = s.Send(&testpb.Response{})
		_ = testserver.Sleep(s.Context(), open)
		return down.Err
	}}
}

func TestResumedStreamsArriveWhole(t *testing.T) {
	breaking := steps(slices.Repeat([]step{tagged(downAfter(3), "first")}, 300)...)
	runInSynctest(t, "server stream", func(t *testing.T) {
		events, observer := observe()
		finishes, option := onFinish()
		r := newRig(t, breaking, resume, observer, noJitter)
		req := &testpb.Request{Last: 900}
		stream, err := r.ServerStream(t.Context(), req, option)
		require.NoError(t, err)
		require.NoError(t, assertReceives(t, stream, upTo(900)))
		assert.Zero(t, req.GetAfter())
		assert.Equal(t, 300*100*ms, r.elapsed(), "the backoff starts over")
		r.saw(301)

		header, _ := stream.Header()
		assert.Equal(t, []string{"first"}, header["tag"])
		assert.Equal(t, []error{nil}, finishes.all())
		assert.Equal(t, append(slices.Repeat([]string{"resume"}, 300), "end"), kinds(events.all()))
		assert.Equal(t, 301, events.all()[300].Attempts)
	})
	runInSynctest(t, "subscription, across a restart", func(t *testing.T) {
		r := newRig(t, breaking, resume, noJitter)
		time.AfterFunc(1050*ms, func() { r.Stop(); time.AfterFunc(1500*ms, r.Restart) })
		require.NoError(t, assertReceives(t, r.subscribe(900), upTo(900)))
		r.saw(301)
	})
	runInSynctest(t, "with another codec", func(t *testing.T) {
		r := dialRig(t, protoServer(steps(downAfter(1), downAfter(1), downAfter(1), downAfter(1))), interceptors()...)
		stream := r.open(testpb.TestService_Bidi_FullMethodName, grpc.ForceCodec(frameCodec{}), grpcretry.WithResume(func(req, got *frame) grpcretry.Progress {
			*req = *frameOf(t, &testpb.Request{After: got.response(t).GetId(), Last: 5})
			return grpcretry.Resumable
		}))
		require.NoError(t, stream.SendMsg(frameOf(t, &testpb.Request{Last: 5})))
		for _, id := range upTo(5) {
			var got frame
			require.NoError(t, stream.RecvMsg(&got))
			assert.Equal(t, id, got.response(t).GetId())
		}
		r.saw(5)
	})
	runInSynctest(t, "committed by headers alone", func(t *testing.T) {
		r := newRig(t, steps(tagged(down, "first")), resume)
		stream := r.list(2)
		header, _ := stream.Header()
		require.NotNil(t, header)
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		r.saw(2)
	})
}

func TestTheLatestProgressDecides(t *testing.T) {
	byID := resumeWith(func(id int64) grpcretry.Progress {
		return map[int64]grpcretry.Progress{1: grpcretry.Resumable, 3: grpcretry.Complete}[id]
	})
	for name, c := range map[string]struct {
		failure step
		want    codes.Code
	}{
		"NotResumable":           {downAfter(2), codes.Unavailable},
		"Complete":               {downAfter(3), codes.OK},
		"Complete, but terminal": {step{Err: fail(codes.DataLoss).Err, After: 3}, codes.DataLoss},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			finishes, option := onFinish()
			r := newRig(t, steps(c.failure), byID)
			err := assertReceives(t, r.list(3, option), upTo(c.failure.After))
			assert.Equal(t, c.want, status.Code(err))
			assert.Equal(t, []error{err}, finishes.all())
			r.saw(1)
		})
	}
}

func TestWhatIsNotResumed(t *testing.T) {
	runInSynctest(t, "after a second message", func(t *testing.T) {
		r := newRig(t, steps(downAfter(2)), resume)
		stream := r.bidi()
		require.NoError(t, sendAll(stream, 2, 0, 0))
		assertUntouched(t, assertReceives(t, stream, upTo(2)), codes.Unavailable)
		r.saw(1)
	})
	for name, opt := range map[string]grpcretry.Option{"at most once": atMostOnce, "disabled": grpcretry.Disable()} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(downAfter(1)), resume, opt)
			assertUntouched(t, assertReceives(t, r.list(2), upTo(1)), codes.Unavailable)
			r.saw(1)
		})
	}
}

func TestAGreetingIsNotProgress(t *testing.T) {
	runInSynctest(t, "so the attempt limit holds", func(t *testing.T) {
		r := newRig(t, always(greetThenFail(4900*ms)), resume)
		assertGaveUp(t, assertReceives(t, r.subscribe(1), []int64{0, 0, 0}), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
		r.saw(3)
	})
	runInSynctest(t, "and so does the budget", func(t *testing.T) {
		r := newRig(t, always(greetThenFail(0)), resume, noBackoff, grpcretry.WithMaxAttempts(99), grpcretry.WithBudget(0, 4))
		assertGaveUp(t, assertReceives(t, r.list(1), make([]int64, 5)), grpcretry.ErrBudgetExhausted, 5, codes.Unavailable)
		r.saw(5)
	})
}

func TestAQuietWatchLivesOn(t *testing.T) {
	for name, quiet := range map[string]step{"greeted": greetThenFail(time.Hour), "silent": {Delay: time.Hour, Err: down.Err}} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(slices.Repeat([]step{quiet}, 24)...), resume)
			ids, err := drain(r.subscribe(1))
			require.NoError(t, err)
			assert.EqualValues(t, 1, ids[len(ids)-1])
			r.saw(25)
		})
	}
	runInSynctest(t, "past the first-response timeout", func(t *testing.T) {
		r := newRig(t, steps(downAfter(1), step{Delay: time.Hour}), resume, grpcretry.WithFirstResponseTimeout(time.Second))
		require.NoError(t, assertReceives(t, r.subscribe(2), upTo(2)))
		r.saw(2)
	})
}

func TestAResetIsResumedButAHandlersInternalIsNot(t *testing.T) {
	// grpc-go's server resets a stream whose trailers are too large for the client.
	reset := tagged(downAfter(1), "")
	reset.Trailer["tag"][0] = string(slices.Repeat([]byte{'x'}, 2000))
	internal := step{Err: fail(codes.Internal).Err, After: 1}
	runInSynctest(t, "with and without WithResume", func(t *testing.T) {
		r := dialRig(t, testserver.Start(steps(reset, reset, internal)), append(interceptors(), grpc.WithMaxHeaderListSize(1000))...)
		_, err := drain(r.list(3))
		require.ErrorContains(t, err, "RST_STREAM")
		r.saw(1)

		_, err = drain(r.list(3, resume))
		assert.Equal(t, internal.Err.Error(), err.Error())
		r.saw(3)
	})
}

func TestResumeTypesMustFit(t *testing.T) {
	wrongRequest := grpcretry.WithResume(func(_, _ *testpb.Response) grpcretry.Progress { return grpcretry.Resumable })
	wrongResponse := grpcretry.WithResume(func(_, _ *testpb.Request) grpcretry.Progress { return grpcretry.Resumable })
	for _, opt := range (options{wrongRequest, wrongResponse}) {
		for name, call := range shapes {
			runInSynctest(t, name, func(t *testing.T) {
				finishes, option := onFinish()
				r := newRig(t, steps(), opt)
				err := call(context.WithoutCancel(t.Context()), r, option)
				assert.Equal(t, []error{err}, finishes.all())
				assert.LessOrEqual(t, r.Count(), 1)
				if name == "unary" || name == "client stream" {
					require.NoError(t, err)
					return
				}
				assertUntouched(t, err, codes.Internal)
				assert.Regexp(t, `WithResume.*testpb.Re.*testpb.Re`, err.Error())
			})
		}
	}
}

func TestTrailerIsSafeAfterARefusal(t *testing.T) {
	wrong := grpcretry.WithResume(func(_, _ *testpb.Request) grpcretry.Progress { return grpcretry.Resumable })
	runInSynctest(t, "while the server's may be arriving", func(t *testing.T) {
		r := newRig(t, always(tagged(step{}, "end")), wrong)
		for i := range 300 {
			stream := r.list(0)
			for range i % 20 {
				runtime.Gosched()
			}
			_, err := stream.Recv()
			assertUntouched(t, err, codes.Internal)
			assert.Subset(t, []string{"end"}, stream.Trailer()["tag"])
		}
		assert.LessOrEqual(t, r.Count(), 300)
	})
}

func TestAResumedRequestKeepsItsOtherFields(t *testing.T) {
	runInSynctest(t, "though the caller reuses it", func(t *testing.T) {
		r := newRig(t, steps(downAfter(1)), resume)
		req := &testpb.Request{Last: 2, Payload: []byte("filter")}
		stream, err := r.ServerStream(t.Context(), req)
		require.NoError(t, err)
		clear(req.GetPayload())
		require.NoError(t, assertReceives(t, stream, upTo(2)))
		r.saw(2)
		assert.True(t, proto.Equal(&testpb.Request{After: 1, Last: 2, Payload: []byte("filter")}, r.Attempts()[1].Requests[0]))
	})
}

func TestProgressRefundsAResumption(t *testing.T) {
	runInSynctest(t, "so one token serves for ever", func(t *testing.T) {
		r := newRig(t, steps(slices.Repeat([]step{downAfter(1)}, 20)...), resume, noBackoff, grpcretry.WithBudget(0, 1))
		require.NoError(t, assertReceives(t, r.list(21), upTo(21)))
		r.saw(21)
	})
}

func TestTimeSpentGettingThereIsNotTimeOpen(t *testing.T) {
	runInSynctest(t, "a slow open", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(down)), belowStreams(func(open opening, cc *grpc.ClientConn, opts []grpc.CallOption) (grpc.ClientStream, error) {
			time.Sleep(10 * time.Second)
			return open(cc, opts...)
		}, resume)...)
		require.ErrorIs(t, shapes["server stream"](within(t, time.Hour), r), grpcretry.ErrMaxAttempts)
		r.saw(3)
	})
	for reason, attempts := range map[string]int{"connection timeout": 3, "connection termination": 6} {
		runInSynctest(t, "Envoy's "+reason, func(t *testing.T) {
			slow := step{Delay: 10 * time.Second, Err: status.Error(codes.Unavailable, envoyReset+reason)}
			r := newRig(t, steps(slices.Repeat([]step{slow}, 5)...), resume)
			assert.Equal(t, attempts == 6, shapes["server stream"](t.Context(), r) == nil)
			r.saw(attempts)
		})
	}
}
