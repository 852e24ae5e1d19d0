package grpcretry_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"runtime"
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

	"github.com/grpcretry/grpcretry"
)

// newWorkingSite has answered one request.
func newWorkingSite(t *testing.T, http2 bool, script []http.HandlerFunc, opts ...grpcretry.Option) *siteRig {
	t.Helper()
	s := newSite(t, http2, append(play(reply200), script...), opts...)
	require.Equal(t, gotOK, s.get())
	return s
}

func TestTransportWaitsForAHostThatHasWorked(t *testing.T) {
	for _, away := range []time.Duration{50 * ms, 250 * ms, 1500 * ms, 6500 * ms} {
		eachHTTPVersion(t, "a lone write, away for "+away.String(), func(t *testing.T, http2 bool) {
			events, observer := observe()
			s := newWorkingSite(t, http2, nil, grpcretry.AtMostOnce(true), observer)
			s.stopFor(away)
			assert.Equal(t, gotOK, s.post())
			assertBetween(t, time.Since(s.start), away, away+max(100*ms, away/5))
			s.saw(2)
			all := events.all()
			assert.Equal(t, grpcretry.CauseReconnect, all[0].Cause)
			assert.Equal(t, 1, all[len(all)-1].Attempts)
		})
	}
	runInSynctest(t, "a read, which spends no attempt either", func(t *testing.T) {
		s := newWorkingSite(t, false, nil, grpcretry.WithMaxAttempts(1))
		s.stopFor(250 * ms)
		assert.Equal(t, gotOK, s.get())
		s.sawAt(0, 300*ms)
	})
	runInSynctest(t, "a crowd dials as one, and returns over time", func(t *testing.T) {
		s := newWorkingSite(t, false, nil)
		s.stopFor(1500 * ms)
		var calls sync.WaitGroup
		for range 100 {
			calls.Go(func() { assert.Equal(t, gotOK, s.post()) })
		}
		calls.Wait()
		s.saw(101)
		_, refused := s.Dials()
		assert.LessOrEqual(t, refused, 100+15)
		arrivals := s.arrivals.all()
		assertBetween(t, arrivals[100].at-arrivals[1].at, 500*ms, time.Second)
	})
	runInSynctest(t, "a slow answer does not hold up the crowd", func(t *testing.T) {
		s := newWorkingSite(t, false, play(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute) }))
		s.stopFor(150 * ms)
		var calls sync.WaitGroup
		for range 50 {
			calls.Go(func() { s.get() })
		}
		time.Sleep(300 * ms)
		s.saw(51)
		calls.Wait()
	})
	runInSynctest(t, "one window for each outage", func(t *testing.T) {
		s := newWorkingSite(t, false, nil)
		s.stopFor(20 * time.Second)
		for _, took := range []time.Duration{7300 * ms, 300 * ms, 300 * ms} {
			start := time.Now()
			assertReason(t, s.get().err, grpcretry.ErrMaxAttempts, 3)
			assert.Equal(t, took, time.Since(start))
			synctest.Wait()
		}
		time.Sleep(20 * time.Second)
		assert.Equal(t, gotOK, s.get())
		s.stopFor(3 * time.Second)
		assert.Equal(t, gotOK, s.get())
		s.saw(3)
	})
	runInSynctest(t, "an answer on a draining connection starts no new window", func(t *testing.T) {
		slow := func(http.ResponseWriter, *http.Request) { time.Sleep(50 * ms) }
		s := newWorkingSite(t, false, play(slow, reply(200, "ok", "Connection", "close")))
		s.base.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, syscall.ECONNREFUSED }
		go s.get() // takes the one connection
		time.Sleep(ms)
		assert.Equal(t, gotOK, s.post())
		time.Sleep(3 * time.Second)
		assertReason(t, s.post().err, grpcretry.ErrMaxAttempts, 3)
		assert.Equal(t, 7301*ms, time.Since(s.start))
		s.saw(3)
	})
	runInSynctest(t, "a long poll that is cut has not used up the window", func(t *testing.T) {
		s := newWorkingSite(t, false, play(func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() }))
		time.AfterFunc(10*time.Second, func() { s.stopFor(2 * time.Second) })
		assert.Equal(t, gotOK, s.get())
		s.saw(3)
	})
	runInSynctest(t, "a request does not redial for each success on an old connection", func(t *testing.T) {
		var dials atomic.Int32
		transport := mustNew(t).Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			if req.Method == http.MethodDelete {
				dials.Add(1)
				return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
			}
			time.Sleep(ms)
			return &http.Response{StatusCode: http.StatusOK}, nil
		}))
		client := &http.Client{Transport: transport}
		var others sync.WaitGroup
		others.Go(func() {
			for range 8000 {
				assert.NoError(t, fetch(client, newRequest(t.Context(), http.MethodGet, nil)).err)
			}
		})
		time.Sleep(10 * ms)
		assert.ErrorIs(t, fetch(client, newRequest(t.Context(), http.MethodDelete, nil)).err, grpcretry.ErrMaxAttempts)
		assert.InDelta(t, 70, dials.Load(), 5, "one in 100 ms")
		others.Wait()
	})
	runInSynctest(t, "a hanging dial counts towards the window", func(t *testing.T) {
		s := newWorkingSite(t, false, nil, grpcretry.WithMaxAttempts(1))
		s.stop()
		s.base.DialContext = func(context.Context, string, string) (net.Conn, error) {
			time.Sleep(4 * time.Second)
			return nil, &net.OpError{Op: "dial", Err: &net.DNSError{IsTimeout: true}}
		}
		assertReason(t, s.get().err, grpcretry.ErrMaxAttempts, 1)
		assertBetween(t, time.Since(s.start), 8*time.Second, 9*time.Second)
		s.saw(1)
	})
	for name, opt := range map[string]grpcretry.Option{"Disable": grpcretry.Disable(), "no wait": grpcretry.WithReconnectWait(0)} {
		runInSynctest(t, name, func(t *testing.T) {
			s := newWorkingSite(t, false, nil, opt)
			s.stop()
			assert.Error(t, s.get().err)
			assert.LessOrEqual(t, time.Since(s.start), 300*ms)
			s.saw(1)
		})
	}
}

func TestTransportWaitsForANewHostOnlyIfAsked(t *testing.T) {
	runInSynctest(t, "by default", func(t *testing.T) {
		s := newSite(t, false, nil)
		s.stopFor(2 * time.Second)
		assertReason(t, s.get().err, grpcretry.ErrMaxAttempts, 3)
		assert.Equal(t, 300*ms, time.Since(s.start))
		s.saw(0)
	})
	runInSynctest(t, "WithStartupWait", func(t *testing.T) {
		s := newSite(t, false, nil, grpcretry.WithStartupWait(5*time.Second))
		s.stopFor(2 * time.Second)
		assert.Equal(t, gotOK, s.get())
		s.saw(1)
	})
}

func TestTransportWaitsForAProxysBackend(t *testing.T) {
	for _, code := range []int{502, 503} {
		eachHTTPVersion(t, fmt.Sprint(code, " until another call gets through"), func(t *testing.T, http2 bool) {
			s := newWorkingSite(t, http2, slices.Repeat(play(reply(code, "")), 3))
			time.AfterFunc(400*ms, func() { s.post() })
			assert.Equal(t, gotOK, s.get())
			s.sawAt(0, 0, 100*ms, 300*ms, 400*ms, 400*ms)
		})
	}
	runInSynctest(t, "a lone call looks as the outage doubles in age", func(t *testing.T) {
		s := newWorkingSite(t, false, slices.Repeat(play(reply502), 4))
		assert.Equal(t, gotOK, s.get())
		s.sawAt(0, 0, 100*ms, 300*ms, 600*ms, 1200*ms)
	})
	for name, fault := range map[string]http.HandlerFunc{"Retry-After": reply(503, "", "Retry-After", "0"), "500": reply500, "504": reply(504, "")} {
		runInSynctest(t, "not for "+name, func(t *testing.T) {
			s := newWorkingSite(t, false, play(fault, fault, fault))
			assert.NotEqual(t, gotOK, s.get())
			s.sawAt(0, 0, 100*ms, 300*ms)
		})
	}
}

func TestTransportHasOneBudgetForEachHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, false, slices.Repeat(play(reply500), 1000))
		attempts := func(method, url string) int {
			before := len(s.arrivals.all())
			req, err := http.NewRequest(method, url, nil)
			require.NoError(t, err)
			assert.Equal(t, 500, fetch(s.client, req).code)
			return len(s.arrivals.all()) - before
		}
		for range 40 {
			attempts("GET", "https://a.example.com/one")
		}
		assert.Equal(t, 1, attempts("DELETE", "https://A.example.com/two"))
		assert.Equal(t, 3, attempts("GET", "https://b.example.com/one"))
	})
}

func TestAHostIsASchemeANameAndAPort(t *testing.T) {
	for _, c := range []struct {
		failing, other string
		same           bool
	}{
		{"https://example.com", "https://example.com:443", true},
		{"http://example.com:80", "http://example.com", true},
		{"https://example.com", "http://example.com", false},
		{"https://example.com:8443", "http://example.com:8443", false},
		{"https://example.com", "https://example.com:80", false},
		{"http://example.com", "unix://example.com", false},
	} {
		runInSynctest(t, fmt.Sprint(c), func(t *testing.T) {
			attempts := 0
			client := &http.Client{Transport: mustNew(t).Transport(roundTripperFunc(func(*http.Request) (*http.Response, error) {
				attempts++
				return &http.Response{StatusCode: http.StatusInternalServerError}, nil
			}))}
			for _, url := range append(slices.Repeat([]string{c.failing}, 40), c.other) {
				req, err := http.NewRequest(http.MethodGet, url, nil)
				require.NoError(t, err)
				attempts = 0
				fetch(client, req)
			}
			assert.Equal(t, map[bool]int{true: 1, false: 3}[c.same], attempts)
		})
	}
}

func TestAnAnswerFromACacheIsNoNewsOfTheHost(t *testing.T) {
	// load makes 20 requests a second for 30 s. It returns what they cost the host, and
	// how long the last one took.
	load := func(t *testing.T, fault http.HandlerFunc, cached int) (cost int, took time.Duration) {
		s := newWorkingSite(t, false, slices.Repeat(play(fault), 10_000))
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			if req.Method == http.MethodHead {
				return &http.Response{StatusCode: cached}, nil
			}
			return s.base.RoundTrip(req)
		}))
		if fault == nil {
			s.stop()
		}
		var calls sync.WaitGroup
		for range 600 {
			calls.Go(func() { s.get() })
			time.Sleep(50 * ms)
			for range min(cached, 5) {
				assert.Equal(t, cached, fetch(s.client, newRequest(t.Context(), "HEAD", nil)).code)
			}
		}
		start := time.Now()
		s.get()
		took = time.Since(start)
		calls.Wait()
		_, refused := s.Dials()
		return refused + len(s.arrivals.all()), took
	}
	for name, fault := range map[string]http.HandlerFunc{"dead": nil, "no backend": reply502, "failing": reply500} {
		var costWithNoCache int
		runInSynctest(t, name+", no cache", func(t *testing.T) { costWithNoCache, _ = load(t, fault, 0) })
		for _, cached := range []int{200, 404} {
			runInSynctest(t, fmt.Sprint(name, ", cached ", cached), func(t *testing.T) {
				cost, took := load(t, fault, cached)
				assert.InEpsilon(t, costWithNoCache, cost, 0.05)
				assert.Equal(t, 300*ms, took)
			})
		}
	}
	runInSynctest(t, "but any answer is, from a base that does not trace", func(t *testing.T) {
		s := newWorkingSite(t, false, nil)
		s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			return s.base.RoundTrip(req.WithContext(t.Context()))
		}))
		s.stopFor(150 * ms)
		var calls sync.WaitGroup
		for range 50 {
			calls.Go(func() { assert.Equal(t, gotOK, s.get()) })
		}
		calls.Wait()
		assert.Less(t, time.Since(s.start), 400*ms)
		s.saw(51)
	})
}

func TestManyHostsLeaveBoundedMemory(t *testing.T) {
	liveBytes := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	codes, attempts := []int{200, 502}, 0
	transport := mustNew(t, grpcretry.WithMaxAttempts(1)).Transport(roundTripperFunc(func(*http.Request) (*http.Response, error) {
		attempts++
		return &http.Response{StatusCode: codes[(attempts-1)%2]}, nil
	}))
	req, before := newRequest(t.Context(), "GET", nil), liveBytes()
	for i := range 100_000 {
		req.URL.Host = fmt.Sprint(i, strings.Repeat("a", 200), ".example.com")
		for range codes { // so that each host has a budget and an outage
			_, _ = transport.RoundTrip(req) //nolint:bodyclose // There is none.
		}
	}
	assert.Equal(t, 200_000, attempts)
	assert.Less(t, liveBytes()-before, int64(16<<20))
	runtime.KeepAlive(transport)
}
