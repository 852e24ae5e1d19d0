package interop

import (
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// behindNginx returns a backend, and a client that reaches it through nginx.
func behindNginx(t *testing.T, directives string) (*process, *client) {
	t.Helper()
	backend := startBackend(t)
	return backend, dial(t, startNginx(t, backend.addr, directives), interceptors()...)
}

// assertRefusals asserts that attempts have failed, each with nginx's own page.
func assertRefusals(t *testing.T, failures []error, httpStatus int) {
	t.Helper()
	assert.NotEmpty(t, failures)
	for _, err := range failures {
		assertStatus(t, err, codes.Unavailable, fmt.Sprintf("%d (%s)", httpStatus, http.StatusText(httpStatus)))
	}
}

func TestNginxBackendDownThenBack(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		backend, c := behindNginx(t, "")
		req := &testpb.Request{Last: 1}
		_, err := call(bounded(t), c, req)
		require.NoError(t, err)

		// The call looks for the backend until its window ends.
		backend.kill()
		killed := time.Now()
		_, err = call(bounded(t), c, req, grpcretry.WithReconnectWait(2*time.Second))
		assert.Greater(t, time.Since(killed), time.Second)
		assert.ErrorIs(t, err, grpcretry.ErrMaxAttempts)
		looked := c.attempts()
		assert.InDelta(t, 1+3+3, looked, 2, "three attempts, and a look each time the outage doubles in age")

		resp, err := call(bounded(t), c, req, onFirstWait(grpcretry.CauseBackoff, backend.start))
		require.NoError(t, err)
		assert.Equal(t, looked+2, c.attempts())
		assert.EqualValues(t, 1, resp.GetAttempt(), "attempts at the new backend")
		assertRefusals(t, c.failed(), http.StatusBadGateway)
	})
}

func TestNginxLimitReq(t *testing.T) {
	for _, httpStatus := range []int{http.StatusServiceUnavailable, http.StatusTooManyRequests} {
		t.Run(http.StatusText(httpStatus), func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				_, c := behindNginx(t, fmt.Sprintf("limit_req zone=tenPerSecond; limit_req_status %d;", httpStatus))

				// Each call comes too soon after the last, and two backoffs outlast the limit.
				const calls = 10
				for _, n := range oneTo(calls) {
					resp, err := call(bounded(t), c, &testpb.Request{Last: 1})
					require.NoError(t, err)
					assert.Equal(t, n, resp.GetAttempt(), "attempts at the backend")
				}
				assert.Equal(t, calls+len(c.failed()), c.attempts())
				assertRefusals(t, c.failed(), httpStatus)
				t.Logf("%d calls, %d attempts", calls, c.attempts())
			})
		})
	}
}

// nginx ends a healthy connection with GOAWAY after so many requests. The calls
// that were on their way by then have not run, and may be sent again.
func TestNginxGoAwayFailsNoAtMostOnceCall(t *testing.T) {
	const callers, leastCalls, leastExcluded = 16, 2000, 20
	backend := startCuttingBackend(t)
	c := dial(t, startNginx(t, backend.addr, "keepalive_requests 100;"), interceptors(grpcretry.AtMostOnce(true))...)

	ctx := bounded(t)
	var calls, failedCalls atomic.Int64
	var running sync.WaitGroup
	for range callers {
		running.Go(func() {
			for ctx.Err() == nil && (calls.Load() < leastCalls || len(c.failed()) < leastExcluded) {
				id := calls.Add(1)
				if _, err := unary(ctx, c, &testpb.Request{Id: id}); err != nil && failedCalls.Add(1) == 1 {
					t.Errorf("first failed call: %v", err)
				}
				assert.LessOrEqual(t, backend.runsOf(id), 1, "runs of call %d", id)
			}
		})
	}
	running.Wait()

	t.Logf("%d calls, %d attempts, %d failed calls", calls.Load(), c.attempts(), failedCalls.Load())
	assert.Zero(t, failedCalls.Load())
	assert.GreaterOrEqual(t, len(c.failed()), leastExcluded, "attempts that met a GOAWAY")
	assert.Equal(t, int(calls.Load())+len(c.failed()), c.attempts())
}
