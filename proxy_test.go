package grpcretry_test

import (
	"context"
	"slices"
	"testing"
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

const envoyReset = "upstream connect error or disconnect/reset before headers. reset reason: "

// cuts are the ways in which proxies end a stream after its headers.
var cuts = map[string]h2Frame{
	"RST NO_ERROR":       resetFrame(0),
	"RST PROTOCOL_ERROR": resetFrame(1),
	"RST INTERNAL_ERROR": resetFrame(2),
	"no trailers":        {kind: h2Data, flags: h2EndStream},
	"half a message":     {kind: h2Data, flags: h2EndStream, payload: []byte{0, 0, 0, 0, 9, 1}},
}

var resetCancel = resetFrame(8)

func TestTransportFailuresCountAsUnavailable(t *testing.T) {
	failures := map[string][]h2Frame{"HTTP 500": plainHTTP("500")}
	for name, cut := range cuts {
		failures[name] = []h2Frame{grpcHeaders, cut}
	}
	deferring := grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class { return grpcretry.Classify(a.Err) })
	for name, failure := range failures {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				w := newWireRig(t, slices.Repeat([][]h2Frame{failure}, 11), interceptors()...)
				original := call(t.Context(), w, grpcretry.WithRetryCodes(codes.Aborted))
				code := status.Code(original)
				require.Contains(t, []codes.Code{codes.Internal, codes.Unknown}, code)
				assertUntouched(t, original, code)

				for _, opt := range (options{noJitter, grpcretry.WithRetryCodes(codes.Unavailable), deferring}) {
					err := call(t.Context(), w, opt)
					assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, code)
					assert.Equal(t, status.Convert(original).Message(), status.Convert(err).Message())
				}
				assertGaveUp(t, call(t.Context(), w, atMostOnce), grpcretry.ErrMaybeSent, 1, code)
				w.saw(11)
			})
		})
	}
}

func TestOtherAnswersOfProxies(t *testing.T) {
	for name, c := range map[string]struct {
		failure  []h2Frame
		attempts int
	}{
		"HTTP 429":       {plainHTTP("429"), 2},
		"HTTP 502":       {plainHTTP("502"), 2},
		"HTTP 503":       {plainHTTP("503"), 2},
		"HTTP 504":       {plainHTTP("504"), 2},
		"Envoy":          {localReply(envoyReset + "connection termination"), 2},
		"REFUSED_STREAM": {[]h2Frame{resetFrame(7)}, 2},
		"HTTP 413":       {plainHTTP("413"), 1},
		"RST CANCEL":     {[]h2Frame{grpcHeaders, resetCancel}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				w := newWireRig(t, [][]h2Frame{c.failure, wholeAnswer[:c.attempts+1], c.failure}, interceptors()...)
				assert.Equal(t, c.attempts == 2, call(t.Context(), w) == nil)
				w.saw(c.attempts)
				if c.attempts == 2 {
					require.ErrorIs(t, call(t.Context(), w, atMostOnce), grpcretry.ErrMaybeSent, "nothing that a proxy says is proof")
					w.saw(3)
				}
			})
		})
	}
}

func TestAHandlersOwnWordsAreNotTheTransports(t *testing.T) {
	for _, failure := range []step{
		{Err: status.Error(codes.Internal, "unexpected EOF")},
		{Err: status.Error(codes.Internal, "unexpected EOF"), Header: tagged(down, "x").Header},
		{Err: status.Error(codes.Internal, "server closed the stream without sending trailers"), Header: tagged(down, "x").Header},
		{Err: status.Error(codes.Internal, "stream terminated by RST_STREAM with error code: INTERNAL_ERROR")},
		{Err: status.Error(codes.Unknown, "unexpected HTTP status code received from server: 500 (Internal Server Error)")},
	} {
		eachShape(t, func(t *testing.T, call shape) {
			r := newRig(t, always(failure), resume)
			assertUntouched(t, call(t.Context(), r), status.Code(failure.Err))
			r.saw(1)
		})
	}
}

func TestEveryCutIsResumed(t *testing.T) {
	all := [][]h2Frame{{grpcHeaders, emptyMessage, resetCancel}}
	for _, cut := range cuts {
		all = append(all, []h2Frame{grpcHeaders, emptyMessage, cut})
	}
	runInSynctest(t, "whatever the code list", func(t *testing.T) {
		w := newWireRig(t, all, interceptors(resume, grpcretry.WithMaxAttempts(9), grpcretry.WithRetryCodes(codes.Aborted))...)
		require.NoError(t, assertReceives(t, w.list(1), make([]int64, len(all)+1)))
		w.saw(len(all) + 1)
	})
	runInSynctest(t, "but not the caller's own cancellation", func(t *testing.T) {
		r := newRig(t, always(stall), resume)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Minute, cancel)
		assertUntouched(t, shapes["server stream"](ctx, r), codes.Canceled)
		r.saw(1)
	})
}

func TestOnlyNoBackendKeepsTheLastAttempt(t *testing.T) {
	for name, c := range map[string]struct {
		failure []h2Frame
		took    time.Duration
	}{
		"HTTP 502":             {plainHTTP("502"), 4020 * ms},
		"HTTP 503":             {plainHTTP("503"), 4020 * ms},
		"no healthy upstream":  {localReply("no healthy upstream"), 4020 * ms},
		"Envoy cannot connect": {localReply(envoyReset + "connection failure"), 4020 * ms},
		"Envoy sheds load":     {localReply(envoyReset + "overflow"), 300 * ms},
		"HTTP 504":             {plainHTTP("504"), 300 * ms},
		"a server's own":       {localReply("busy"), 300 * ms},
		"a 502 passed on":      {localReply("unexpected HTTP status code received from server: 502"), 300 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				w := newWireRig(t, [][]h2Frame{wholeAnswer, c.failure, c.failure, c.failure}, interceptors(noJitter)...)
				require.NoError(t, w.call())
				assertGaveUp(t, call(within(t, 5*time.Second), w), grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
				assert.Equal(t, c.took, w.elapsed())
				w.saw(4)
			})
		})
	}
}

// proxiedRig reaches its server through a real proxy, which resets streams at maxAge.
func proxiedRig(t *testing.T, script testserver.Script, maxAge time.Duration, opts ...grpcretry.Option) (*rig, *testserver.Proxy) {
	t.Helper()
	server := testserver.Start(script)
	proxy := testserver.StartProxy(server, maxAge)
	conn, err := proxy.Dial(interceptors(opts...)...)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = conn.Close()
		proxy.Stop()
		server.Stop()
	})
	return &rig{testpb.NewTestServiceClient(conn), server, t, conn, time.Now()}, proxy
}

func TestABackendThatIsAway(t *testing.T) {
	away := func(t *testing.T, d time.Duration, script testserver.Script) (*rig, *testserver.Proxy) {
		r, proxy := proxiedRig(t, script, 0, noJitter)
		require.NoError(t, r.call())
		r.stopFor(d)
		return r, proxy
	}
	eachShape(t, func(t *testing.T, call shape) {
		r, proxy := away(t, 1500*ms, steps())
		events, observer := observe()
		require.NoError(t, call(within(t, 5*time.Second), r, observer))
		assert.Len(t, proxy.Arrivals(), 1+3)
		assert.Equal(t, grpcretry.CauseNoBackend, events.all()[1].Cause)
	})
	runInSynctest(t, "a success of the same service releases a call", func(t *testing.T) {
		r, proxy := away(t, time.Second, steps())
		for at, method := range map[time.Duration]string{2 * time.Second: "/other.Service/Get", 3 * time.Second: service + "Get"} {
			time.AfterFunc(at, func() { assert.NoError(t, r.conn.Invoke(t.Context(), method, &testpb.Request{}, &testpb.Response{})) })
		}
		require.NoError(t, r.call())
		assert.Equal(t, 3*time.Second, r.elapsed())
		assert.Len(t, proxy.Arrivals(), 1+2+3)
	})
	runInSynctest(t, "but not one that began before the outage", func(t *testing.T) {
		noBackend := step{Err: status.Error(codes.Unavailable, "no healthy upstream")}
		r := newRig(t, steps(step{}, step{Delay: time.Second}, noBackend, noBackend))
		require.NoError(t, r.call())
		go func() { assert.NoError(t, r.call()) }()
		time.Sleep(ms)
		require.NoError(t, r.call())
		assert.Greater(t, r.elapsed(), 6*time.Second)
		r.saw(5)
	})
	runInSynctest(t, "gets one window", func(t *testing.T) {
		r, proxy := away(t, 30*time.Second, steps())
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assertBetween(t, r.elapsed(), 6300*ms, 7*time.Second)
		time.Sleep(time.Second)
		r.start = time.Now()
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assert.Equal(t, 300*ms, r.elapsed())

		time.Sleep(30 * time.Second)
		require.NoError(t, r.call())
		r.stopFor(3 * time.Second)
		require.NoError(t, r.call(), "and the next outage another")
		assert.Len(t, proxy.Arrivals(), 1+3+3+1+3)
	})
	runInSynctest(t, "loses no call of a burst that nothing follows", func(t *testing.T) {
		r, _ := away(t, 3*time.Second, steps())
		assert.Zero(t, burst(300, func() error { return r.call() }))
		r.saw(301)
	})
	runInSynctest(t, "is not waited for if it never worked", func(t *testing.T) {
		r, proxy := proxiedRig(t, steps(), 0, noJitter)
		r.stop()
		require.ErrorIs(t, r.call(), grpcretry.ErrMaxAttempts)
		assert.Equal(t, 300*ms, r.elapsed())

		r.stopFor(2 * time.Second)
		require.NoError(t, r.call(grpcretry.WithStartupWait(5*time.Second)))
		assert.Len(t, proxy.Arrivals(), 6)
	})
}

func TestAtMostOnceRetriesAStreamThatAGoAwayExcluded(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		w := newWireRig(t, [][]h2Frame{excludeAll}, interceptors(atMostOnce)...)
		require.NoError(t, call(t.Context(), w))
		w.saw(2)
	})
	draining := status.Error(codes.Unavailable, "the connection is draining")
	for name, gateway := range map[string]step{"passed on": {Err: draining}, "passed on after headers": {Err: draining, Header: tagged(down, "x").Header}} {
		t.Run("but not the text "+name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := dialRig(t, testserver.Start(always(gateway)), append(interceptors(atMostOnce), grpc.WithDisableRetry())...)
				require.ErrorIs(t, call(t.Context(), r), grpcretry.ErrMaybeSent)
				r.saw(1)
			})
		})
	}
}

func TestAFlakyProxyDoesNotStallASequentialCaller(t *testing.T) {
	runInSynctest(t, "beyond two windows", func(t *testing.T) {
		const calls = 100
		answers := slices.Concat([][]h2Frame{wholeAnswer}, slices.Repeat([][]h2Frame{plainHTTP("503"), plainHTTP("503"), wholeAnswer}, calls))
		w := newWireRig(t, answers, interceptors(noJitter)...)
		for range 1 + calls {
			require.NoError(t, w.call())
		}
		assertBetween(t, w.elapsed(), calls*300*ms, calls*300*ms+2*7*time.Second)
		w.saw(1 + 3*calls)
	})
}

func TestACallIsReleasedFromAnOutageThatWasSuperseded(t *testing.T) {
	runInSynctest(t, "after a minute with no other call", func(t *testing.T) {
		r, _ := proxiedRig(t, steps(), 0, grpcretry.WithReconnectWait(5*time.Minute))
		require.NoError(t, r.call())
		r.stopFor(70*time.Second + 50*ms)
		time.AfterFunc(70*time.Second, func() { assert.NoError(t, r.call()) })
		require.NoError(t, r.call())
		assertBetween(t, r.elapsed(), 70*time.Second, 71*time.Second)
		r.saw(3)
	})
}
