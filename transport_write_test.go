package grpcretry_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// send makes a request with a body and the header.
func (s *siteRig) send(method string, header http.Header) siteOutcome {
	req := newRequest(s.t.Context(), method, strings.NewReader("order"))
	req.Header = header
	return fetch(s.client, req)
}

func TestTransportHeedsTheMarkOfNetHTTP(t *testing.T) {
	for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
		for _, value := range [][]string{nil, {""}, {"k"}} {
			eachHTTPVersion(t, fmt.Sprintf("%s %q", name, value), func(t *testing.T, http2 bool) {
				s := newSite(t, http2, play(reply500, func(w http.ResponseWriter, req *http.Request) {
					assert.Equal(t, value, req.Header[name])
					reply200(w, req)
				}))
				assert.Equal(t, gotOK, s.send("POST", http.Header{name: value}))
				s.saw(2)
			})
		}
	}
}

func TestAWriteWithAPreconditionIsNotRepeated(t *testing.T) {
	failed := reply(http.StatusPreconditionFailed, "")
	for _, name := range []string{"If-Match", "If-None-Match", "If-Unmodified-Since"} {
		for _, method := range []string{"PUT", "DELETE"} {
			eachHTTPVersion(t, method+" with "+name, func(t *testing.T, http2 bool) {
				s := newSite(t, http2, play(hangUp, failed))
				assertReason(t, s.send(method, http.Header{name: {"1"}}).err, grpcretry.ErrMaybeSent, 1)
				s.saw(1)
			})
		}
	}
	for name, c := range map[string]struct {
		method string
		header http.Header
		fault  http.HandlerFunc
	}{
		"a read":         {"GET", http.Header{"If-None-Match": {"1"}}, hangUp},
		"a marked write": {"PUT", http.Header{"If-Match": {"1"}, "Idempotency-Key": {"k"}}, hangUp},
		"after 429":      {"PUT", http.Header{"If-Match": {"1"}}, reply(429, "")},
	} {
		runInSynctest(t, "but for "+name, func(t *testing.T) {
			s := newSite(t, false, play(c.fault))
			assert.Equal(t, gotOK, s.send(c.method, c.header))
			s.saw(2)
		})
	}
}

func TestAKeyedRequestThatConflictsWithItself(t *testing.T) {
	conflict, gotConflict := reply(http.StatusConflict, "in use"), siteOutcome{code: http.StatusConflict, body: "in use"}
	keyed := http.Header{"Idempotency-Key": {"k"}}

	for name, fault := range map[string]http.HandlerFunc{"a lost reply": hangUp, "504": reply(504, "")} {
		eachHTTPVersion(t, "is retried after "+name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(fault, conflict))
			assert.Equal(t, gotOK, s.send("POST", keyed))
			s.sawAt(0, 100*ms, 300*ms)
		})
	}
	runInSynctest(t, "is retried after net/http's own retry", func(t *testing.T) {
		s := newWorkingSite(t, false, play(hangUp, conflict))
		assert.Equal(t, gotOK, s.send("POST", keyed))
		s.sawAt(0, 0, 0, 100*ms)
	})
	for name, c := range map[string]struct {
		opts     options
		attempts int
	}{
		"the attempt limit": {nil, 3},
		"the deadline":      {options{grpcretry.WithCallTimeout(200 * ms)}, 2},
	} {
		runInSynctest(t, "may have run, at "+name, func(t *testing.T) {
			events, observer := observe()
			s := newSite(t, false, play(hangUp, conflict, conflict), append(c.opts, observer)...)
			err := s.send("POST", keyed).err
			assertReason(t, err, grpcretry.ErrMaybeSent, c.attempts)
			assert.ErrorContains(t, err, "409")
			assert.ErrorIs(t, events.all()[c.attempts-1].Reason, grpcretry.ErrMaybeSent)
			s.saw(c.attempts)
		})
	}
	for name, c := range map[string]struct {
		header http.Header
		before []http.HandlerFunc
		down   time.Duration
	}{
		"on the first attempt":   {header: keyed},
		"after 429":              {header: keyed, before: play(reply(429, ""))},
		"after a refused dial":   {header: keyed, down: 50 * ms},
		"with no key to collide": {header: http.Header{"Idempotency-Key": nil}, before: play(hangUp)},
	} {
		runInSynctest(t, "is a true conflict "+name, func(t *testing.T) {
			s := newSite(t, false, append(c.before, conflict))
			if c.down > 0 {
				s.stopFor(c.down)
			}
			assert.Equal(t, gotConflict, s.send("POST", c.header))
			s.saw(len(c.before) + 1)
		})
	}
}

func TestARetryable4xxCountsAsNotProcessed(t *testing.T) {
	everything := grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Retryable })
	for code, requests := range map[int]int{403: 2, 408: 2, 499: 2, 500: 1, 529: 1} {
		runInSynctest(t, fmt.Sprint(code), func(t *testing.T) {
			s := newSite(t, false, play(reply(code, "")), everything)
			assert.Equal(t, requests == 2, s.post() == gotOK)
			s.saw(requests)
		})
	}
}

// A server that shuts down gracefully stops listening, and sends GOAWAY. net/http then
// resends each request that the server did not take up, and that dial is refused.
func TestAPostSurvivesAGracefulHTTP2Restart(t *testing.T) {
	for name, body := range map[string]string{"with a body": "order", "with none": ""} {
		runInSynctest(t, name, func(t *testing.T) {
			var s *siteRig
			s = newWorkingSite(t, true, play(func(w http.ResponseWriter, req *http.Request) {
				s.RefuseDials()
				excludeLaterStreams(w, req)
			}))
			time.AfterFunc(time.Second, func() { s.stopFor(0) })
			assert.Equal(t, gotOK, fetch(s.client, newRequest(t.Context(), "POST", strings.NewReader(body))))
			s.saw(3)
		})
	}
	runInSynctest(t, "but not if the base has had an answer to it", func(t *testing.T) {
		s := newSite(t, true, play(reply(http.StatusSeeOther, "")))
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			redirect, err := s.base.RoundTrip(req)
			require.NoError(t, err)
			require.NoError(t, redirect.Body.Close())
			s.stopFor(50 * ms)
			return s.base.RoundTrip(newRequest(req.Context(), "GET", nil))
		}))
		assertReason(t, s.post().err, grpcretry.ErrMaybeSent, 1)
		s.saw(1)
	})
}

func TestAPostThatItsBaseTookFurtherIsNotRepeated(t *testing.T) {
	runInSynctest(t, "the base adds a key, and net/http's own retry cannot connect", func(t *testing.T) {
		var s *siteRig
		s = newWorkingSite(t, false, play(func(w http.ResponseWriter, req *http.Request) {
			s.RefuseDials()
			hangUp(w, req)
		}))
		restart := time.AfterFunc(time.Second, func() { s.stopFor(0) })
		defer restart.Stop()
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.Header.Set("Idempotency-Key", time.Now().String())
			return s.base.RoundTrip(req)
		}))
		assertReason(t, s.post().err, grpcretry.ErrMaybeSent, 1)
		s.saw(2)
	})
	for redirect, want := range map[int]struct{ code, requests int }{
		http.StatusSeeOther:          {http.StatusTooManyRequests, 2},
		http.StatusTemporaryRedirect: {http.StatusOK, 3}, // which leaves the write to the next request
	} {
		runInSynctest(t, fmt.Sprint("the base follows ", redirect, " to a 429"), func(t *testing.T) {
			s := newSite(t, false, play(reply(redirect, "", "Location", "/orders/1"), reply(429, "")))
			s.client.Transport = s.retrier.Transport(roundTripperFunc((&http.Client{Transport: s.base}).Do))
			assert.Equal(t, want.code, s.post().code)
			s.saw(want.requests)
		})
	}
}

func TestARetryStartsFromTheCallersHeader(t *testing.T) {
	for _, fields := range []int{0, 1, 40} {
		runInSynctest(t, fmt.Sprint(fields, " fields"), func(t *testing.T) {
			header := http.Header{}
			for i := range fields {
				header.Set(fmt.Sprint("Field-", i), "caller")
			}
			want := slices.Repeat([]http.Header{header.Clone()}, 3)

			var got []http.Header
			s := newSite(t, false, play(reply500, reply500))
			s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
				got = append(got, req.Header.Clone())
				req.Header.Add("Field-0", "base")
				return s.base.RoundTrip(req)
			}))
			assert.Equal(t, gotOK, s.send("PUT", header))
			assert.Equal(t, want, got)
			s.saw(3)
		})
	}
}
