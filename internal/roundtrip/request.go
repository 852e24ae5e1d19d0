package roundtrip

import (
	"io"
	"net/http"
	"sync"
)

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// RequestBody gives each attempt the whole body of a request, and sees it closed once.
type RequestBody struct {
	req   *http.Request
	taken bool  // an attempt has had req.Body
	loan  *loan // the latest, if the request has no GetBody
}

// BodyOf takes charge of req.Body.
func BodyOf(req *http.Request) RequestBody { return RequestBody{req: req} }

// IsReplayable reports whether the body, if any, can be sent more than once.
func (b *RequestBody) IsReplayable() bool { return !hasBody(b.req) || b.req.GetBody != nil }

// Next returns the body for an attempt. After the first, it needs [RequestBody.TakeBack].
func (b *RequestBody) Next() (io.ReadCloser, error) {
	isRetry := b.taken
	b.taken = true
	switch {
	case !b.IsReplayable():
		b.loan = &loan{body: b.req.Body}
		return b.loan, nil
	case isRetry && hasBody(b.req):
		return b.req.GetBody()
	}
	return b.req.Body, nil
}

// TakeBack reports whether there is a body for another attempt. One with no GetBody
// must be unsent and unread, and the failed attempt then loses the use of it.
func (b *RequestBody) TakeBack(unsent bool) bool {
	return b.loan == nil || unsent && b.loan.recall()
}

// Finish closes the body, unless an attempt has it and will do so.
func (b *RequestBody) Finish() {
	switch {
	case b.loan != nil:
		b.loan.makeFinal()
	case !b.taken && b.req.Body != nil:
		_ = b.req.Body.Close()
	}
}

// A loan is one attempt's use of a body that has no GetBody. A RoundTripper closes
// the body even when the dial fails, so Close is put off while the body is unread.
type loan struct {
	body io.ReadCloser

	mu       sync.Mutex
	final    bool // no other attempt will have the body
	returned bool // this attempt is done with it
}

func (l *loan) Read(p []byte) (int, error) {
	l.mu.Lock()
	returned := l.returned
	l.final = l.final || !returned
	l.mu.Unlock()
	if returned {
		return 0, http.ErrBodyReadAfterClose
	}
	return l.body.Read(p)
}

func (l *loan) Close() error { return l.set(&l.returned) }

func (l *loan) makeFinal() { _ = l.set(&l.final) }

// set sets final or returned. The second of the two closes the body.
func (l *loan) set(flag *bool) error {
	l.mu.Lock()
	wasSet := *flag
	*flag = true
	mustClose := !wasSet && l.final && l.returned
	l.mu.Unlock()
	if mustClose {
		return l.body.Close()
	}
	return nil
}

func (l *loan) recall() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.returned = l.returned || !l.final
	return !l.final
}
