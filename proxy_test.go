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

func TestOnlyNoBackendIsWaitedFor(t *testing.T) {
	for name, c := range map[string]struct {
		failure []h2Frame
		waits   bool
	}{
		"HTTP 502":             {plainHTTP("502"), true},
		"HTTP 503":             {plainHTTP("503"), true},
		"no healthy upstream":  {localReply("no healthy upstream"), true},
		"Envoy cannot connect": {localReply(envoyReset + "connection failure"), true},
		"Envoy sheds load":     {localReply(envoyReset + "overflow"), false},
		"HTTP 504":             {plainHTTP("504"), false},
		"a server's own":       {localReply("busy"), false},
		"a 502 passed on":      {localReply("unexpected HTTP status code received from server: 502"), false},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				w := newWireRig(t, [][]h2Frame{wholeAnswer, c.failure, c.failure, c.failure}, interceptors(noJitter)...)
				require.NoError(t, w.call())
				if err := call(t.Context(), w); c.waits {
					require.NoError(t, err)
					w.saw(5)
				} else {
					assertGaveUp(t, err, grpcretry.ErrMaxAttempts, 3, codes.Unavailable)
					w.saw(4)
				}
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
