package grpcretry_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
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
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestTransportEventsNameTheHostAndMethod(t *testing.T) {
	for method, standard := range map[string]bool{"": true, "POST": true, "PURGE": false} {
		runInSynctest(t, method, func(t *testing.T) {
			events, observer := observe()
			s := newSite(t, false, play(reply(429, "")), observer)
			req := newRequest(t.Context(), method, nil)
			want := req.Method
			req.Method = method
			assert.Equal(t, gotOK, fetch(s.client, req))
			s.saw(2)

			all := events.all()
			require.Equal(t, []string{"retry", "end"}, kinds(all))
			assert.Equal(t, &grpcretry.UpstreamError{Code: 429}, all[0].Attempt.Err)
			assert.NotNil(t, all[0].Attempt.Peer)
			for _, e := range all {
				assert.Equal(t, want, e.Attempt.Method)
				assert.Equal(t, "example.com", e.Target)
				assert.Equal(t, standard, e.StaticMethod)
			}
		})
	}
}

func TestTransportReportsNoPathQueryOrCredentials(t *testing.T) {
	const address = "https://secret-user:secret-password@example.com/secret-path?secret-query"
	quoting := func(cause error) roundTripperFunc {
		return func(req *http.Request) (*http.Response, error) {
			return nil, fmt.Errorf("%v: %w", req.URL, &url.Error{Op: "Get", URL: address, Err: cause})
		}
	}
	for name, second := range map[string]roundTripperFunc{
		"a lost connection": quoting(io.EOF),
		"a terminal error":  quoting(errors.New("secret-token refused")),
		"a context's error": quoting(context.Canceled),
		"a gRPC status":     quoting(status.Error(codes.Unavailable, "no token for "+address)),
		"a terminal status": quoting(status.Error(codes.PermissionDenied, "secret-token refused")),
		"a timeout": func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return quoting(errors.New("secret"))(req)
		},
		"a response": func(req *http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusInternalServerError, Status: "500 secret", Header: http.Header{"Set-Cookie": {"secret"}}, Request: req}, nil
		},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			var log bytes.Buffer
			events, observer := observe()
			r := mustNew(t, observer, grpcretry.WithAttemptTimeout(time.Second),
				grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class { return grpcretry.Classify(a.Err) }),
				grpcretry.WithLogger(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))))
			next := quoting(io.EOF)
			client := &http.Client{Transport: r.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
				defer func() { next = second }()
				return next(req)
			}))}
			req, err := http.NewRequest(http.MethodGet, address, nil)
			require.NoError(t, err)
			fetch(client, req)

			assert.Contains(t, log.String(), "example.com")
			assert.EqualError(t, events.all()[0].Attempt.Err, "connection lost")
			assert.NotContains(t, log.String(), "secret")
			assert.NotContains(t, fmt.Sprintf("%+v", events.all()), "secret")
		})
	}
}

func TestDoReportsNoPathQueryOrCredentials(t *testing.T) {
	const address = "https://secret-user:secret-password@example.com/secret-path?secret-query"
	get := func(ctx context.Context, s *siteRig) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
		require.NoError(t, err)
		return fetch(s.client, req).err
	}
	for name, c := range map[string]struct {
		fault http.HandlerFunc
		wrap  func(error) error
	}{
		"bare":      {hangUp, func(err error) error { return err }},
		"timed out": {keepSilent, func(err error) error { return err }},
		"quoted":    {hangUp, func(err error) error { return fmt.Errorf("fetching %s: %w", address, err) }},
		"joined":    {hangUp, func(err error) error { return errors.Join(down.Err, err) }},
		"upstream":  {hangUp, func(err error) error { return &grpcretry.UpstreamError{Code: 503, Err: err} }},
	} {
		for _, around := range []string{"Transport", "net/http"} {
			runInSynctest(t, name+", around "+around, func(t *testing.T) {
				s := newSite(t, false, play(c.fault, c.fault, c.fault), grpcretry.Disable())
				if around == "net/http" {
					s.client.Transport = s.base
				}

				var log bytes.Buffer
				events, observer := observe()
				err := mustNew(t).Do(t.Context(), func(ctx context.Context) error { return c.wrap(get(ctx, s)) },
					observer, grpcretry.WithAttemptTimeout(time.Second),
					grpcretry.WithLogger(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))))
				s.saw(3)

				assert.ErrorContains(t, err, "secret-query", "the caller's error is whole")
				assert.Contains(t, log.String(), "level=WARN")
				assert.Contains(t, log.String(), "https://example.com")
				assert.NotContains(t, log.String(), "secret")
				assert.NotContains(t, fmt.Sprintf("%+v", events.all()), "secret")
				assertReason(t, events.all()[2].Err, grpcretry.ErrMaxAttempts, 3)
			})
		}
	}
	runInSynctest(t, "in Transport's own error", func(t *testing.T) {
		events, observer := observe()
		s := newSite(t, false, play(reply(500, "", "Connection", "close"), hangUp), grpcretry.WithMaxAttempts(1))
		s.client.Transport = s.retrier.Transport(roundTripperFunc((&http.Client{Transport: s.base}).Do))
		err := grpcretry.Do(t.Context(), func(ctx context.Context) error {
			return cmp.Or(errors.Unwrap(get(ctx, s)), grpcretry.ErrRateLimited)
		}, observer)
		assert.ErrorContains(t, err, "secret-query", "the caller's error is whole")
		assert.NotContains(t, fmt.Sprintf("%+v", events.all()), "secret")
		s.saw(2)
	})
	runInSynctest(t, "as the cause of a context", func(t *testing.T) {
		events, observer := observe()
		s := newSite(t, false, play(reply500), observer)
		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(50*ms, func() { cancel(&url.Error{Op: "Get", URL: address, Err: io.EOF}) })
		assert.ErrorIs(t, get(ctx, s), io.EOF)
		assert.NotContains(t, fmt.Sprintf("%+v", events.all()), "secret")
		s.saw(1)
	})
}

func TestAHandlerThatTransportFailedSaysSo(t *testing.T) {
	for name, c := range map[string]struct {
		script   []http.HandlerFunc
		pushback string // to the handler's caller: "stop", a delay, or none
	}{
		"gave up on a response": {play(reply500, reply500, reply500), "stop"},
		"gave up on an error":   {play(hangUp, hangUp, hangUp), "stop"},
		"could not wait":        {play(reply(429, "", "Retry-After", "120")), "120000"},
		"saved":                 {play(reply500, reply200), ""},
		"not retryable":         {play(reply(404, "")), ""},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSite(t, false, c.script)
				r := dialRig(t, testserver.Start(always(step{Handle: func(stream testserver.Stream) error {
					fetch(s.client, newRequest(stream.Context(), "GET", nil))
					return down.Err
				}}), grpc.StreamInterceptor(grpcretry.StreamServerInterceptor())))
				var trailer metadata.MD
				require.Error(t, r.call(grpc.Trailer(&trailer)))
				s.saw(len(c.script))

				switch got := append(trailer.Get("grpc-retry-pushback-ms"), "")[0]; c.pushback {
				case "stop":
					assert.Regexp(t, `^-\d+$`, got)
				default:
					assert.Equal(t, c.pushback, got)
				}
			})
		})
	}
}
