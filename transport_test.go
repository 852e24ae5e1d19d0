package grpcretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/httpserver"
)

func hangUp(_ http.ResponseWriter, req *http.Request) { _ = httpserver.ConnOf(req).Close() }

// keepSilent must not just return, or its empty 200 could race the client's leaving.
func keepSilent(w http.ResponseWriter, req *http.Request) {
	<-req.Context().Done()
	abortResponse(w, req)
}

// writeFrame sends an HTTP/2 frame that a handler has no way to ask for.
func writeFrame(frame ...byte) http.HandlerFunc {
	return func(_ http.ResponseWriter, req *http.Request) {
		time.Sleep(ms) // for the server to finish its own frames
		_, _ = httpserver.ConnOf(req).Write(frame)
		<-req.Context().Done()
	}
}

var (
	refuseFirstStream   = writeFrame(0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, 7)
	excludeFirstStream  = writeFrame(0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
	excludeLaterStreams = writeFrame(0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0)
)

func TestTransportRetriesByStatus(t *testing.T) {
	for code, requests := range map[int]int{200: 1, 204: 1, 304: 1, 400: 1, 404: 1, 408: 1, 429: 3, 500: 3, 502: 3, 503: 3, 504: 3, 505: 1} {
		eachHTTPVersion(t, fmt.Sprint(code), func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(reply(code, "1"), reply(code, "2"), reply(code, "3")))
			want := siteOutcome{code: code, body: fmt.Sprint(requests)}
			if code == http.StatusNoContent || code == http.StatusNotModified {
				want.body = ""
			}
			assert.Equal(t, want, s.get())
			s.sawAt([]time.Duration{0, 100 * ms, 300 * ms}[:requests]...)
		})
	}
}

func TestTransportRepeatsOnlyWhatIsSafe(t *testing.T) {
	faults := map[string]http.HandlerFunc{"hang-up": hangUp, "abort": abortResponse, "500": reply500, "502": reply502, "429": reply(429, "")}
	for _, c := range []struct {
		method, key string
		atMostOnce  bool
		retried     string // the faults that are
	}{
		{method: "GET", retried: "hang-up abort 500 502 429"},
		{method: "PUT", retried: "hang-up abort 500 502 429"},
		{method: "DELETE", retried: "hang-up abort 500 502 429"},
		{method: "POST", key: "k", retried: "hang-up abort 500 502 429"},
		{method: "POST", retried: "429"},
		{method: "PATCH", retried: "429"},
		{method: "PURGE", retried: "429"},
		{method: "GET", atMostOnce: true},
		{method: "POST", key: "k", atMostOnce: true},
	} {
		for name, fault := range faults {
			eachHTTPVersion(t, fmt.Sprintf("%v after %s", c, name), func(t *testing.T, http2 bool) {
				s := newSite(t, http2, play(fault), grpcretry.AtMostOnce(c.atMostOnce))
				req := newRequest(t.Context(), c.method, strings.NewReader("order"))
				if c.key != "" {
					req.Header.Set("Idempotency-Key", c.key)
				}
				got := fetch(s.client, req)
				if strings.Contains(c.retried, name) {
					assert.Equal(t, gotOK, got)
					assert.Equal(t, []siteArrival{{0, "order"}, {100 * ms, "order"}}, s.arrivals.all())
					return
				}
				if s.saw(1); name == "hang-up" || name == "abort" {
					assertReason(t, got.err, grpcretry.ErrMaybeSent, 1)
				} else {
					assert.Equal(t, name, fmt.Sprint(got.code))
				}
			})
		}
	}
}

func TestAtMostOnceStopsTheSilentRetryOfNetHTTP(t *testing.T) {
	requests := map[string]func(context.Context) *http.Request{
		"GET":             func(ctx context.Context) *http.Request { return newRequest(ctx, "GET", nil) },
		"POST of nothing": func(ctx context.Context) *http.Request { return newRequest(ctx, "POST", nil) },
		"POST":            func(ctx context.Context) *http.Request { return newRequest(ctx, "POST", strings.NewReader("order")) },
	}
	for name, build := range requests {
		for _, control := range []bool{true, false} {
			eachHTTPVersion(t, fmt.Sprintf("%s, net/http alone %v", name, control), func(t *testing.T, http2 bool) {
				slow := func(http.ResponseWriter, *http.Request) { time.Sleep(ms) }
				script := play(slow, slow, slow, hangUp)
				if http2 {
					script = play(refuseFirstStream)
				}
				s := newSite(t, http2, script, grpcretry.AtMostOnce(true))
				for range len(script) - 1 { // leaves idle connections, ready for a resend
					go s.get()
				}
				time.Sleep(10 * ms)

				req := build(t.Context())
				req.Header.Set("Idempotency-Key", "k")
				if control {
					assert.Equal(t, gotOK, fetch(&http.Client{Transport: s.base}, req))
					s.saw(len(script) + 1)
					return
				}
				assertReason(t, fetch(s.client, req).err, grpcretry.ErrMaybeSent, 1)
				s.saw(len(script))
				assert.Equal(t, gotOK, s.get())
			})
		}
	}
}

func TestAtMostOnceLetsABaseMakeTwoRequests(t *testing.T) {
	eachHTTPVersion(t, "a challenge", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(reply(401, "")), grpcretry.AtMostOnce(true))
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			challenge, err := s.base.RoundTrip(req)
			require.NoError(t, err)
			require.NoError(t, challenge.Body.Close())
			return s.base.RoundTrip(req)
		}))
		assert.Equal(t, gotOK, s.get())
		s.saw(2)
	})
}

func TestAtMostOnceRetriesARequestThatGoAwayExcluded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, true, play(excludeFirstStream), grpcretry.AtMostOnce(true))
		assert.Equal(t, gotOK, s.post())
		s.saw(2)
	})
}

func TestTransportRetriesAWriteOnlyOnProofThatItWasUnsent(t *testing.T) {
	eachHTTPVersion(t, "a refused dial", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, nil, grpcretry.AtMostOnce(true))
		s.stopFor(150 * ms)
		assert.Equal(t, gotOK, s.post())
		s.sawAt(300 * ms)
	})
	eachHTTPVersion(t, "a base that does not trace", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(hangUp))
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			return s.base.RoundTrip(req.WithContext(t.Context()))
		}))
		assertReason(t, s.post().err, grpcretry.ErrMaybeSent, 1)
		s.saw(1)
	})
	runInSynctest(t, "a refusal that follows a silent retry", func(t *testing.T) {
		var s *siteRig
		s = newSite(t, false, play(reply200, func(_ http.ResponseWriter, req *http.Request) {
			go s.Stop()
			keepSilent(nil, req)
		}), grpcretry.AtMostOnce(true))
		s.get()
		assertReason(t, s.get().err, grpcretry.ErrMaybeSent, 1)
		s.saw(2)
	})
}

func TestTransportObeysRetryAfter(t *testing.T) {
	const epoch = "Sat, 01 Jan 2000 00:00:0" // where synctest's clock starts
	for name, c := range map[string]struct {
		header []string
		retry  time.Duration // zero for none
	}{
		"seconds":               {[]string{"Retry-After", "3"}, 3 * time.Second},
		"a fraction":            {[]string{"Retry-After", "1.5"}, 1500 * ms},
		"not a number":          {[]string{"Retry-After", "Inf"}, 100 * ms},
		"two points":            {[]string{"Retry-After", "1.5.1"}, 100 * ms},
		"a date":                {[]string{"Retry-After", epoch + "4 GMT"}, 4 * time.Second},
		"a date, with no Date":  {[]string{"Retry-After", epoch + "4 GMT", "Date", ""}, 4 * time.Second},
		"a clock that is ahead": {[]string{"Retry-After", epoch + "9 GMT", "Date", epoch + "7 GMT"}, 2 * time.Second},
		"a past date":           {[]string{"Retry-After", "Fri, 31 Dec 1999 23:00:00 GMT"}, 100 * ms},
		"zero":                  {[]string{"Retry-After", "0"}, 100 * ms},
		"negative":              {[]string{"Retry-After", "-5"}, 100 * ms},
		"nonsense":              {[]string{"Retry-After", "soon"}, 100 * ms},
		"too long":              {[]string{"Retry-After", "61"}, 0},
		"an overflow":           {[]string{"Retry-After", strings.Repeat("9", 30)}, 0},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			s := newSite(t, false, play(reply(503, "later", c.header...)))
			if got := s.get(); c.retry == 0 {
				assert.Equal(t, siteOutcome{code: 503, body: "later"}, got)
				s.sawAt(0)
			} else {
				assert.Equal(t, gotOK, got)
				s.sawAt(0, c.retry)
			}
		})
	}
}

func TestAClassifierMaySetRetryAfter(t *testing.T) {
	inTwoSeconds := grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
		if upstream, ok := errors.AsType[*grpcretry.UpstreamError](a.Err); ok {
			upstream.RetryAfter = 2 * time.Second
		}
		return grpcretry.Retryable
	})
	runInSynctest(t, "in place of the header's", func(t *testing.T) {
		s := newSite(t, false, play(reply(429, "", "Retry-After", "3600")), inTwoSeconds)
		assert.Equal(t, gotOK, s.get())
		s.sawAt(0, 2*time.Second)
	})
	runInSynctest(t, "and a 503 is then no missing backend", func(t *testing.T) {
		busy := reply(503, "")
		s := newWorkingSite(t, false, play(busy, busy, busy), inTwoSeconds)
		assert.Equal(t, 503, s.get().code)
		s.sawAt(0, 0, 2*time.Second, 4*time.Second)
	})
}

func TestAnEndedContextKeepsItsCause(t *testing.T) {
	// As in an errgroup, the cause is the failure of another call.
	cause := fmt.Errorf("a sibling: %w", context.DeadlineExceeded)
	for name, after := range map[string]time.Duration{"before the call": 0, "in a wait": 50 * ms} {
		runInSynctest(t, name, func(t *testing.T) {
			events, observer := observe()
			s := newSite(t, false, play(hangUp), observer)
			ctx, cancel := context.WithCancelCause(t.Context())
			time.AfterFunc(after, func() { cancel(cause) })
			synctest.Wait()
			err := fetch(s.client, newRequest(ctx, "GET", nil)).err
			assert.ErrorIs(t, err, cause)
			assert.ErrorIs(t, err, context.Canceled)
			assert.Equal(t, codes.Canceled, status.Code(err))
			if after == 0 {
				s.saw(0)
			} else {
				s.saw(1)
				assert.Equal(t, context.Canceled, events.all()[1].Reason)
			}
		})
	}
}

func TestTransportStopsWithItsCaller(t *testing.T) {
	errLeft := errors.New("the user left")
	for name, fault := range map[string]http.HandlerFunc{"in an attempt": keepSilent, "in a wait": reply500} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(fault))
			ctx, cancel := context.WithCancelCause(t.Context())
			time.AfterFunc(50*ms, func() { cancel(errLeft) })
			err := fetch(s.client, newRequest(ctx, "GET", nil)).err
			assert.ErrorIs(t, err, context.Canceled)
			if name == "in a wait" || !http2 { // net/http itself gives no cause for HTTP/2
				assert.ErrorIs(t, err, errLeft)
				assert.Equal(t, 1, strings.Count(err.Error(), errLeft.Error()), "%v", err)
			}
			assert.False(t, os.IsTimeout(err))
			assert.Equal(t, 50*ms, time.Since(s.start))
			s.saw(1)
		})
	}
	eachHTTPVersion(t, "a deadline too near for a retry", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(reply500))
		s.client.Timeout = 50 * ms
		assert.Equal(t, siteOutcome{code: 500, body: "broken"}, s.get())
		s.saw(1)
	})
}

func TestTransportTimeoutsShowAsTimeouts(t *testing.T) {
	for name, c := range map[string]struct {
		opts     options
		prepare  func(*siteRig)
		requests int
	}{
		"attempt":         {opts: options{grpcretry.WithAttemptTimeout(time.Second)}, requests: 3},
		"call":            {opts: options{grpcretry.WithCallTimeout(time.Second)}, requests: 2},
		"client":          {prepare: func(s *siteRig) { s.client.Timeout = time.Second }, requests: 2},
		"response header": {prepare: func(s *siteRig) { s.base.ResponseHeaderTimeout = time.Second }, requests: 3},
	} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(reply(500, "", "Connection", "close"), keepSilent, keepSilent), c.opts...)
			if c.prepare != nil {
				c.prepare(s)
			}
			err := s.get().err
			assert.True(t, os.IsTimeout(err), "%v", err)
			s.saw(c.requests)
		})
	}
}

func TestTransportLeavesOtherErrorsUntouched(t *testing.T) {
	for name, c := range map[string]struct {
		err  error
		opts options
	}{
		"an unknown host": {err: &net.DNSError{Name: "example.com", IsNotFound: true}},
		"the base's own":  {err: errors.New("no token")},
		"a gRPC status":   {err: status.Error(codes.PermissionDenied, "no token")},
		"disabled":        {err: io.EOF, opts: options{grpcretry.Disable()}},
	} {
		runInSynctest(t, name, func(t *testing.T) {
			attempts := 0
			transport := mustNew(t, c.opts...).Transport(roundTripperFunc(func(*http.Request) (*http.Response, error) {
				attempts++
				return nil, c.err
			}))
			_, err := transport.RoundTrip(newRequest(t.Context(), "GET", nil)) //nolint:bodyclose // There is none.
			assert.Same(t, c.err, err)
			assert.Equal(t, 1, attempts)
		})
	}
	runInSynctest(t, "giving up keeps the base's words", func(t *testing.T) {
		s := newSite(t, false, nil)
		s.stop()
		err := s.get().err
		assertReason(t, err, grpcretry.ErrMaxAttempts, 3)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		assert.ErrorContains(t, err, "dial tcp")
	})
}

func TestTransportSurvivesBadInput(t *testing.T) {
	var resp *http.Response
	transport := mustNew(t).Transport(roundTripperFunc(func(*http.Request) (*http.Response, error) { return resp, nil }))
	client := &http.Client{Transport: transport}
	assert.ErrorContains(t, fetch(client, newRequest(t.Context(), "GET", nil)).err, "neither a response nor an error")

	resp = &http.Response{StatusCode: http.StatusTeapot}
	assert.Equal(t, siteOutcome{code: http.StatusTeapot}, fetch(client, newRequest(t.Context(), "GET", nil)))

	body := newCountedBody("order")
	_, err := transport.RoundTrip(&http.Request{Body: body}) //nolint:bodyclose // There is none.
	assert.ErrorContains(t, err, "no URL")
	assert.EqualValues(t, 1, body.closes.Load())
}

func TestTransportFollowsUpdateAndTheClassifier(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, false, play(reply500, reply(409, "", "X-Try-Again", "yes"), reply500))
		require.NoError(t, s.retrier.Update(grpcretry.Disable()))
		assert.Equal(t, 500, s.get().code)
		s.saw(1)

		require.NoError(t, s.retrier.Update(grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
			if len(a.Header.Get("X-Try-Again")) > 0 {
				return grpcretry.Retryable
			}
			return grpcretry.Terminal
		})))
		assert.Equal(t, 500, s.get().code)
		s.saw(3)
	})
}

func TestTransportDoesNotHedge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, false, play(func(w http.ResponseWriter, req *http.Request) {
			time.Sleep(time.Second)
			reply(http.StatusOK, "ok")(w, req)
		}), hedged)
		assert.Equal(t, gotOK, s.get())
		s.saw(1)
	})
}

func TestTransportWorksWithTheRestOfNetHTTP(t *testing.T) {
	eachHTTPVersion(t, "redirects", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(reply(429, ""), reply(307, "", "Location", "/b"), reply(303, "", "Location", "/c"), reply500))
		assert.Equal(t, gotOK, s.post())
		assert.Equal(t, []siteArrival{{0, "order"}, {100 * ms, "order"}, {100 * ms, "order"}, {100 * ms, ""}, {200 * ms, ""}}, s.arrivals.all())
	})
	eachHTTPVersion(t, "CloseIdleConnections", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, nil)
		s.get()
		s.get()
		synctest.Wait()
		s.client.CloseIdleConnections()
		s.get()
		dials, _ := s.Dials()
		assert.Equal(t, 2, dials)
		s.saw(3)
	})
	eachHTTPVersion(t, "the caller's trace", func(t *testing.T, http2 bool) {
		s, conns := newSite(t, http2, play(reply500)), 0
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { conns++ }})
		assert.Equal(t, gotOK, fetch(s.client, newRequest(ctx, "GET", nil)))
		assert.Equal(t, 2, conns)
		s.saw(2)
	})
}
