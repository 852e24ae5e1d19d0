package grpcretry_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var hedged = grpcretry.WithHedging(10 * ms)

func after(d time.Duration, s step) step {
	s.Delay = d
	return s
}

func TestTheCallerGetsTheWinner(t *testing.T) {
	// The loser gets as far as a reply, but not a status.
	loser := tagged(step{Handle: func(s testserver.Stream) error {
		_ = s.Send(&testpb.Response{Ids: []int64{9}})
		return testserver.Sleep(s.Context(), time.Hour)
	}}, "loser")
	want := &testpb.Response{Id: 7, Attempt: 2}
	for name, reply := range map[string]proto.Message{
		"generated": &testpb.Response{},
		"dynamic":   dynamicpb.NewMessage(want.ProtoReflect().Descriptor()),
	} {
		runInSynctest(t, name, func(t *testing.T) {
			events, observer := observe()
			finishes, option := onFinish()
			r := newRig(t, steps(loser, after(15*ms, tagged(step{}, "winner")), loser), hedged, observer)
			var header, trailer metadata.MD
			var from peer.Peer
			require.NoError(t, r.conn.Invoke(t.Context(), unaryMethod, &testpb.Request{Id: 7}, reply,
				grpc.Header(&header), grpc.Trailer(&trailer), grpc.Peer(&from), option))

			assert.True(t, proto.Equal(want, reply), "%v", reply)
			assert.Equal(t, []string{"winner", "winner"}, append(header["tag"], trailer["tag"]...))
			assert.NotNil(t, from.Addr)
			assert.Equal(t, []error{nil}, finishes.all())
			r.sawAt(0, 10*ms, 20*ms)
			assert.True(t, r.Attempts()[0].Abandoned && r.Attempts()[2].Abandoned)
			assert.Equal(t, []string{"2"}, r.Attempts()[2].Metadata["grpc-previous-rpc-attempts"])
			require.Equal(t, []string{"hedge", "hedge", "end"}, kinds(events.all()))
			assert.Equal(t, 2, events.all()[2].Hedges)
		})
	}
}

func TestHedgeTimelines(t *testing.T) {
	slow := after(500*ms, step{})
	for name, c := range map[string]struct {
		script   []step
		arrivals []time.Duration
		took     time.Duration
		want     error
	}{
		"answered in time":                {[]step{after(9*ms, step{})}, []time.Duration{0}, 9 * ms, nil},
		"up to the attempt limit":         {[]step{slow, stall, stall}, []time.Duration{0, 10 * ms, 20 * ms}, 500 * ms, nil},
		"a terminal error decides":        {[]step{slow, fail(codes.NotFound)}, []time.Duration{0, 10 * ms}, 10 * ms, fail(codes.NotFound).Err},
		"a retryable one does not":        {[]step{slow, down, down}, []time.Duration{0, 10 * ms, 20 * ms}, 500 * ms, nil},
		"the only attempt fails":          {[]step{down, slow}, []time.Duration{0, 100 * ms, 110 * ms}, 110 * ms, nil},
		"retries share the limit":         {[]step{after(15*ms, down), down, down}, []time.Duration{0, 10 * ms, 115 * ms}, 115 * ms, grpcretry.ErrMaxAttempts},
		"pushback holds a hedge":          {[]step{slow, pushback("200")}, []time.Duration{0, 10 * ms, 210 * ms}, 210 * ms, nil},
		"pushback holds a later retry":    {[]step{after(50*ms, down), pushback("300")}, []time.Duration{0, 10 * ms, 310 * ms}, 310 * ms, nil},
		"pushback stops hedges":           {[]step{slow, pushback("-1")}, []time.Duration{0, 10 * ms}, 500 * ms, nil},
		"pushback stops later retries":    {[]step{after(50*ms, down), pushback("-1")}, []time.Duration{0, 10 * ms}, 50 * ms, grpcretry.ErrPushback},
		"the deadline ends every attempt": {[]step{stall, down, stall}, []time.Duration{0, 10 * ms, 20 * ms}, time.Second, context.DeadlineExceeded},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(c.script...), hedged, noJitter)
			assert.ErrorIs(t, r.call(grpcretry.WithCallTimeout(time.Second)), c.want)
			assert.Equal(t, c.took, r.elapsed())
			r.sawAt(c.arrivals...)
		})
	}
}

func TestWhatIsNotHedged(t *testing.T) {
	slow := after(500*ms, step{})
	runInSynctest(t, "with an empty budget", func(t *testing.T) {
		r := newRig(t, steps(after(5*ms, down), slow), hedged, grpcretry.WithBudget(0, 0))
		assertGaveUp(t, r.call(), grpcretry.ErrBudgetExhausted, 1, codes.Unavailable)
		require.NoError(t, r.call())
		r.saw(2)
	})
	runInSynctest(t, "a reply that cannot be isolated", func(t *testing.T) {
		r := dialRig(t, protoServer(steps(after(50*ms, down), slow)), interceptors(hedged, noJitter)...)
		require.NoError(t, r.conn.Invoke(t.Context(), unaryMethod, &frame{}, &frame{}, grpc.ForceCodec(frameCodec{})))
		r.sawAt(0, 150*ms)
	})
	runInSynctest(t, "streams, and with zero", func(t *testing.T) {
		r := newRig(t, always(slow), hedged)
		require.NoError(t, shapes["server stream"](t.Context(), r))
		require.NoError(t, r.call(grpcretry.WithHedging(0)))
		require.NoError(t, r.call(grpcretry.WithAdaptiveHedging(0)))
		r.saw(3)
	})
}

func TestNoAttemptOutlivesAHedgedCall(t *testing.T) {
	runInSynctest(t, "even one that is slow to stop", func(t *testing.T) {
		var running atomic.Int32
		r := dialRig(t, testserver.Start(steps(stall)), append(interceptors(hedged), grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				running.Add(1)
				defer running.Add(-1)
				err := invoke(ctx, method, req, reply, cc, opts...)
				if err != nil {
					time.Sleep(ms)
					proto.Merge(reply.(proto.Message), &testpb.Response{Id: req.(*testpb.Request).GetId() + 1})
				}
				return err
			}))...)
		req := &testpb.Request{Id: 1}
		reply, err := r.Unary(t.Context(), req)
		require.NoError(t, err)
		assert.Zero(t, running.Load())
		assert.EqualValues(t, 1, reply.GetId())
		req.Reset()
		reply.Reset()
		r.saw(2)
	})
}

func TestAPanicBelowEndsTheHedges(t *testing.T) {
	runInSynctest(t, "and reaches the caller", func(t *testing.T) {
		var started atomic.Bool
		r := dialRig(t, testserver.Start(always(stall)), below(func(invoke invocation, opts []grpc.CallOption) error {
			if !started.Swap(true) {
				time.Sleep(15 * ms)
				panic("lower interceptor")
			}
			return invoke(opts...)
		}, hedged)...)
		assert.PanicsWithValue(t, "lower interceptor", func() { _ = r.call() })
		r.saw(1)
		assert.True(t, r.Attempts()[0].Abandoned)
	})
}

func TestTheAdaptiveDelayFollowsLatency(t *testing.T) {
	runInSynctest(t, "up and back down", func(t *testing.T) {
		var usual atomic.Int64
		var stallNext atomic.Bool
		r := newRig(t, func(testserver.Attempt) step {
			if stallNext.Swap(false) {
				return step{Delay: time.Second}
			}
			return step{Delay: time.Duration(usual.Load())}
		}, grpcretry.WithAdaptiveHedging(0.95))
		hedgedAfter := func(method string) time.Duration {
			stallNext.Store(true)
			before := r.Count()
			require.NoError(t, r.conn.Invoke(t.Context(), method, &testpb.Request{}, &testpb.Response{}))
			if attempts := r.Attempts()[before:]; len(attempts) > 1 {
				return attempts[1].At.Sub(attempts[0].At)
			}
			return 0
		}

		assert.Zero(t, hedgedAfter(unaryMethod), "no samples yet")
		for _, latency := range []time.Duration{10 * ms, 200 * ms, 10 * ms} {
			usual.Store(int64(latency))
			for range 600 {
				require.NoError(t, r.call())
			}
			assertBetween(t, hedgedAfter(unaryMethod), latency, latency*11/10)
		}
		assert.Zero(t, hedgedAfter(service+"Get"), "another method")
	})
}

func TestARetriedCallEarnsOneShareOfAHedge(t *testing.T) {
	runInSynctest(t, "however many attempts it makes", func(t *testing.T) {
		r := newRig(t, func(a testserver.Attempt) step {
			s := failsFirstAttempts(a)
			if s.Err == nil {
				s.Delay = 50 * ms
			}
			return s
		}, hedged)
		for range 200 {
			require.NoError(t, r.call())
		}
		assert.InDelta(t, 2*200+10+20, r.Count(), 1)
	})
}
