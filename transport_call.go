package grpcretry

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/grpcretry/grpcretry/internal/roundtrip"
)

// An httpCall makes the attempts of one request. Its call.method is empty, so that
// all requests to a host share one budget and one outage.
type httpCall struct {
	call
	transport *transport
	req       *http.Request // the caller's, which is only read
	body      roundtrip.RequestBody
	header    roundtrip.SavedHeader // empty over a plain base

	latest     httpAttempt
	failed     *failure // the latest attempt's, or nil
	mayHaveRun bool     // the server may have acted on an attempt that failed

	cancelCall context.CancelFunc // call.cancel, moved here so that the timeout outlives run and covers the body
}

type httpAttempt struct {
	ctx      *roundtrip.Context // nil if it needed none of its own
	progress roundtrip.Progress // zero if it needed no trace
	reached  bool               // the host itself, as far as can be told
	resp     *http.Response     // kept until another attempt starts
	held     *roundtrip.Held    // resp, if its status is a failure
}

// takeResponse returns the attempt's response, or nil, and leaves it to the taker to close.
func (a *httpAttempt) takeResponse() *http.Response {
	resp := a.resp
	if a.held != nil {
		resp = a.held.Response
	}
	a.resp, a.held = nil, nil
	return resp
}

var errNoResponse = errors.New("grpcretry: the base RoundTripper returned neither a response nor an error")

// isFreeToRepeat reports whether the request may be repeated though the server may have run it.
func (h *httpCall) isFreeToRepeat() bool {
	return !h.policy.AtMostOnce && !h.isHTTPWrite && h.body.IsReplayable()
}

func (h *httpCall) isKeyedWrite() bool { return roundtrip.IsKeyedWrite(h.httpMethod, h.req.Header) }

func (h *httpCall) try() *failure {
	if h.cancel != nil {
		h.cancelCall = h.cancel
		h.cancel = nil
	}
	body, err := h.body.Next()
	if err != nil {
		return h.cannotReplay(err)
	}
	h.discardResponse()

	switch err := h.send(body); {
	case err != nil:
		h.failed = h.failureOfError(err)
	case h.latest.resp.StatusCode >= http.StatusBadRequest:
		h.failed = h.failureOfStatus()
	default:
		h.failed = nil
	}
	h.tellHost()
	return h.failed
}

// send makes an attempt, and records it in h.latest.
func (h *httpCall) send(body io.ReadCloser) (err error) {
	h.latest = httpAttempt{reached: true}
	a, req := &h.latest, h.req
	trace := h.prepare(body)
	if trace != nil {
		req = &trace.Request
	}

	var resp *http.Response
	if h.policy.AtMostOnce {
		resp, err = roundtrip.SendOnce(h.transport.base, req) //nolint:bodyclose // It is kept in h.latest.
	} else {
		resp, err = h.transport.base.RoundTrip(req) //nolint:bodyclose // It is kept in h.latest.
	}
	if trace != nil {
		a.progress = trace.Progress()
		a.reached = h.host.noteProgress(a.progress)
	}
	switch {
	case err != nil:
		return err
	case resp == nil:
		return errNoResponse
	case resp.Body == nil: // as a test's stub may leave it
		resp.Body = http.NoBody
	}
	if resp.Request != nil && resp.Request.URL == h.req.URL { // our copy, whose context may end
		resp.Request = h.req
	}
	a.resp = resp
	return nil
}

// prepare returns the trace of the attempt in progress, or nil if the caller's request
// can go as it is.
func (h *httpCall) prepare(body io.ReadCloser) *roundtrip.Trace {
	ctx, p, isRetry := h.ctx, h.policy, h.failed != nil
	switch {
	case isRetry || h.host.isWatched(h.started) || p.attemptTimeout > 0:
		h.latest.ctx = roundtrip.NewContext(ctx, p.attemptTimeout)
		ctx = h.latest.ctx
	case p.callTimeout > 0: // the request needs the call's context
	case p.isObserved() || p.classifier != nil: // they are given the peer
	case !h.isFreeToRepeat() || h.isKeyedWrite(): // it matters whether it was sent, or sent twice
	default:
		return nil
	}
	trace := roundtrip.NewTrace(ctx, h.req, h.host, h.started)
	trace.Request.Body = body
	if isRetry && !h.transport.isPlain {
		trace.Request.Header = h.header.Copy()
	}
	return trace
}

// tellHost passes on what the latest attempt shows of the host.
func (h *httpCall) tellHost() {
	a, f := &h.latest, h.failed
	isRetryable := f != nil && f.Retryable
	if isRetryable {
		h.host.noteFailure(f.Ended)
	}
	if !a.reached && (f == nil || f.Answered) {
		h.target = nil // the call ends here, and the budget must not count it as answered
	}
	if !a.reached || a.resp == nil {
		return
	}
	if isDraining := a.resp.Close && a.progress.Reused; !isDraining {
		h.host.NoteConnected(h.started)
	}
	if !isRetryable && a.resp.StatusCode < http.StatusInternalServerError {
		h.host.NoteServed(h.method, h.started)
	}
}

// result hands the caller the last response, if there is one that it should have.
func (h *httpCall) result(err error) (*http.Response, error) {
	a, f := &h.latest, h.failed
	if a.resp != nil && (f == nil || f.Interrupted == nil && !f.MayBeRunning) {
		resp := a.takeResponse()
		if a.ctx != nil {
			a.ctx.Resume()
			roundtrip.AfterBody(resp, a.ctx.Cancel)
		}
		roundtrip.AfterBody(resp, h.cancelCall)
		a.ctx, h.cancelCall = nil, nil
		return resp, nil
	}
	if _, gaveUp := errors.AsType[*Error](err); !gaveUp && f != nil && f.Interrupted != nil {
		err = interruptedBy(f.Interrupted, revealed(f.Err)) // err again, but with the base's own words
	}
	return nil, roundtrip.ShowTimeout(revealed(err))
}

// discardResponse frees what is left of the latest attempt.
func (h *httpCall) discardResponse() {
	if resp := h.latest.takeResponse(); resp != nil { //nolint:bodyclose // Discard closes it.
		roundtrip.Discard(resp)
	}
	h.latest.ctx.Cancel()
}

// cleanUp frees what the caller was not given, even after a panic.
func (h *httpCall) cleanUp() {
	h.body.Finish()
	h.discardResponse()
	if h.cancelCall != nil {
		h.cancelCall()
	}
}
