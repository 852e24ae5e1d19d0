package grpcretry_test

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry"
)

// A webRig is a net/http server in memory, with TLS, and a client of it.
type webRig struct {
	server    *httptest.Server
	transport *http.Transport
	client    *http.Client
	requests  atomic.Int32
	failures  []error

	newestConn atomic.Pointer[tls.Conn] // the server's end
}

type serverConnKey struct{}

// newWebRig gives the first request to fault, and serves the rest.
func newWebRig(t *testing.T, http2 bool, fault http.HandlerFunc) *webRig {
	t.Helper()
	listener, r := bufconn.Listen(64<<10), new(webRig)
	r.server = &httptest.Server{Listener: listener, EnableHTTP2: http2, Config: &http.Server{
		ErrorLog: log.New(io.Discard, "", 0),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			r.newestConn.Store(conn.(*tls.Conn))
			return context.WithValue(ctx, serverConnKey{}, conn)
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			assert.Equal(t, http2, req.ProtoMajor == 2)
			_, _ = io.Copy(io.Discard, req.Body)
			if r.requests.Add(1) == 1 && fault != nil {
				fault(w, req)
			}
		}),
	}}
	r.server.StartTLS()
	t.Cleanup(r.server.Close)
	r.client = r.server.Client()
	r.transport = r.client.Transport.(*http.Transport)
	r.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	return r
}

// post uses a method and a body that net/http will not send again by itself.
func (r *webRig) post(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://example.com/", io.MultiReader(strings.NewReader("order")))
	if err != nil {
		return err
	}
	resp, err := r.client.Do(req)
	if err == nil {
		_, err = io.ReadAll(resp.Body)
		_ = resp.Body.Close()
	}
	if err != nil {
		r.failures = append(r.failures, err)
	}
	return err
}

// assertRetried expects one failure with the text, and then a success.
func (r *webRig) assertRetried(t *testing.T, text string, requests int) {
	t.Helper()
	require.NoError(t, grpcretry.Do(t.Context(), r.post))
	require.Len(t, r.failures, 1)
	assert.ErrorContains(t, r.failures[0], text)
	assert.EqualValues(t, requests, r.requests.Load(), "requests at the server")
}

// firstDial replaces the client's first dial.
func (r *webRig) firstDial(dial func(ctx context.Context) (net.Conn, error)) {
	var dialed atomic.Bool
	usual := r.transport.DialContext
	r.transport.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if dialed.Swap(true) {
			return usual(ctx, network, addr)
		}
		return dial(ctx)
	}
}

func eachHTTPVersion(t *testing.T, name string, test func(t *testing.T, http2 bool)) {
	t.Helper()
	for version, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name+"/"+version, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, http2) }) })
	}
}

func serverConn(req *http.Request) net.Conn { return req.Context().Value(serverConnKey{}).(net.Conn) }

func closeConnection(_ http.ResponseWriter, req *http.Request) { _ = serverConn(req).Close() }
func abortResponse(http.ResponseWriter, *http.Request)         { panic(http.ErrAbortHandler) }

func inMidBody(fault http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.WriteString(w, "half")
		w.(http.Flusher).Flush()
		time.Sleep(time.Millisecond) // for the client to read it
		fault(w, req)
	}
}

// sendFrame writes an HTTP/2 frame that a handler has no way to ask for, then hangs up.
func sendFrame(kind byte, stream uint32, payload ...uint32) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		frame := binary.BigEndian.AppendUint32([]byte{0, 0, byte(4 * len(payload)), kind, 0}, stream)
		for _, word := range payload {
			frame = binary.BigEndian.AppendUint32(frame, word)
		}
		time.Sleep(time.Millisecond) // for the server to finish its own frames
		_, _ = serverConn(req).Write(frame)
		closeConnection(w, req)
	}
}

func sendReset(code uint32) http.HandlerFunc              { return sendFrame(3, 1, code) }
func sendGoAway(lastStream, code uint32) http.HandlerFunc { return sendFrame(7, 0, lastStream, code) }

func TestDoRetriesACutHTTPRequest(t *testing.T) {
	const noError, internalError, refusedStream, cancel = 0, 2, 7, 8
	for name, c := range map[string]struct {
		fault        http.HandlerFunc
		http1, http2 string // the error, or empty if the fault does not apply
	}{
		"closed before the reply":  {closeConnection, `": EOF`, "unexpected EOF"},
		"closed in the body":       {inMidBody(closeConnection), "unexpected EOF", "unexpected EOF"},
		"aborted before the reply": {abortResponse, `": EOF`, "INTERNAL_ERROR"},
		"aborted in the body":      {inMidBody(abortResponse), "unexpected EOF", "INTERNAL_ERROR"},
		"cancelled":                {sendReset(cancel), "", "CANCEL"},
		"refused":                  {sendReset(refusedStream), "", "REFUSED_STREAM"},
		"GOAWAY and close":         {sendGoAway(1, noError), "", "GOAWAY and closed"},
		"GOAWAY in the body":       {inMidBody(sendGoAway(1, noError)), "", "GOAWAY and closed"},
		"excluded by GOAWAY":       {sendGoAway(0, noError), "", "graceful shutdown GOAWAY"},
		"GOAWAY with an error":     {sendGoAway(0, internalError), "", "received GOAWAY"},
	} {
		for version, text := range map[string]string{"HTTP1": c.http1, "HTTP2": c.http2} {
			if text != "" {
				t.Run(name+"/"+version, func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) { newWebRig(t, version == "HTTP2", c.fault).assertRetried(t, text, 2) })
				})
			}
		}
	}
}

func TestDoRetriesAPostOnAClosingConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newWebRig(t, false, nil)
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			// The client has chosen the idle connection when the server closes it.
			GotConn: func(httptrace.GotConnInfo) {
				if len(r.failures) == 0 {
					synctest.Wait()
					_ = r.newestConn.Load().Close()
					synctest.Wait()
				}
			},
			// Otherwise the error would be the write's or the read's, by a race.
			WroteHeaders: func() { time.Sleep(time.Millisecond) },
		})
		require.NoError(t, grpcretry.Do(ctx, r.post))
		require.Len(t, r.failures, 1)
		assert.ErrorContains(t, r.failures[0], "server closed idle connection")
		assert.EqualValues(t, 1, r.requests.Load())
	})
}

// lateErrors holds each error for a moment. http.Client recognises its own
// timeout only once that is in the past, and virtual time stands still on it.
type lateErrors struct {
	http.RoundTripper
	io.ReadCloser
}

func (l lateErrors) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := l.RoundTripper.RoundTrip(req)
	if err != nil {
		time.Sleep(time.Nanosecond)
		return nil, err
	}
	resp.Body = lateErrors{ReadCloser: resp.Body}
	return resp, nil
}

func (l lateErrors) Read(p []byte) (int, error) {
	defer time.Sleep(time.Nanosecond)
	return l.ReadCloser.Read(p)
}

func TestDoRetriesATransportTimeout(t *testing.T) {
	for text, fault := range map[string]http.HandlerFunc{"while awaiting headers": keepSilent, "while reading body": inMidBody(keepSilent)} {
		eachHTTPVersion(t, "Client.Timeout "+text, func(t *testing.T, http2 bool) {
			r := newWebRig(t, http2, fault)
			r.client = &http.Client{Timeout: time.Second, Transport: lateErrors{RoundTripper: r.transport}}
			r.assertRetried(t, text, 2)
			assert.ErrorIs(t, r.failures[0], context.DeadlineExceeded)
		})
	}
	eachHTTPVersion(t, "ResponseHeaderTimeout", func(t *testing.T, http2 bool) {
		r := newWebRig(t, http2, keepSilent)
		r.transport.ResponseHeaderTimeout = time.Second
		r.assertRetried(t, "timeout awaiting response headers", 2)
	})
	eachHTTPVersion(t, "TLSHandshakeTimeout", func(t *testing.T, http2 bool) {
		r := newWebRig(t, http2, nil)
		r.transport.TLSHandshakeTimeout = time.Second
		r.firstDial(func(context.Context) (net.Conn, error) {
			silent, _ := net.Pipe()
			return silent, nil
		})
		r.assertRetried(t, "TLS handshake timeout", 1)
	})
}

// Over a wrapped transport, Client.Timeout both ends the request's context and sets a
// timer. If the context wins that race, the error is only the context's.
func TestDoRetriesClientTimeoutOverAWrappedTransport(t *testing.T) {
	for name, wrap := range map[string]func(http.RoundTripper) http.RoundTripper{
		"a wrapper": func(base http.RoundTripper) http.RoundTripper { return roundTripperFunc(base.RoundTrip) },
		"Transport": func(base http.RoundTripper) http.RoundTripper { return mustNew(t).Transport(base) },
	} {
		for winner, timeout := range map[string]time.Duration{"either": time.Second, "the context": time.Minute} {
			eachHTTPVersion(t, name+", "+winner+" wins", func(t *testing.T, http2 bool) {
				s := newSite(t, http2, play(keepSilent))
				s.client = &http.Client{Timeout: timeout, Transport: wrap(s.base)}
				assert.NoError(t, grpcretry.Do(t.Context(), func(ctx context.Context) error {
					ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
					defer cancel()
					return fetch(s.client, newRequest(ctx, "GET", nil)).err
				}))
				s.saw(2)
			})
		}
	}
	runInSynctest(t, "unless the classifier says not to", func(t *testing.T) {
		r := newWebRig(t, false, keepSilent)
		r.client = &http.Client{Timeout: time.Second, Transport: roundTripperFunc(r.transport.RoundTrip)}
		never := grpcretry.WithClassifier(func(grpcretry.Attempt) grpcretry.Class { return grpcretry.Terminal })
		assert.ErrorIs(t, grpcretry.Do(t.Context(), r.post, never), context.DeadlineExceeded)
		assert.EqualValues(t, 1, r.requests.Load())
	})
}

// resolveWith looks a name up at a mock DNS server, which gives every query the response code.
func resolveWith(t *testing.T, responseCode byte) error {
	t.Helper()
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go func() {
			message := make([]byte, 512)
			n, _ := server.Read(message)
			// After the length and the id come the flags: an answer, from a recursive server.
			message[4], message[5] = 0x81, 0x80|responseCode
			_, _ = server.Write(message[:n])
			_ = server.Close()
		}()
		return client, nil
	}}
	_, err := resolver.LookupHost(t.Context(), "shop.invalid.")
	return &net.OpError{Op: "dial", Net: "tcp", Err: err}
}

func dialTimeout(t *testing.T) error {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close() //nolint:errcheck // It has had no connection.
	_, err = (&net.Dialer{Timeout: -time.Second}).DialContext(t.Context(), "tcp", listener.Addr().String())
	require.ErrorIs(t, err, context.DeadlineExceeded)
	return err
}

func TestDoAfterAFailedDial(t *testing.T) {
	const serverFailure, noSuchName = 2, 3
	connect := func(err error) error { return &net.OpError{Op: "dial", Net: "tcp", Err: err} }
	for name, c := range map[string]struct {
		err     error
		text    string
		retried bool
	}{
		"Dialer.Timeout":               {dialTimeout(t), "i/o timeout", true},
		"Dialer.Timeout in the socket": {connect(os.ErrDeadlineExceeded), "i/o timeout", true},
		"SERVFAIL":                     {resolveWith(t, serverFailure), "server misbehaving", true},
		"no route":                     {connect(os.NewSyscallError("connect", syscall.EHOSTUNREACH)), "connect", true},
		"network unreachable":          {connect(os.NewSyscallError("connect", syscall.ENETUNREACH)), "connect", true},
		"unknown host":                 {resolveWith(t, noSuchName), "no such host", false},
		"forbidden":                    {connect(os.NewSyscallError("connect", syscall.EACCES)), "connect", false},
	} {
		assert.Equal(t, c.retried, grpcretry.IsRetryable(c.err), "%s, as a database driver would return it", name)
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			r := newWebRig(t, http2, nil)
			r.firstDial(func(context.Context) (net.Conn, error) { return nil, c.err })
			if c.retried {
				r.assertRetried(t, c.text, 1)
			} else {
				r.assertNotRetried(t, c.text, 0)
			}
		})
	}
}

func (r *webRig) assertNotRetried(t *testing.T, text string, requests int) {
	t.Helper()
	err := grpcretry.Do(t.Context(), r.post)
	assert.ErrorContains(t, err, text)
	assert.Equal(t, []error{err}, r.failures)
	assert.EqualValues(t, requests, r.requests.Load(), "requests at the server")
}

func TestDoDoesNotRetryALastingHTTPFailure(t *testing.T) {
	eachHTTPVersion(t, "bad certificate", func(t *testing.T, http2 bool) {
		r := newWebRig(t, http2, nil)
		r.transport.TLSClientConfig.ServerName = "shop.invalid"
		r.assertNotRetried(t, "certificate", 0)
		assert.ErrorAs(t, r.failures[0], new(*tls.CertificateVerificationError))
	})
	t.Run("HTTP/1.1 required", func(t *testing.T) {
		const http11Required = 13
		synctest.Test(t, func(t *testing.T) {
			newWebRig(t, true, sendReset(http11Required)).assertNotRetried(t, "HTTP_1_1_REQUIRED", 1)
		})
	})
}

func TestTheCallersDeadlineStopsAnHTTPRequest(t *testing.T) {
	for name, fault := range map[string]http.HandlerFunc{"dial": nil, "headers": keepSilent, "body": inMidBody(keepSilent)} {
		eachHTTPVersion(t, name, func(t *testing.T, http2 bool) {
			r := newWebRig(t, http2, fault)
			r.client.Timeout = time.Minute
			if fault == nil {
				r.firstDial(func(context.Context) (net.Conn, error) {
					<-t.Context().Done()
					return nil, syscall.ETIMEDOUT
				})
			}
			err := grpcretry.Do(within(t, time.Second), r.post)
			assert.Equal(t, grpcretry.Stop, grpcretry.Classify(err), "%v", err)
			assert.Equal(t, []error{err}, r.failures)
		})
	}
}

// A dial reports the caller's deadline as it does its own, so Do goes by its context.
func TestTheCallersDeadlineStopsADial(t *testing.T) {
	timeout := dialTimeout(t)
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		attempts := 0
		err := grpcretry.Do(ctx, func(ctx context.Context) error {
			attempts++
			<-ctx.Done()
			return timeout
		})
		assert.Equal(t, grpcretry.Stop, grpcretry.Classify(err), "%v", err)
		assert.Equal(t, 1, attempts)
	})
}

func TestClassifyLookalikesOfALostConnection(t *testing.T) {
	request := func(err error) error { return &url.Error{Op: "Get", URL: "https://example.com/", Err: err} }
	for want, errs := range map[grpcretry.Class][]error{
		grpcretry.Stop: {
			request(context.DeadlineExceeded), request(context.Canceled),
			request(&net.OpError{Op: "dial", Err: context.DeadlineExceeded}),
			&net.DNSError{UnwrapErr: context.DeadlineExceeded, IsTimeout: true},
			errors.Join(dialTimeout(t), context.DeadlineExceeded), errors.Join(dialTimeout(t), context.Canceled),
		},
		grpcretry.Terminal: {
			io.EOF, fmt.Errorf("reading the file: %w", io.EOF), net.ErrClosed, (*net.ParseError)(nil),
			&os.PathError{Op: "read", Path: "fifo", Err: os.ErrDeadlineExceeded},
			errors.New("invalid connection string"), errors.New("the server said: http2: client connection lost"),
			request(errors.New("stream error: stream ID 1; PROTOCOL_ERROR; malformed response")),
			&grpcretry.Error{Reason: grpcretry.ErrMaxAttempts, Last: dialTimeout(t)},
		},
	} {
		for _, err := range errs {
			assert.Equal(t, want, grpcretry.Classify(err), "%v", err)
		}
	}
}
