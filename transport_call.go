package grpcretry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry/internal/roundtrip"
)

// An httpCall turns the attempts of one request into failures. Its call.method is
// empty, so that all requests to a host share one budget and one outage.
type httpCall struct {
	call
	base http.RoundTripper
	req  *http.Request // the caller's, which is only read
	body roundtrip.RequestBody

	// Of the latest attempt.
	trace  *roundtrip.Trace // nil if it needed none
	resp   *http.Response   // kept until another attempt starts
	failed *failure         // nil if it succeeded

	cancelCall context.CancelFunc // call.cancel, moved here so that the timeout outlives run and covers the body
}

var errNoResponse = errors.New("grpcretry: the base RoundTripper returned neither a response nor an error")

func (h *httpCall) try() *failure {
	if h.cancel != nil {
		h.cancelCall, h.cancel = h.cancel, nil
	}
	body, err := h.body.Next()
	if err != nil {
		return h.cannotReplay(err)
	}
	h.discardResponse()

	timedOut, err := h.send(body)
	switch {
	case err != nil:
		h.failed = h.failureOfError(err, timedOut)
	case h.resp.StatusCode >= http.StatusBadRequest:
		h.failed = h.failureOfStatus()
	default:
		h.failed = nil
	}
	return h.failed
}

// send sets h.resp, or returns an error that is safe to log.
func (h *httpCall) send(body io.ReadCloser) (timedOut bool, err error) {
	ctx, timeout := timeAttempt(h.ctx, h.policy.attemptTimeout)
	req := h.req
	if h.needsTrace() {
		h.trace = new(roundtrip.Trace)
		req = req.WithContext(h.trace.Start(ctx, h.host, h.started))
		req.Body = body
	}

	var resp *http.Response
	if h.policy.AtMostOnce {
		resp, err = roundtrip.SendOnce(h.base, req) //nolint:bodyclose // It is kept in h.resp.
	} else {
		resp, err = h.base.RoundTrip(req) //nolint:bodyclose // It is kept in h.resp.
	}
	switch {
	case err != nil:
		return timeout.stop(roundtrip.Redact(err))
	case resp == nil:
		return timeout.stop(roundtrip.Redact(errNoResponse))
	case resp.Body == nil: // as a test's stub may leave it
		resp.Body = http.NoBody
	}
	if timeout != nil {
		roundtrip.AfterClose(resp, timeout.cancel)
	}
	if resp.Request != nil && resp.Request.URL == h.req.URL { // our copy, whose context may end
		resp.Request = h.req
	}
	h.resp = resp

	if draining := resp.Close && h.trace.Reused(); !draining {
		h.host.Connected(h.started)
	}
	if resp.StatusCode < http.StatusInternalServerError && resp.StatusCode != http.StatusTooManyRequests {
		h.host.Served(h.method, h.started)
	}
	return false, nil
}

// needsTrace is false if the caller's request can go as it is. A trace and the
// copy that carries it would be most of the cost of a success.
func (h *httpCall) needsTrace() bool {
	p := h.policy
	wantsPeer := p.isObserved() || p.classifier != nil
	return h.failed != nil || !h.isFreeToRepeat() || h.host.IsDown() || wantsPeer || p.callTimeout > 0 || p.attemptTimeout > 0
}

// isFreeToRepeat reports whether a retry needs no proof that the request was unsent.
func (h *httpCall) isFreeToRepeat() bool {
	return !h.policy.AtMostOnce && roundtrip.IsIdempotent(h.httpMethod, h.req.Header) && h.body.IsReplayable()
}

func (h *httpCall) failureOfError(err error, timedOut bool) *failure {
	dialFailed := h.trace.NeverConnected() || h.isFreeToRepeat() && roundtrip.IsDialError(err)
	f := &failure{Attempt: Attempt{Err: err}, timedOut: timedOut}
	f.Unsent = dialFailed || roundtrip.WasExcludedByGoAway(err)
	f.Unrepeatable = !roundtrip.IsIdempotent(h.httpMethod, h.req.Header)
	if h.complete(f); f.Retryable && dialFailed {
		f.outage = h.host.Unreachable(&h.policy.Policy, &f.Failure)
	}
	return f
}

func (h *httpCall) failureOfStatus() *failure {
	resp, code := h.resp, h.resp.StatusCode
	delay, hasDelay := roundtrip.RetryAfter(resp.Header)
	f := &failure{Attempt: Attempt{Err: &UpstreamError{Code: code, RetryAfter: delay}}}
	f.Unrepeatable = code != http.StatusTooManyRequests && !roundtrip.IsIdempotent(h.httpMethod, h.req.Header)
	f.beforeWait = func() { roundtrip.ReadAhead(resp) }
	if h.policy.classifier != nil {
		f.Header = metadata.MD{}
		for name, values := range resp.Header {
			f.Header.Append(name, values...)
		}
	}
	h.complete(f)
	f.Header = nil // not for observers: it may hold cookies and URLs

	if f.Retryable && !hasDelay && (code == http.StatusBadGateway || code == http.StatusServiceUnavailable) {
		f.outage = h.host.NoBackend(h.method, &h.policy.Policy, &f.Failure)
	}
	return f
}

// complete fills in what errors and statuses have in common, and has f classified.
func (h *httpCall) complete(f *failure) {
	f.Method, f.Number, f.Peer = h.httpMethod, h.state.Attempts, h.trace.Peer()
	// A write that may have run ends on ErrMaybeSent, which says more than ErrCommitted.
	maybeSent := (f.Unrepeatable || h.policy.AtMostOnce) && !f.Unsent
	f.Committed = !maybeSent && !h.body.TakeBack(f.Unsent)
	h.examine(f, time.Now())
}

// cannotReplay ends the call on the previous attempt, since GetBody has failed.
func (h *httpCall) cannotReplay(err error) *failure {
	f := h.failed
	f.Committed, h.state.Attempts = true, f.Number
	f.Err = roundtrip.Redact(fmt.Errorf("%w, and then GetBody failed: %w", revealed(f.Err), err))
	return f
}

// result hands the caller the last response, if there is one that it still wants.
func (h *httpCall) result(err error) (*http.Response, error) {
	if resp := h.resp; resp != nil && (h.failed == nil || h.failed.Interrupted == nil) {
		roundtrip.AfterClose(resp, h.cancelCall)
		h.resp, h.cancelCall = nil, nil
		return resp, nil
	}
	if _, gaveUp := errors.AsType[*Error](err); !gaveUp && h.failed != nil && h.failed.Interrupted != nil {
		err = interruptedBy(h.failed.Interrupted, revealed(h.failed.Err)) // with the text of a context's cause
	}
	return nil, roundtrip.ShowTimeout(revealed(err))
}

// revealed undoes the redaction of a call's error. Observers may still hold err.
func revealed(err error) error {
	switch e := err.(type) { //nolint:errorlint // Only the outermost is this call's own.
	case *roundtrip.Error:
		return e.Cause
	case *Error:
		if last, ok := e.Last.(*roundtrip.Error); ok { //nolint:errorlint // Likewise.
			return &Error{Reason: e.Reason, Attempts: e.Attempts, Last: last.Revealed()}
		}
	}
	return err
}

func (h *httpCall) discardResponse() {
	if h.resp != nil {
		roundtrip.Discard(h.resp)
		h.resp = nil
	}
}

// cleanUp frees what the caller was not given, even after a panic.
func (h *httpCall) cleanUp() {
	h.body.Finish()
	h.discardResponse()
	if h.cancelCall != nil {
		h.cancelCall()
	}
}
