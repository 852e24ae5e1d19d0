package grpcretry

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/grpcretry/grpcretry/internal/roundtrip"
	"github.com/grpcretry/grpcretry/internal/target"
)

// Transport returns a RoundTripper that retries through base, or through
// [http.DefaultTransport] if base is nil. It retries what [Classify] does: a lost
// connection, 429, and 500 to 504, no sooner than Retry-After asks. Each host has its
// own budget, and one that has worked is waited for as [WithReconnectWait] says.
//
// A request that is not idempotent and has no Idempotency-Key is retried only if it
// was never written or got 429. Under [AtMostOnce], or with a body and no GetBody, it
// must never have been written. Only a base that supports httptrace can prove that.
//
// If the last attempt got a response, that is returned with its body intact, unless
// the context has ended. Timeouts last until the body is closed. It does not hedge,
// and options for a method or for streams have no effect.
func (r *Retrier) Transport(base http.RoundTripper) http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
	}
	return &transport{r, base}
}

// A host is what all requests to one HTTP host share.
type host struct {
	target.Target
	name string
}

type transport struct {
	retrier *Retrier
	base    http.RoundTripper
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	h := httpCall{base: t.base, req: req, body: roundtrip.BodyOf(req)}
	defer h.cleanUp()
	if req.URL == nil {
		return nil, misuse("the request has no URL")
	}
	name := strings.ToLower(req.URL.Host)
	to := t.retrier.hosts.Get(name, func() *host { return &host{name: strings.Clone(name)} })
	h.call = call{
		ctx: req.Context(), policy: t.retrier.policyFor(""), target: &to.Target,
		host: to, httpMethod: cmp.Or(req.Method, http.MethodGet),
	}
	h.isHTTPWrite = !roundtrip.IsIdempotent(h.httpMethod, req.Header)
	return h.result(h.run(h.try))
}

// CloseIdleConnections is what [http.Client.CloseIdleConnections] looks for.
func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}
