package grpcretry

// This file turns the errors and statuses of HTTP attempts into failures.

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/lost"
	"github.com/grpcretry/grpcretry/internal/roundtrip"
)

func (h *httpCall) failureOfError(err error) *failure {
	a := &h.latest
	f := &failure{Attempt: Attempt{Err: roundtrip.Redact(err)}, timedOut: a.ctx.TimedOut()}
	if f.timedOut {
		f.Err = interruptedBy(context.DeadlineExceeded, f.Err)
	}
	a.ctx.Cancel()

	couldNotConnect := h.couldNotConnect(err)
	f.Unsent = couldNotConnect || !a.progress.Answered && roundtrip.WasExcludedByGoAway(err)
	f.Unrepeatable = h.isHTTPWrite
	h.mayHaveRun = h.mayHaveRun || !a.progress.NeverConnected()
	h.complete(f)
	if f.Retryable && couldNotConnect {
		// net/http redials by itself when a long poll is cut. That time was no part of the outage.
		if dialHung := a.progress.NeverConnected() || os.IsTimeout(err); !dialHung {
			f.Started = f.Ended
		}
		f.outage = h.host.Unreachable(&h.policy.Policy, &f.Failure)
	}
	return f
}

// couldNotConnect reports whether the latest attempt failed for want of a connection,
// with as much proof that it did not run as the request needs.
func (h *httpCall) couldNotConnect(err error) bool {
	p := h.latest.progress
	switch {
	case h.isFreeToRepeat():
		return p.Connecting || lost.WhileConnecting(err)
	case h.policy.AtMostOnce:
		return p.NeverConnected()
	case h.isHTTPWrite && !h.transport.isPlain: // the base may resend it, or add a key so that net/http does
		return p.NeverConnected()
	}
	// net/http seeks a second connection for such a request only if the first did not
	// deliver it, as in a graceful HTTP/2 restart.
	return p.Connecting && !p.Answered
}

func (h *httpCall) failureOfStatus() *failure {
	resp := h.latest.resp
	delay, hasDelay := roundtrip.RetryAfter(resp.Header)
	f := &failure{Attempt: Attempt{Err: &UpstreamError{Code: resp.StatusCode, RetryAfter: delay}}}
	h.latest.held = &roundtrip.Held{Response: resp, Context: h.latest.ctx, IsPlain: h.transport.isPlain}
	f.beforeWait = h.latest.held.BeginWait

	wasRefused := resp.StatusCode < http.StatusInternalServerError
	// A base that follows a 303 gives the answer to a GET, made after the write has run.
	answersAnother := resp.Request != nil && cmp.Or(resp.Request.Method, http.MethodGet) != h.httpMethod
	f.Unrepeatable = h.isHTTPWrite && (!wasRefused || answersAnother)
	h.mayHaveRun = h.mayHaveRun || !wasRefused || h.latest.progress.Resent
	f.MayBeRunning = resp.StatusCode == http.StatusConflict && h.mayHaveRun && h.isKeyedWrite() && h.policy.mayRepeat()

	if h.policy.classifier != nil {
		f.Header = metadata.MD{}
		for name, values := range resp.Header {
			f.Header.Append(name, values...)
		}
	}
	h.complete(f)
	f.Header = nil    // not for observers: it may hold cookies and URLs
	if !f.Retryable { // only a retryable refusal says that the request was not processed
		f.Unrepeatable = h.isHTTPWrite
	}

	hasDelay = hasDelay || f.Pushback.Kind != decision.NoPushback // which a classifier may have set
	if f.Retryable && !hasDelay && (resp.StatusCode == http.StatusBadGateway || resp.StatusCode == http.StatusServiceUnavailable) {
		f.outage = h.host.NoBackend(h.method, &h.policy.Policy, &f.Failure)
	}
	return f
}

// complete fills in what errors and statuses have in common, and has f classified.
func (h *httpCall) complete(f *failure) {
	f.Method, f.Number, f.Peer = h.httpMethod, h.state.Attempts, h.latest.progress.Peer()
	// A write that may have run ends on ErrMaybeSent, which says more than ErrCommitted.
	f.Committed = !f.IsUnsafeToRepeat(&h.policy.Policy) && !h.body.TakeBack(f.Unsent)
	h.examine(f, time.Now())
}

// cannotReplay ends the call on the previous attempt, since GetBody has failed.
func (h *httpCall) cannotReplay(err error) *failure {
	f := h.failed
	f.Committed = true
	f.Err = roundtrip.Redact(fmt.Errorf("%w, and then GetBody failed: %w", revealed(f.Err), err))
	h.state.Attempts = f.Number
	return f
}
