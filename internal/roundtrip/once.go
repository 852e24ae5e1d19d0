package roundtrip

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
)

var errNoAnswer = fmt.Errorf("the request was written and got no answer: %w", io.ErrUnexpectedEOF)

// SendOnce is base.RoundTrip without net/http's own silent retry, which repeats a
// request that seems idempotent when a reused connection dies, and any request when
// an HTTP/2 stream is refused. It may change req.
func SendOnce(base http.RoundTripper, req *http.Request) (*http.Response, error) {
	if hasBody(req) {
		req.GetBody = nil // without which net/http cannot repeat it
		return base.RoundTrip(req)
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	release := func() { cancel(nil) }
	*req = *req.WithContext(httptrace.WithClientTrace(ctx, stopSecondWrite(cancel)))
	resp, err := base.RoundTrip(req)
	if err == nil && resp != nil && resp.Body != nil {
		AfterBody(resp, release)
		return resp, nil
	}
	release()
	if errors.Is(context.Cause(ctx), errNoAnswer) {
		err = errNoAnswer
	}
	return resp, err
}

// stopSecondWrite is for a request with no body. Giving it an empty one would be
// simpler, but would change it on the wire, and some servers refuse that.
func stopSecondWrite(cancel context.CancelCauseFunc) *httptrace.ClientTrace {
	var (
		mu         sync.Mutex
		unanswered bool     // an answered request may be followed by another, as in authentication
		second     net.Conn // on which the request is about to be repeated
	)
	return &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) {
			mu.Lock()
			defer mu.Unlock()
			if unanswered {
				second = info.Conn
				cancel(errNoAnswer)
			}
		},
		WroteHeaderField: func(string, []string) {
			mu.Lock()
			defer mu.Unlock()
			unanswered = true
			// HTTP/2 heeds the cancellation and does not get here. HTTP/1 fills its
			// buffer regardless, for a connection that no other request is using.
			if second != nil {
				_ = second.Close()
			}
		},
		GotFirstResponseByte: func() {
			mu.Lock()
			defer mu.Unlock()
			unanswered = false
		},
	}
}

// WasExcludedByGoAway reports whether an HTTP/2 server, in closing the connection,
// said that it never took up the request. net/http has no type for that.
func WasExcludedByGoAway(err error) bool {
	return strings.HasPrefix(err.Error(), "http2: Transport: cannot retry err [http2: Transport received Server's graceful shutdown GOAWAY]")
}
