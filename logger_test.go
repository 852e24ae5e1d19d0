package grpcretry_test

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

type logLines struct{ journal[string] }

func (l *logLines) Write(line []byte) (int, error) {
	l.add(string(line))
	return len(line), nil
}

func textLogger(level slog.Level) (*logLines, *slog.Logger) {
	out := new(logLines)
	return out, slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: level, ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}))
}

func TestLoggerRecords(t *testing.T) {
	runInSynctest(t, "no payloads, no metadata, one line each", func(t *testing.T) {
		out, logger := textLogger(slog.LevelDebug)
		failure := tagged(step{Err: status.Error(codes.Unavailable, "down\nlevel=ERROR")}, "secret")
		r := newRig(t, always(failure), grpcretry.WithLogger(logger), noJitter, grpcretry.WithMaxAttempts(2))
		_, err := r.Unary(metadata.AppendToOutgoingContext(t.Context(), "token", "secret"), &testpb.Request{Payload: []byte("secret")})
		require.Error(t, err)
		const where, why = " method=" + unaryMethod + " target=" + testserver.Target, ` code=Unavailable error="down\nlevel=ERROR"` + "\n"
		assert.Equal(t, `level=DEBUG msg="grpcretry: retry"`+where+` attempt=1 delay=100ms cause=backoff`+why+
			`level=WARN msg="grpcretry: gave up"`+where+` attempts=2 hedges=0 waited=100ms cause=backoff reason="attempt limit reached"`+why, strings.Join(out.all(), ""))
		r.saw(2)
	})
	runInSynctest(t, "an outage does not flood", func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := newRig(t, always(down), grpcretry.WithMaxAttempts(1))
		for range 1500 {
			require.Error(t, r.call(grpcretry.WithLogger(logger)))
			require.Error(t, r.call(grpcretry.WithLogger(logger), grpcretry.Disable()))
			time.Sleep(10 * ms)
		}
		lines := out.all()
		require.Len(t, lines, 2)
		assert.Contains(t, lines[1], "suppressed=999")
		r.saw(3000)
	})
}

// failOnce makes a call that is given up on, over a new connection to the server by that name.
func failOnce(t *testing.T, server *testserver.Server, name string, logger *slog.Logger) {
	t.Helper()
	conn, err := grpc.NewClient("passthrough:///"+name, append(server.DialOptions(), interceptors(grpcretry.WithLogger(logger))...)...)
	require.NoError(t, err)
	require.ErrorIs(t, shapes["unary"](t.Context(), testpb.NewTestServiceClient(conn), grpcretry.WithMaxAttempts(1)), grpcretry.ErrMaxAttempts)
	require.NoError(t, conn.Close())
}

func TestLoggerWarnsPerTarget(t *testing.T) {
	runInSynctest(t, "a busy target does not hide a quiet one", func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := newRig(t, always(down))
		for range 120 {
			failOnce(t, r.Server, "busy", logger)
		}
		failOnce(t, r.Server, "quiet", logger)
		time.Sleep(10 * time.Second)
		failOnce(t, r.Server, "quiet", logger)
		failOnce(t, r.Server, "busy", logger)

		lines := out.all()
		require.Len(t, lines, 4)
		assert.Regexp(t, "///quiet ", lines[1])
		assert.NotContains(t, lines[2], "suppressed")
		assert.Regexp(t, "///busy .* suppressed=119", lines[3])
		r.saw(123)
	})
	runInSynctest(t, "many targets do not flood", func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := newRig(t, always(down))
		for i := range 150 {
			failOnce(t, r.Server, fmt.Sprint(i), logger)
		}
		require.Len(t, out.all(), 100)
		time.Sleep(10 * time.Second)
		failOnce(t, r.Server, "149", logger)
		assert.Regexp(t, "///149 .* suppressed=1\n", out.all()[100])
		r.saw(151)
	})
}

func TestLoggerWarnsOfEndlessWatches(t *testing.T) {
	quiet := step{Handle: func(s testserver.Stream) error {
		_ = s.Send(&testpb.Response{Id: 1})
		return testserver.Sleep(s.Context(), time.Hour)
	}}
	for name, tc := range map[string]struct {
		watches     int
		proxied     bool
		least, most int // attempts of each watch in 10 s
	}{
		"one, direct":          {1, false, 1, 1},
		"one, behind a proxy":  {1, true, 7, 8},
		"1000, direct":         {1000, false, 1, 1},
		"1000, behind a proxy": {1000, true, 7, 8},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			if tc.watches > 1 && os.Getenv("CI_SLOW") == "" {
				t.Skip("set CI_SLOW to run it")
			}
			out, logger := textLogger(slog.LevelInfo)
			var broken atomic.Bool
			r := newRig(t, func(testserver.Attempt) step {
				if broken.Load() {
					return noBackend
				}
				return quiet
			}, grpcretry.WithLogger(logger), grpcretry.WithMaxAttempts(math.MaxInt), grpcretry.WithoutBudget(),
				grpcretry.WithResume(func(*testpb.Request, *testpb.Response) grpcretry.Progress { return grpcretry.Resumable }))

			ctx, cancel := context.WithCancel(t.Context())
			var watches sync.WaitGroup
			defer watches.Wait()
			defer cancel()
			for range tc.watches {
				watches.Go(func() { assert.ErrorIs(t, shapes["server stream"](ctx, r), context.Canceled) })
			}
			time.Sleep(time.Minute)
			if broken.Store(true); tc.proxied {
				r.Cut()
			} else {
				r.Stop()
			}

			time.Sleep(5*time.Second - ms)
			assert.Empty(t, out.all(), "a restart is no cause for alarm")
			time.Sleep(5 * time.Second)
			require.Len(t, out.all(), 1)
			assert.Regexp(t, `^level=WARN msg="grpcretry: still retrying" method=\S+ServerStream target=\S+testserver .* failing=[5-9]\S*s code=Unavailable`, out.all()[0])
			assert.InDelta(t, float64(tc.watches*(tc.least+tc.most))/2, r.Count(), float64(tc.watches*(tc.most-tc.least))/2)

			time.Sleep(20 * time.Second)
			assert.Contains(t, []int{2, 3}, len(out.all()), "one warning in 10 s")
		})
	}
}

func TestLoggerIsQuietAboutAWatchThatIsOnlyCut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := newRig(t, always(step{Delay: time.Minute, Err: down.Err, After: 1}), grpcretry.WithLogger(logger))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(20*time.Minute+30*time.Second, cancel)
		stream, err := r.ServerStream(ctx, &testpb.Request{Last: 99},
			grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
				req.After = got.GetId()
				return grpcretry.Resumable
			}))
		require.NoError(t, err)
		ids, err := drain(stream)
		assert.Equal(t, upTo(20), ids)
		assert.Equal(t, codes.Canceled, status.Code(err))
		assert.Empty(t, out.all())
		r.saw(21)
	})
}

func TestLoggerUnderTransport(t *testing.T) {
	for want, cause := range map[string]error{
		"upstream status 503":      nil,
		"connection reset by peer": syscall.ECONNRESET,
	} {
		runInSynctest(t, want, func(t *testing.T) {
			out, logger := textLogger(slog.LevelDebug)
			attempts := 0
			transport := mustNew(t, grpcretry.WithLogger(logger)).Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
				if attempts++; cause != nil {
					return nil, fmt.Errorf("fetching %s: %w", req.URL, cause)
				}
				return &http.Response{StatusCode: http.StatusServiceUnavailable, Body: http.NoBody}, nil
			}))
			req := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "https://secret:secret@shop.example:8443/secret?secret", nil)
			if resp, err := transport.RoundTrip(req); err == nil {
				require.NoError(t, resp.Body.Close())
			}

			assert.Equal(t, 3, attempts)
			require.Len(t, out.all(), 3)
			assert.Contains(t, out.all()[2], `level=WARN msg="grpcretry: gave up"`)
			for _, line := range out.all() {
				assert.Regexp(t, " method=PUT target=shop.example:8443 .* error=.*"+want, line)
				assert.NotContains(t, line, "secret")
			}
		})
	}
}

func TestLoggerLimitOutlastsALoggerMadeForOneCall(t *testing.T) {
	failing := func(context.Context) error { return grpcretry.ErrRateLimited }
	for name, newCaller := range map[string]func(*testing.T) func(grpcretry.Option) error{
		"a gRPC call": func(t *testing.T) func(grpcretry.Option) error {
			r := newRig(t, always(down), grpcretry.WithMaxAttempts(1))
			t.Cleanup(func() { r.saw(1001) })
			return func(opt grpcretry.Option) error { return r.call(opt) }
		},
		"Retrier.Do": func(t *testing.T) func(grpcretry.Option) error {
			retrier := mustNew(t, grpcretry.WithMaxAttempts(1))
			return func(opt grpcretry.Option) error { return retrier.Do(t.Context(), failing, opt) }
		},
		"Do": func(t *testing.T) func(grpcretry.Option) error {
			return func(opt grpcretry.Option) error {
				return grpcretry.Do(t.Context(), failing, opt, grpcretry.WithMaxAttempts(1))
			}
		},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			out, logger := textLogger(slog.LevelInfo)
			call := newCaller(t)
			for i := range 1001 {
				require.Error(t, call(grpcretry.WithLogger(logger.With("request", i))))
				time.Sleep(10 * ms)
			}
			require.Len(t, out.all(), 2)
			assert.Regexp(t, "request=1000 .* suppressed=999", out.all()[1])
		})
	}
	runInSynctest(t, "but two loggers each get their record", func(t *testing.T) {
		first, logger := textLogger(slog.LevelInfo)
		second, other := textLogger(slog.LevelInfo)
		r := newRig(t, always(down), grpcretry.WithLogger(logger))
		require.Error(t, r.call(grpcretry.WithLogger(other)))
		assert.Len(t, first.all(), 1)
		assert.Len(t, second.all(), 1)
		r.saw(3)
	})
}

func TestLoggerExplainsALongWait(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		out, logger := textLogger(slog.LevelInfo)
		events, observer := observe()
		r := backendAwayFor(t, 6*time.Second, steps(), grpcretry.WithLogger(logger), observer)
		require.NoError(t, call(t.Context(), r))
		require.Len(t, out.all(), 1)
		assert.Regexp(t, `^level=WARN msg="grpcretry: call waited" method=\S+ target=\S+ attempts=8 waited=6.65s cause=no_backend\n`, out.all()[0])
		assert.Equal(t, append(slices.Repeat([]string{"retry"}, 7), "end"), kinds(events.all()), "observers hear nothing new")
		r.saw(2)
	})
	runInSynctest(t, "once for a restart that slows many calls", func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := stoppedRig(t, grpcretry.WithLogger(logger))
		time.AfterFunc(1500*ms, r.Restart)
		assert.Zero(t, burst(100, func() error { return r.call() }))
		require.Len(t, out.all(), 1)
		assert.Contains(t, out.all()[0], "cause=reconnect")
		r.saw(101)
	})
	runInSynctest(t, "also if the caller then cancels", func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := newRig(t, always(pushback("5000")), grpcretry.WithLogger(logger))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(2*time.Second, cancel)
		require.Error(t, shapes["unary"](ctx, r))
		require.Len(t, out.all(), 1)
		assert.Contains(t, out.all()[0], "waited=2s cause=pushback")
		r.saw(1)
	})
	runInSynctest(t, "but not the ordinary backoff", func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r := newRig(t, steps(down, down), grpcretry.WithLogger(logger))
		require.NoError(t, r.call())
		assert.Empty(t, out.all())
		r.saw(3)
	})
}

func TestLoggerSaysOnceWhenRetriesStopAndStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		out, logger := textLogger(slog.LevelInfo)
		r, server := seasonedRig(t, grpcretry.WithLogger(logger))
		for _, answer := range []*step{&down, nil, &down, nil} {
			server.Store(answer)
			for range 30 {
				r.sends(shapes["unary"])
			}
		}
		lines := slices.DeleteFunc(out.all(), func(line string) bool { return strings.Contains(line, "gave up") })
		require.Len(t, lines, 4)
		for i := 0; i < len(lines); i += 2 {
			assert.Regexp(t, `^level=WARN msg="grpcretry: retries stopped" method=\S+Unary .* code=Unavailable`, lines[i])
			assert.Regexp(t, `^level=INFO msg="grpcretry: retries started again" method=\S+Unary`, lines[i+1])
		}
		r.saw(1 + 4*30 + 2*4)
	})
}
