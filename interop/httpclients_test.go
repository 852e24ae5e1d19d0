package interop

import (
	"compress/gzip"
	"crypto/rand"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/google/go-github/v93/github"
	"github.com/klauspost/compress/gzhttp"
	"github.com/prometheus/client_golang/api"
	prometheus "github.com/prometheus/client_golang/api/prometheus/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

type faults = []http.HandlerFunc

func TestPrometheusClient(t *testing.T) {
	connect := func(t *testing.T, s *site) prometheus.API {
		client, err := api.NewClient(api.Config{Address: s.URL, RoundTripper: newRetrier(t).Transport(newBase(t))})
		require.NoError(t, err)
		return prometheus.NewAPI(client)
	}
	unavailable := respond(503, "not ready")
	answer := func(w http.ResponseWriter, req *http.Request) {
		assert.Equal(t, "up", req.PostFormValue("query"))
		respond(200, `{"status":"success","data":{"resultType":"scalar","result":[1,"7"]}}`)(w, req)
	}

	t.Run("a query is a POST that is safe to repeat", func(t *testing.T) {
		s := startSite(t, answer, loseReply, unavailable)
		value, _, _, err := connect(t, s).Query(bounded(t), "up", time.Now())
		require.NoError(t, err)
		assert.Equal(t, "scalar: 7 @[1]", value.String())
		assert.EqualValues(t, 3, s.requests.Load())
	})
	t.Run("a snapshot is not", func(t *testing.T) {
		s := startSite(t, loseReply)
		_, err := connect(t, s).Snapshot(bounded(t), false)
		assert.ErrorIs(t, err, grpcretry.ErrMaybeSent)
		assert.EqualValues(t, 1, s.requests.Load())
	})
	t.Run("the last answer becomes the client's own error", func(t *testing.T) {
		s := startSite(t, unavailable)
		_, _, _, err := connect(t, s).Query(bounded(t), "up", time.Now())
		var own *prometheus.Error
		require.ErrorAs(t, err, &own)
		assert.Equal(t, "not ready", own.Detail)
		assert.EqualValues(t, 3, s.requests.Load())
	})
}

func TestGitHubClient(t *testing.T) {
	connect := func(t *testing.T, s *site, opts ...grpcretry.Option) *github.IssuesService {
		client, err := github.NewClient(github.WithURLs(&s.URL, &s.URL), github.WithAuthToken("token"),
			github.WithTransport(newRetrier(t, opts...).Transport(newBase(t))))
		require.NoError(t, err)
		return client.Issues
	}
	answer := func(w http.ResponseWriter, req *http.Request) {
		assert.Equal(t, []string{"Bearer token"}, req.Header["Authorization"])
		if req.Method == http.MethodPost {
			body, _ := io.ReadAll(req.Body)
			assert.JSONEq(t, `{"title":"bug"}`, string(body))
		}
		respond(200, `{"number":7}`)(w, req)
	}
	secondaryLimit := respond(403, `{"documentation_url":"#secondary-rate-limits"}`, "Retry-After", "1")
	waitsOutLimits := grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
		if len(a.Header.Get("Retry-After")) > 0 {
			return grpcretry.Retryable
		}
		return grpcretry.Classify(a.Err)
	})

	t.Run("a read", func(t *testing.T) {
		s := startSite(t, answer, loseReply, respond(502, ""))
		issue, _, err := connect(t, s).Get(bounded(t), "shop", "api", 7)
		require.NoError(t, err)
		assert.Equal(t, 7, issue.GetNumber())
		assert.EqualValues(t, 3, s.requests.Load())
	})
	for name, c := range map[string]struct {
		fault    http.HandlerFunc
		opts     []grpcretry.Option
		wantType any // of the error, or nil for a success
	}{
		"a lost reply":                     {loseReply, nil, new(*grpcretry.Error)},
		"502":                              {respond(502, ""), nil, new(*github.ErrorResponse)},
		"429":                              {respond(429, ""), nil, nil},
		"403 for a limit":                  {secondaryLimit, nil, new(*github.AbuseRateLimitError)},
		"403 for a limit, with classifier": {secondaryLimit, []grpcretry.Option{waitsOutLimits}, nil},
	} {
		t.Run("a write after "+name, func(t *testing.T) {
			s := startSite(t, answer, c.fault)
			_, _, err := connect(t, s, c.opts...).Create(bounded(t), "shop", "api", github.CreateIssueRequest{Title: "bug"})
			if c.wantType == nil {
				assert.NoError(t, err)
				assert.EqualValues(t, 2, s.requests.Load())
			} else {
				assert.ErrorAs(t, err, c.wantType)
				assert.EqualValues(t, 1, s.requests.Load())
			}
		})
	}
}

func TestReverseProxy(t *testing.T) {
	echo := func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		respond(200, "got "+string(body))(w, req)
	}
	proxyTo := func(t *testing.T, s *site, opts ...grpcretry.Option) *httptest.Server {
		backend, err := url.Parse(s.URL)
		require.NoError(t, err)
		base := newBase(t)
		base.DisableKeepAlives = true // or a request could be written to a connection that the backend has just closed
		proxy := httputil.NewSingleHostReverseProxy(backend)
		proxy.Transport, proxy.ErrorLog = newRetrier(t, opts...).Transport(base), log.New(io.Discard, "", 0)
		front := httptest.NewServer(proxy)
		t.Cleanup(front.Close)
		return front
	}
	broken := respond(500, "broken")

	for name, c := range map[string]struct {
		method, body string
		faults       faults
		code         int
		reply        string
		requests     int
	}{
		"a GET is saved":                    {"GET", "", faults{loseReply, broken}, 200, "got ", 3},
		"the last answer is passed on":      {"GET", "", faults{broken, broken, broken}, 500, "broken", 3},
		"a POST is not repeated":            {"POST", "order", faults{loseReply}, 502, "", 1},
		"nor is a body that has no GetBody": {"PUT", "order", faults{broken}, 500, "broken", 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := startSite(t, echo, c.faults...)
			front := proxyTo(t, s)
			code, reply, err := fetch(t, front.Client(), c.method, front.URL, strings.NewReader(c.body))
			require.NoError(t, err)
			assert.Equal(t, []any{c.code, c.reply}, []any{code, reply})
			assert.EqualValues(t, c.requests, s.requests.Load())
		})
	}
	t.Run("a POST waits for a backend that restarts", func(t *testing.T) {
		s := startSite(t, echo)
		front := proxyTo(t, s, onFirstWait(grpcretry.CauseReconnect, s.restart))
		_, _, err := fetch(t, front.Client(), "GET", front.URL, nil)
		require.NoError(t, err)
		s.Close()

		_, reply, err := fetch(t, front.Client(), "POST", front.URL, strings.NewReader("order"))
		require.NoError(t, err)
		assert.Equal(t, "got order", reply)
		assert.EqualValues(t, 2, s.requests.Load())
	})
}

func TestGzhttpAsTheBase(t *testing.T) {
	compressed := func(code int, body string, stall bool) http.HandlerFunc {
		return func(w http.ResponseWriter, req *http.Request) {
			respond(code, "", "Content-Encoding", "gzip")(w, req)
			zipped := gzip.NewWriter(w)
			_, _ = io.WriteString(zipped, body)
			if stall {
				_ = zipped.Flush()
				w.(http.Flusher).Flush()
				<-req.Context().Done()
			}
			_ = zipped.Close()
		}
	}
	stalled := compressed(503, rand.Text(), true)
	stalledZstd := func(w http.ResponseWriter, req *http.Request) {
		respond(503, "", "Content-Encoding", "zstd")(w, req)
		w.(http.Flusher).Flush()
		<-req.Context().Done()
	}
	for name, fault := range map[string]http.HandlerFunc{"small": compressed(503, "busy", false), "stalled gzip": stalled, "stalled zstd": stalledZstd} {
		t.Run("after a body that is "+name, func(t *testing.T) {
			s := startSite(t, compressed(200, "ok", false), fault, fault)
			client := &http.Client{Transport: newRetrier(t).Transport(gzhttp.Transport(newBase(t)))}
			_, reply, err := fetch(t, client, "GET", s.URL, nil)
			require.NoError(t, err)
			assert.Equal(t, "ok", reply)
			assert.EqualValues(t, 3, s.requests.Load())

			start := time.Now()
			s.Close() // which waits for the stalled handlers
			assert.Less(t, time.Since(start), patience/2, "the client let go of each stalled response")
		})
	}
}
