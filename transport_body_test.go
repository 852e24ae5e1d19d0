package grpcretry_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

func TestTransportSendsABodyWholeOrNotAgain(t *testing.T) {
	large := strings.Repeat("0123456789", 100_000)
	eachHTTPVersion(t, "with GetBody", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(reply500, abortResponse))
		assert.Equal(t, gotOK, fetch(s.client, newRequest(t.Context(), "PUT", strings.NewReader(large))))
		s.saw(3)
		for _, a := range s.arrivals.all() {
			assert.True(t, a.body == large) //nolint:testifylint // Equal would print a megabyte.
		}
	})
	for name, fault := range map[string]http.HandlerFunc{"500": reply500, "429": reply(429, ""), "a hang-up": hangUp} {
		eachHTTPVersion(t, "no GetBody, after "+name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(fault))
			assert.NotEqual(t, gotOK, fetch(s.client, newRequest(t.Context(), "PUT", newCountedBody("order"))))
			s.saw(1)
		})
	}
	eachHTTPVersion(t, "no GetBody, unsent", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, nil)
		s.stopFor(150 * ms)
		assert.Equal(t, gotOK, fetch(s.client, newRequest(t.Context(), "POST", newCountedBody("order"))))
		assert.Equal(t, []siteArrival{{300 * ms, "order"}}, s.arrivals.all())
	})
	runInSynctest(t, "no GetBody, unsent but read by the base", func(t *testing.T) {
		s := newSite(t, false, nil)
		s.stopFor(50 * ms)
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			_, _ = req.Body.Read(make([]byte, 1))
			return s.base.RoundTrip(req)
		}))
		assert.Error(t, fetch(s.client, newRequest(t.Context(), "PUT", newCountedBody("order"))).err)
		s.saw(0)
	})
	eachHTTPVersion(t, "GetBody fails", func(t *testing.T, http2 bool) {
		s, errGone := newSite(t, http2, play(hangUp, reply500)), errors.New("the file is gone")
		put := func() siteOutcome {
			req := newRequest(t.Context(), "PUT", newCountedBody("order"))
			req.GetBody = func() (io.ReadCloser, error) { return nil, errGone }
			return fetch(s.client, req)
		}
		assert.ErrorIs(t, put().err, errGone)
		assert.Equal(t, siteOutcome{code: 500, body: "broken"}, put())
		s.saw(2)
	})
}

func TestTransportClosesEachBodyOnceAndLeavesTheRequestAlone(t *testing.T) {
	for name, c := range map[string]struct {
		script   []http.HandlerFunc
		opts     options
		down     time.Duration
		deadline time.Duration
		requests [2]int // without GetBody, and with
	}{
		"success":              {requests: [2]int{1, 1}},
		"saved":                {script: play(reply500, hangUp), requests: [2]int{1, 3}},
		"given up":             {script: play(reply500, reply500, reply500), requests: [2]int{1, 3}},
		"at most once":         {script: play(hangUp), opts: options{grpcretry.AtMostOnce(true)}, requests: [2]int{1, 1}},
		"refused at first":     {down: 150 * ms, requests: [2]int{1, 1}},
		"refused for good":     {down: time.Hour},
		"expired beforehand":   {deadline: -1},
		"expired in the wait":  {down: time.Hour, deadline: time.Second, opts: options{grpcretry.WithStartupWait(time.Minute)}},
		"expired in a request": {script: play(keepSilent), deadline: time.Second, requests: [2]int{1, 1}},
	} {
		for i, kind := range []string{", no GetBody", ", GetBody"} {
			eachHTTPVersion(t, name+kind, func(t *testing.T, http2 bool) {
				s, ctx := newSite(t, http2, c.script, c.opts...), t.Context()
				if c.down > 0 {
					s.stopFor(c.down)
				}
				if c.deadline != 0 {
					ctx = within(t, c.deadline)
				}
				bodies := []*countedBody{newCountedBody("order")}
				req := newRequest(ctx, "PUT", bodies[0])
				if req.Header.Set("Authorization", "key"); i == 1 {
					req.GetBody = func() (io.ReadCloser, error) {
						bodies = append(bodies, newCountedBody("order"))
						return bodies[len(bodies)-1], nil
					}
				}
				before := req.Clone(ctx)

				if resp, err := s.client.Transport.RoundTrip(req); err == nil {
					assert.Same(t, req, resp.Request)
					require.NoError(t, resp.Body.Close())
				}
				s.saw(c.requests[i])
				for _, body := range bodies {
					assert.EqualValues(t, 1, body.closes.Load())
				}
				assert.Equal(t, i == 1, req.GetBody != nil)
				req.GetBody, before.GetBody = nil, nil // functions never compare equal
				assert.Equal(t, before, req)
			})
		}
	}
}

// drip answers with a line after each pause, for as long as the client listens.
func drip(code int, line string, pause time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		w.WriteHeader(code)
		for req.Context().Err() == nil {
			if _, err := io.WriteString(w, line); err != nil {
				return
			}
			w.(http.Flusher).Flush()
			select {
			case <-time.After(pause):
			case <-req.Context().Done():
			}
		}
		abortResponse(w, req) // returning would end the body, and a leaving client might still read that
	}
}

func TestAnErrorBodyDoesNotStallARetry(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"huge":    reply(500, strings.Repeat("x", 16<<20)),
		"endless": drip(500, strings.Repeat("x", 8<<10), 0),
		"slow":    drip(500, "x", ms),
		"stalled": drip(500, "x", time.Hour),
	} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(fault))
			assert.Equal(t, gotOK, s.get())
			s.sawAt(0, 100*ms)
		})
	}
	eachHTTPVersion(t, "with no backoff", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(drip(500, "x", time.Hour)), grpcretry.WithBackoff(0, 0))
		assert.Equal(t, gotOK, s.get())
		s.sawAt(0, 20*ms)
	})
}

func TestRetriesReuseTheConnection(t *testing.T) {
	page := reply(500, strings.Repeat("x", 50<<10))
	for _, backoff := range []time.Duration{0, 100 * ms} {
		eachHTTPVersion(t, backoff.String(), func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(page, page), grpcretry.WithBackoff(backoff, backoff))
			assert.Equal(t, gotOK, s.get())
			s.saw(3)
			dials, _ := s.Dials()
			assert.Equal(t, 1, dials)
		})
	}
	runInSynctest(t, "and free it for others while they wait", func(t *testing.T) {
		s := newSite(t, false, play(page))
		s.base.MaxConnsPerHost = 1
		time.AfterFunc(10*ms, func() { s.get() })
		assert.Equal(t, gotOK, s.get())
		s.sawAt(0, 10*ms, 100*ms)
	})
}

func TestGivingUpAfterAWaitKeepsTheResponse(t *testing.T) {
	for name, body := range map[string]string{"small": "broken", "beyond what is read ahead": strings.Repeat("0123456789", 50_000)} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			events, observer := observe()
			s := newSite(t, http2, play(reply(500, body)), slices.Concat(refusedFor3s, options{observer, grpcretry.WithCallTimeout(time.Minute)})...)
			got := s.get()
			require.NoError(t, got.err)
			assert.Equal(t, 500, got.code)
			assert.True(t, got.body == body) //nolint:testifylint // Equal would print it all.
			assert.Equal(t, 3100*ms, time.Since(s.start))
			assert.ErrorIs(t, events.all()[1].Reason, grpcretry.ErrBudgetExhausted)
			s.saw(1)
		})
	}
	eachHTTPVersion(t, "still arriving", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(drip(500, "line", time.Hour)), refusedFor3s...)
		resp, err := s.client.Get(siteURL)
		require.NoError(t, err)
		_, err = io.ReadFull(resp.Body, make([]byte, 4))
		require.NoError(t, err)
		assert.Less(t, time.Since(s.start), time.Minute)
		require.NoError(t, resp.Body.Close())
		s.saw(1)
	})
}

var transportTimeouts = map[string]grpcretry.Option{
	"call timeout":    grpcretry.WithCallTimeout(10 * time.Second),
	"attempt timeout": grpcretry.WithAttemptTimeout(10 * time.Second),
}

func TestTimeoutsLastUntilTheBodyIsClosed(t *testing.T) {
	for name, timeout := range transportTimeouts {
		eachHTTPVersion(t, name+" ends a stream", func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(reply500, drip(200, "x", 3*time.Second)), timeout)
			got := s.get()
			assert.Equal(t, "xxxx", got.body)
			assert.ErrorIs(t, got.err, context.DeadlineExceeded)
			s.saw(2)
		})
		runInSynctest(t, name+" is released by Close", func(t *testing.T) {
			var ctx context.Context
			client := http.Client{Transport: mustNew(t, timeout).Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
				ctx = req.Context()
				return &http.Response{StatusCode: http.StatusOK, Body: newCountedBody("ok")}, nil
			}))}
			resp, err := client.Get(siteURL)
			require.NoError(t, err)
			require.NoError(t, ctx.Err())
			require.NoError(t, resp.Body.Close())
			assert.ErrorIs(t, ctx.Err(), context.Canceled)
		})
	}
}

func TestABodyThatHasEndedHoldsNoContext(t *testing.T) {
	for _, method := range []string{"GET", "HEAD"} {
		runInSynctest(t, method, func(t *testing.T) {
			var ctx context.Context
			s := newSite(t, false, play(reply500))
			s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
				ctx = req.Context()
				return s.base.RoundTrip(req)
			}))
			resp, err := s.client.Do(newRequest(t.Context(), method, nil))
			require.NoError(t, err)
			if method == "GET" {
				_, err = io.ReadAll(resp.Body)
				require.NoError(t, err)
			}
			assert.ErrorIs(t, ctx.Err(), context.Canceled)
			require.NoError(t, resp.Body.Close())
			s.saw(2)
		})
	}
}

func TestTransportStreamsAResponse(t *testing.T) {
	eachHTTPVersion(t, "as it arrives", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(reply500, drip(200, "x", time.Second)))
		resp, err := s.client.Get(siteURL)
		require.NoError(t, err)
		for i := range 3 {
			_, err = io.ReadFull(resp.Body, make([]byte, 1))
			require.NoError(t, err)
			assert.Equal(t, 100*ms+time.Duration(i)*time.Second, time.Since(s.start))
		}
		require.NoError(t, resp.Body.Close())
		s.saw(2)
	})
	eachHTTPVersion(t, "a cut body is the caller's to see", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(inMidBody(hangUp)))
		got := s.get()
		assert.Equal(t, "half", got.body)
		assert.True(t, grpcretry.IsRetryable(got.err), "%v", got.err)
		s.saw(1)
	})
}

func TestAnUpgradedBodyStaysWritable(t *testing.T) {
	echo := func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		}
	}
	for name, opts := range map[string]options{
		"no options":     nil,
		"every wrapping": {transportTimeouts["call timeout"], transportTimeouts["attempt timeout"], grpcretry.AtMostOnce(true)},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSite(t, false, play(echo), opts...)
				s.stopFor(50 * ms)
				req := newRequest(t.Context(), "GET", nil)
				req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
				resp, err := s.client.Do(req)
				require.NoError(t, err)

				time.Sleep(time.Minute) // net/http has let go of the connection, and so have the timeouts
				_, err = io.WriteString(resp.Body.(io.Writer), "ping")
				require.NoError(t, err)
				require.NoError(t, resp.Body.(interface{ CloseWrite() error }).CloseWrite())
				got, err := io.ReadAll(resp.Body)
				require.NoError(t, err)
				assert.Equal(t, "ping", string(got))
				_ = resp.Body.Close()
				s.saw(1)
			})
		})
	}
}
