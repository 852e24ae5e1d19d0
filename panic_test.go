package grpcretry_test

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const boom = "boom"

// The stacks of these panics would bury the output of a test that fails.
func init() { grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard)) }

func panicsAt(kind grpcretry.EventKind) grpcretry.Option {
	return grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
		if e.Kind == kind {
			panic(boom)
		}
	})
}

var panickingClassifier = grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { panic(boom) })

// panicsOnSend panics at the nth SendMsg below the retry interceptors.
func panicsOnSend(n int32) []grpc.DialOption {
	var sends atomic.Int32
	return beforeSend(func(any) error {
		if sends.Add(1) == n {
			synctest.Wait() // for the server to see the attempt
			panic(boom)
		}
		return nil
	})
}

func TestAPanicStillFinishesTheCall(t *testing.T) {
	for name, c := range map[string]struct {
		opt      grpcretry.Option
		attempts int
	}{
		"classifier":          {panickingClassifier, 1},
		"observer of a retry": {panicsAt(grpcretry.EventRetry), 1},
		"observer of the end": {panicsAt(grpcretry.EventEnd), 3},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := newRig(t, always(down), c.opt)
				finishes, option := onFinish()
				assert.PanicsWithValue(t, boom, func() { _ = call(t.Context(), r, option) })
				require.Len(t, finishes.all(), 1)
				assert.Error(t, finishes.all()[0])
				r.saw(c.attempts)
			})
		})
	}
}

func TestAStreamFailsAfterAPanic(t *testing.T) {
	advance := grpcretry.WithResume(func(*testpb.Request, *testpb.Response) grpcretry.Progress { panic(boom) })
	for name, c := range map[string]struct {
		script   testserver.Script
		dial     []grpc.DialOption
		attempts int
	}{
		"a lower SendMsg":   {steps(), panicsOnSend(1), 1},
		"a committed send":  {steps(), panicsOnSend(3), 1},
		"a replay":          {steps(swallowThenFail(1)), panicsOnSend(2), 2},
		"a classifier":      {always(down), interceptors(panickingClassifier), 1},
		"an observer":       {always(down), interceptors(panicsAt(grpcretry.EventRetry)), 1},
		"a resume function": {steps(), interceptors(advance), 1},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, testserver.Start(c.script), c.dial...)
			finishes, option := onFinish()
			stream := r.bidi(option)
			assert.PanicsWithValue(t, boom, func() {
				for range 3 {
					_ = stream.Send(&testpb.Request{Id: 1})
					_, _ = stream.Recv()
				}
			})
			require.Len(t, finishes.all(), 1)
			_, err := stream.Recv()
			assert.Equal(t, codes.Internal, status.Code(err))
			assert.Equal(t, finishes.all()[0], err)
			assert.Error(t, stream.Send(&testpb.Request{}))
			r.saw(c.attempts)
		})
	}
	runInSynctest(t, "on grpc's goroutine, after a cancellation", func(t *testing.T) {
		r := newRig(t, always(stall), panickingClassifier)
		finishes, option := onFinish()
		stream, err := r.Bidi(within(t, ms), option)
		require.NoError(t, err)
		time.Sleep(time.Second)
		require.Len(t, finishes.all(), 1)
		assert.PanicsWithValue(t, boom, func() { _, _ = stream.Recv() })
		r.saw(1)
	})
}

func TestAPanicUnderAHedgeReachesTheCaller(t *testing.T) {
	onAttempt := func(n int32, when time.Duration) []grpc.DialOption {
		var attempts atomic.Int32
		return below(func(invoke invocation, opts []grpc.CallOption) error {
			if attempts.Add(1) == n {
				time.Sleep(when)
				panic(boom)
			}
			return invoke(opts...)
		}, hedged, grpcretry.WithMaxAttempts(2))
	}
	for name, c := range map[string]struct {
		script   testserver.Script
		dial     []grpc.DialOption
		attempts int
	}{
		"in the hedge":          {always(stall), onAttempt(2, 0), 1},
		"in a hedge that lost":  {always(step{Delay: 20 * ms}), onAttempt(2, time.Second), 1},
		"in the hedge observer": {always(stall), interceptors(hedged, panicsAt(grpcretry.EventHedge)), 1},
		"in the classifier":     {steps(stall, down), interceptors(hedged, panickingClassifier), 2},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, testserver.Start(c.script), c.dial...)
			finishes, option := onFinish()
			assert.PanicsWithValue(t, boom, func() { _ = r.call(option) })
			assert.Len(t, finishes.all(), 1)
			r.saw(c.attempts)
		})
	}
}

func TestAnObserverMayUseTheStreamAtItsEnd(t *testing.T) {
	runInSynctest(t, "every method returns", func(t *testing.T) {
		var stream bidi
		var tags journal[string]
		r := newRig(t, always(step{Err: down.Err, Trailer: tagged(down, "end").Trailer}), grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
			if e.Kind == grpcretry.EventEnd {
				_, err := stream.Header()
				assert.NoError(t, err)
				_, err = stream.Recv()
				assert.Equal(t, e.Err, err)
				assert.Error(t, stream.Send(&testpb.Request{}))
				tags.add(stream.Trailer()["tag"][0])
			}
		}))
		stream = r.bidi()
		require.ErrorIs(t, assertReceives(t, stream, nil), grpcretry.ErrMaxAttempts)
		assert.Equal(t, []string{"end"}, tags.all())
		r.saw(3)
	})
}
