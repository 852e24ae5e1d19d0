package grpcretry

import (
	"cmp"
	"net/http"

	"github.com/grpcretry/grpcretry/internal/roundtrip"
)

// Transport returns a RoundTripper that sends requests through base and retries those
// that fail. If base is nil, it uses [http.DefaultTransport].
//
// A request that is safe to repeat is retried after a lost connection, 429, or 500 to
// 504, and no sooner than Retry-After asks. These requests are safe to repeat:
//
//   - GET, HEAD, OPTIONS and TRACE.
//   - PUT and DELETE, unless they have a precondition such as If-Match.
//   - Any request with an Idempotency-Key or X-Idempotency-Key header. To mark one POST
//     as safe without sending a key, set req.Header["Idempotency-Key"] = nil.
//
// Any other request is retried only if the server cannot have run it: it was never
// delivered, or it got 429 or another 4xx status that a classifier calls retryable. Under
// [AtMostOnce], or if it has a body and no GetBody, it must never have been delivered.
// Only a base that supports net/http/httptrace can prove that.
//
// If the last attempt got a response, the caller gets that response with its whole body.
// There are two exceptions. If the context has ended, the call returns an error. And a 409
// in answer to the retry of a write with a key may mean that the first attempt is still
// running, so it is retried, and the call ends with [ErrMaybeSent] if it is the last answer.
//
// Each scheme, host name and port has its own budget. If a host that has worked goes away,
// requests wait for it as [WithReconnectWait] describes. Timeouts also cover the reading
// of the response's body. Transport does not hedge, and ignores options for a method or a stream.
func (r *Retrier) Transport(base http.RoundTripper) http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
	}
	_, isPlain := base.(*http.Transport)
	return &transport{r, base, isPlain}
}

type transport struct {
	retrier *Retrier
	base    http.RoundTripper
	isPlain bool // base is net/http's own, with nothing around it
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	var h httpCall // filled in place, since it is large
	h.transport, h.req, h.body = t, req, roundtrip.BodyOf(req)
	defer h.cleanUp()
	if req.URL == nil {
		return nil, misuse("the request has no URL")
	}
	h.ctx, h.policy = req.Context(), t.retrier.policyFor("")
	h.httpMethod = cmp.Or(req.Method, http.MethodGet)
	h.host = t.retrier.hosts.of(req.URL)
	h.target = &h.host.Target
	if !t.isPlain && len(req.Header) > 0 {
		h.header.Save(req.Header)
	}
	h.isHTTPWrite = !roundtrip.IsIdempotent(h.httpMethod, req.Header)
	return h.result(h.run(h.try))
}

// CloseIdleConnections is what [http.Client.CloseIdleConnections] looks for.
func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}
