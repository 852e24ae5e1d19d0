package otelretry_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// refusals is a RoundTripper that answers 429, and counts.
type refusals int

func (n *refusals) RoundTrip(req *http.Request) (*http.Response, error) {
	*n++
	return &http.Response{StatusCode: http.StatusTooManyRequests, Body: http.NoBody, Request: req}, nil
}

// httpClient returns a function that makes a request of two attempts, and their count.
func (s *sdk) httpClient(opts ...grpcretry.Option) (request func(ctx context.Context, method, host string), attempts *refusals) {
	retrier, err := grpcretry.New(append(opts, s.telemetry, grpcretry.WithMaxAttempts(2), grpcretry.WithBackoff(0, 0))...)
	require.NoError(s.t, err)
	attempts = new(refusals)
	transport := retrier.Transport(attempts)
	return func(ctx context.Context, method, host string) {
		secrets := &url.URL{Scheme: "https", User: url.UserPassword("secret", "secret"), Host: host, Path: "/secret", RawQuery: "secret"}
		resp, err := transport.RoundTrip((&http.Request{Method: method, URL: secrets, Header: http.Header{}}).WithContext(ctx))
		require.NoError(s.t, err)
		require.NoError(s.t, resp.Body.Close())
	}, attempts
}

func TestHTTPLabels(t *testing.T) {
	for name, tc := range map[string]struct{ method, host, wantMethod, wantTarget string }{
		"standard":        {http.MethodGet, "shop.example:8443", "GET", "shop.example:8443"},
		"made-up method":  {"FROB", "shop.example", "other", "shop.example"},
		"impossible host": {http.MethodGet, strings.Repeat("a", 300), "GET", "other"},
	} {
		bubble(t, name, func(t *testing.T) {
			s := newSDK(t)
			request, attempts := s.httpClient()
			events := s.traced(func(ctx context.Context) { request(ctx, tc.method, tc.host) })
			assert.EqualValues(t, 2, *attempts)

			with := func(pairs ...any) attrs { return labels(tc.wantMethod, append(pairs, "grpc.target", tc.wantTarget)...) }
			assert.Equal(t, points{
				liveRetries: {{with("http.response.status_code", int64(429), "grpcretry.cause", "backoff"), 1, 0}},
				retries:     {{with(), 1, 1}},
				retryDelay:  {{with(), 1, 0}},
				givenUp:     {{with("grpcretry.reason", "max_attempts"), 1, 0}},
			}, s.points())
			require.Len(t, events, 1)
			assert.Equal(t, tc.host, events[0].attrs["grpc.target"])
			assert.NotContains(t, fmt.Sprint(events), "secret")
		})
	}
}

func TestACrawlerIsBounded(t *testing.T) {
	hosts := 5000
	if os.Getenv("CI_SLOW") != "" {
		hosts = 100_000
	}
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		var log strings.Builder
		request, attempts := s.httpClient(grpcretry.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		for i := range hosts {
			request(t.Context(), http.MethodGet, fmt.Sprintf("host%d.example", i))
		}
		request(t.Context(), http.MethodGet, "host0.example")
		assert.EqualValues(t, 2*(hosts+1), *attempts)
		assert.Equal(t, 100, strings.Count(log.String(), "\n"))

		require.Len(t, s.points(), 4)
		for name, series := range s.points() {
			byTarget := map[any]int{}
			for _, p := range series {
				byTarget[p.labels["grpc.target"]] = p.count
			}
			assert.Len(t, series, 101, name)
			assert.Equal(t, []int{2, hosts - 100}, []int{byTarget["host0.example"], byTarget["other"]}, name)
		}

		r := newRig(t, steps(down), s.dialOptions()...)
		require.NoError(t, r.unary(t.Context()))
		r.saw(2)
		assert.Contains(t, s.points()[retries], point{labels(service + "Unary"), 1, 1}, "hosts do not crowd out connections")
	})
}
