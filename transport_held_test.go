package grpcretry_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// refusedFor3s has an empty budget refuse a call, which then holds its first response
// through the waits of its schedule, and gives up.
var refusedFor3s = options{grpcretry.WithBudget(0, 0), grpcretry.WithMaxAttempts(6)}

// A strictBody fails the test if it is closed during a read, as a decompressor may.
type strictBody struct {
	io.ReadCloser
	t       *testing.T
	reading atomic.Bool
	open    *atomic.Int32
}

func (b *strictBody) Read(p []byte) (int, error) {
	b.reading.Store(true)
	defer b.reading.Store(false)
	return b.ReadCloser.Read(p)
}

func (b *strictBody) Close() error {
	assert.False(b.t, b.reading.Load(), "closed during a read")
	b.open.Add(-1)
	return b.ReadCloser.Close()
}

// wrapBodies gives the site a base whose bodies are strict. It returns a count of the open ones.
func (s *siteRig) wrapBodies() (open func() int) {
	var count atomic.Int32
	s.client.Transport = s.retrier.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := s.base.RoundTrip(req)
		if err == nil {
			count.Add(1)
			resp.Body = &strictBody{ReadCloser: resp.Body, t: s.t, open: &count}
		}
		return resp, err
	}))
	return func() int {
		synctest.Wait()
		return int(count.Load())
	}
}

func TestAWrappedBodyIsNotClosedDuringARead(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{
		"endless": drip(500, strings.Repeat("x", 8<<10), 0),
		"slow":    drip(500, "x", 7*ms),
		"stalled": drip(500, "x", time.Hour),
	} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(fault, fault))
			s.base.MaxConnsPerHost = 1
			open := s.wrapBodies()
			assert.Equal(t, gotOK, s.get())
			s.sawAt(0, 100*ms, 300*ms)
			assert.Zero(t, open())
		})
	}
	eachHTTPVersion(t, "stalled short of its stated length", func(t *testing.T, http2 bool) {
		stalled := func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("Content-Length", "10")
			drip(500, "x", time.Hour)(w, req)
		}
		s := newSite(t, http2, play(stalled, stalled))
		open := s.wrapBodies()
		assert.Equal(t, gotOK, fetch(s.client, newRequest(within(t, time.Second), "GET", nil)))
		s.sawAt(0, 100*ms, 300*ms)
		assert.Equal(t, 1, open(), "only the host's first failure cannot be interrupted")
		time.Sleep(time.Second)
		assert.Zero(t, open())
	})
	eachHTTPVersion(t, "by a caller who is given it", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(reply500, drip(500, "x", time.Hour)), refusedFor3s...)
		open := s.wrapBodies()
		s.get()
		resp, err := s.client.Get(siteURL)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Zero(t, open())
		s.saw(2)
	})
}

func TestClosingAHeldBodyEndsItsCallersRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, false, play(func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("Content-Length", "10")
			drip(500, "x", time.Hour)(w, req)
		}), refusedFor3s...)
		s.wrapBodies()
		resp, err := s.client.Do(newRequest(within(t, time.Minute), "GET", nil))
		require.NoError(t, err)

		start := time.Now()
		time.AfterFunc(time.Second, func() { assert.NoError(t, resp.Body.Close()) })
		_, err = io.ReadAll(resp.Body)
		assert.ErrorIs(t, err, http.ErrBodyReadAfterClose)
		assert.Equal(t, time.Second, time.Since(start))
		s.saw(1)
	})
}

func TestRetriesReuseTheConnectionOfAWrappedBase(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSite(t, false, play(reply500, reply(500, strings.Repeat("x", 50<<10))))
		open := s.wrapBodies()
		assert.Equal(t, gotOK, s.get())
		s.saw(3)
		dials, _ := s.Dials()
		assert.Equal(t, 1, dials)
		assert.Zero(t, open())
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestAPanicInAHeldBodyIsAnErrorOfItsRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		attempts := 0
		client := &http.Client{Transport: mustNew(t, refusedFor3s...).Transport(roundTripperFunc(func(*http.Request) (*http.Response, error) {
			attempts++
			body := io.NopCloser(readerFunc(func([]byte) (int, error) { panic("bad frame") }))
			return &http.Response{StatusCode: http.StatusInternalServerError, ContentLength: 1, Body: body}, nil
		}))}
		assert.ErrorContains(t, fetch(client, newRequest(t.Context(), "GET", nil)).err, "bad frame")
		assert.Equal(t, 1, attempts)
	})
}

func TestAHeldResponseGetsItsTrailerOnlyFromItsCallersRead(t *testing.T) {
	for name, key := range map[string]string{"announced": "Checksum", "unannounced": http.TrailerPrefix + "Checksum"} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			s := newSite(t, http2, play(func(w http.ResponseWriter, req *http.Request) {
				if name == "announced" {
					w.Header().Set("Trailer", key)
				}
				reply500(w, req)
				w.(http.Flusher).Flush()
				time.Sleep(5 * time.Second)
				w.Header().Set(key, "7")
			}), refusedFor3s...)
			resp, err := s.client.Get(siteURL)
			require.NoError(t, err)
			time.Sleep(time.Minute)
			assert.Empty(t, resp.Trailer.Get("Checksum"))

			body, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Equal(t, "broken", string(body))
			assert.Equal(t, "7", resp.Trailer.Get("Checksum"))
			require.NoError(t, resp.Body.Close())
			s.saw(1)
		})
	}
}

func TestTheAttemptTimeoutPausesWhileAResponseIsHeld(t *testing.T) {
	opts := append(options{grpcretry.WithAttemptTimeout(time.Second)}, refusedFor3s...)
	eachHTTPVersion(t, "so a large body comes back whole", func(t *testing.T, http2 bool) {
		large := strings.Repeat("x", 8<<20) // more than HTTP/2 buffers
		s := newSite(t, http2, play(reply(500, large)), opts...)
		got := s.get()
		require.NoError(t, got.err)
		assert.Len(t, got.body, len(large))
		s.saw(1)
	})
	eachHTTPVersion(t, "and then ends a stalled one", func(t *testing.T, http2 bool) {
		s := newSite(t, http2, play(drip(500, "x", time.Hour)), opts...)
		assert.ErrorIs(t, s.get().err, context.DeadlineExceeded)
		assert.Equal(t, 3100*ms+time.Second, time.Since(s.start))
		s.saw(1)
	})
}

func TestTheBaseSeesTheAttemptTimeoutAsADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		attempts := 0
		r := mustNew(t, grpcretry.WithAttemptTimeout(time.Second))
		client := &http.Client{Transport: r.Transport(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
			attempts++
			ctx, cancel := context.WithCancel(req.Context())
			defer cancel()
			deadline, _ := ctx.Deadline()
			assert.Equal(t, time.Second, time.Until(deadline))
			<-ctx.Done()
			assert.Equal(t, context.DeadlineExceeded, ctx.Err())
			assert.Equal(t, context.DeadlineExceeded, context.Cause(ctx))
			return nil, ctx.Err()
		}))}
		assertReason(t, fetch(client, newRequest(within(t, time.Minute), "GET", nil)).err, grpcretry.ErrMaxAttempts, 3)
		assert.Equal(t, 3, attempts)
	})
}
