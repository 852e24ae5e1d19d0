package interop

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A report is how a proxy tells the client of a fault.
type report struct {
	code codes.Code
	text string
}

func (r report) assert(t *testing.T, err error) {
	t.Helper()
	assertStatus(t, err, r.code, r.text)
}

type proxy struct {
	start func(t *testing.T, backend string) (addr string)

	// What it reports when its backend is down, or dies in a call.
	down, beforeHeaders, afterHeaders report
}

var (
	badGateway  = report{codes.Unavailable, "502 (Bad Gateway)"}
	streamReset = report{codes.Internal, "RST_STREAM with error code: INTERNAL_ERROR"}
)

var proxies = map[string]proxy{
	"nginx": {
		start: func(t *testing.T, backend string) string { return startNginx(t, backend, "") },
		down:  badGateway, beforeHeaders: badGateway, afterHeaders: streamReset,
	},
	"HAProxy": {
		start:         startHAProxy,
		down:          report{codes.Unavailable, "503 (Service Unavailable)"},
		beforeHeaders: report{codes.Unavailable, "REFUSED_STREAM"}, // though the call ran
		afterHeaders:  report{codes.Internal, "without sending trailers"},
	},
	"Traefik": {
		start: startTraefik,
		down:  badGateway, beforeHeaders: report{codes.Unknown, "500 (Internal Server Error)"}, afterHeaders: streamReset,
	},
}

func TestProxies(t *testing.T) {
	for name, p := range proxies {
		t.Run(name, func(t *testing.T) {
			t.Run("backend dies in a call", p.testDeathInCall)
			t.Run("backend dies in mid-stream", p.testDeathInMidStream)
			t.Run("backend away", p.testBackendAway)
		})
	}
}

func (p proxy) testDeathInCall(t *testing.T) {
	for name, afterHeaders := range map[string]bool{"before headers": false, "after headers": true} {
		want := p.beforeHeaders
		if afterHeaders {
			want = p.afterHeaders
		}
		setUp := func(t *testing.T, opts ...grpcretry.Option) (*cuttingBackend, *client) {
			backend := startCuttingBackend(t)
			c := dial(t, p.start(t, backend.addr), append(interceptors(opts...), grpc.WithStatsHandler(backend))...)
			return backend, c
		}
		req := &testpb.Request{Id: 1, Last: 1}

		t.Run(name+"/retried", func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				backend, c := setUp(t)
				// Two deaths, since grpc itself retries one REFUSED_STREAM.
				backend.die(2, afterHeaders)
				_, err := call(bounded(t), c, req)
				require.NoError(t, err)
				assert.Equal(t, 3, backend.runsOf(req.GetId()))
				require.NotEmpty(t, c.failed())
				for _, err := range c.failed() {
					want.assert(t, err)
				}
			})
		})
		t.Run(name+"/at most once", func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				backend, c := setUp(t, grpcretry.AtMostOnce(true))
				backend.die(1, afterHeaders)
				_, err := call(bounded(t), c, req)
				assert.ErrorIs(t, err, grpcretry.ErrMaybeSent)
				want.assert(t, err)
				assert.Equal(t, 1, backend.runsOf(req.GetId()))
				assert.Equal(t, 1, c.attempts())
			})
		})
	}
}

func (p proxy) testDeathInMidStream(t *testing.T) {
	const killAt, hangAt, last = 50, 150, 200
	list := func(t *testing.T, opts ...grpcretry.Option) (c *client, ids []int64, err error) {
		backend := startBackend(t)
		c = dial(t, p.start(t, backend.addr), interceptors(append(opts, onFirstRetry(backend.start))...)...)
		req := &testpb.Request{Id: hangAt, Last: last, Payload: make([]byte, 1000)}
		stream, err := testpb.NewTestServiceClient(c).ServerStream(bounded(t), req)
		require.NoError(t, err)
		err = receive(stream, func(resp *testpb.Response) bool {
			if ids = append(ids, resp.GetId()); len(ids) == killAt {
				backend.kill()
			}
			return true
		})
		require.NotEmpty(t, c.failed())
		assert.Equal(t, p.afterHeaders.code, status.Code(c.failed()[0]), "%v", c.failed()[0])
		return c, ids, err
	}

	t.Run("resumes", func(t *testing.T) {
		c, ids, err := list(t, grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
			req.After = got.GetId()
			return grpcretry.Resumable
		}))
		require.NoError(t, err)
		assert.Equal(t, oneTo(last), ids)
		assert.Equal(t, 2, c.attempts())
	})

	t.Run("fails without WithResume", func(t *testing.T) {
		c, ids, err := list(t)
		assertOnlyAttempt(t, c, err)
		assert.Equal(t, oneTo(int64(len(ids))), ids)
	})
}

func (p proxy) testBackendAway(t *testing.T) {
	backend := startBackend(t)
	c := dial(t, p.start(t, backend.addr), interceptors()...)
	outcomes := callThroughOutage(t, c, func(ctx context.Context, id int64) error {
		_, err := unary(ctx, c, &testpb.Request{Id: id})
		return err
	}, func() {
		backend.kill()
		time.Sleep(1500 * time.Millisecond)
		backend.start()
	})

	assert.Zero(t, len(errorsOf(outcomes)), "failed calls") //nolint:testifylint // Empty would print hundreds.
	assert.LessOrEqual(t, c.attempts(), 3*len(outcomes))
	// The first failures may be of calls that the kill cut.
	p.down.assert(t, c.failed()[len(c.failed())/2])
}
