package grpcretry

import (
	"io"
	"math"
	"time"
)

// replayExpiry commits a stream that is still sending this long after its second
// message. A slow trickle could otherwise repeat hours of messages.
const replayExpiry = time.Minute

// SendMsg returns once m is on a live RPC, or the stream has ended.
func (s *stream) SendMsg(m any) (err error) {
	if r := s.directSend.Load(); r != nil {
		err = s.direct(r.send, m)
		if err == nil {
			return nil
		}
	}
	s.runThenRetry(func() {
		if err == nil {
			err = s.sendLocked(m)
		}
		s.afterSendLocked(err)
	})
	if !s.desc.ClientStreams && isEOF(err) {
		return nil // or generated code would return it, and never read the status
	}
	return err
}

func (s *stream) sendLocked(m any) error {
	r := s.awaitSendingLocked()
	if err := s.keepLocked(m); err != nil {
		return s.failLocked(err)
	}
	if !r.broken.Load() {
		attempt, mayRetry := Attempt{Method: s.call.method, Number: s.call.state.Attempts}, !s.committed
		err := s.transmitLocked(r, func() error {
			// A retryable error fails the RPC, and so comes before the decision. Any other
			// is the caller's, and so is a size limit, which no replay could pass.
			attempt.Err = r.send(m)
			if attempt.Err != nil && !r.broken.Load() && mayRetry && !isSizeLimit(statusOf(attempt.Err)) && s.call.policy.classify(attempt) == Retryable {
				r.abort(attempt.Err)
			}
			return attempt.Err
		})
		if !r.broken.Load() {
			return err
		}
	}
	// m is in the buffer, so the replay on the next RPC sends it.
	for r.broken.Load() && !s.committed {
		s.readStatusLocked()
		r = s.awaitSendingLocked()
	}
	if r.broken.Load() {
		return io.EOF
	}
	return nil
}

// afterSendLocked takes the result that the caller is about to get.
func (s *stream) afterSendLocked(err error) {
	r := s.current
	switch {
	case err != nil:
		s.sendFailed = true
		s.directSend.Store(nil)
		s.forbidRetryLocked()
		if !isEOF(err) && s.progress.finishErr != nil { // grpc has ended the RPC over it
			r.abort(err)
		}
	case s.committed && s.cursor == nil && s.desc.ClientStreams && !s.done && !s.retrying && !r.broken.Load():
		s.directSend.Store(r)
	}
}

func (s *stream) awaitSendingLocked() *rpc {
	for s.retrying || s.sending {
		s.changed.Wait()
	}
	return s.current
}

// keepLocked records m for replay and resumption.
func (s *stream) keepLocked(m any) error {
	s.sendCount++
	if s.halfClosed || s.sendCount > 1 && !s.desc.ClientStreams {
		s.forbidRetryLocked() // grpc is about to refuse it
	}
	if s.sendCount > 1 {
		s.cursor = nil
	}
	if c := s.cursor; c != nil {
		if err := c.checkRequest(m); err != nil {
			return err
		}
		if err := c.open(m, &s.codec); err != nil {
			return err
		}
	}
	if s.committed || s.call.policy.disabled() {
		return nil
	}

	limit := s.call.policy.replayLimit
	if !s.desc.ClientStreams {
		limit = math.MaxInt
	}
	s.sends.Add(m, limit, &s.codec)
	if s.sendCount == 2 {
		s.expiry = time.AfterFunc(replayExpiry, func() { s.inBackground(s.commitLocked) })
	}
	return nil
}

// CloseSend never waits for a retry: the replay ends with the half-close.
func (s *stream) CloseSend() (err error) {
	s.runThenRetry(func() {
		s.halfClosed = true
		if !s.retrying && !s.sending {
			err = s.halfCloseLocked(s.current)
		}
	})
	return err
}

// transmitLocked runs send in the sending role, and then any half-close that is due.
func (s *stream) transmitLocked(r *rpc, send func() error) (err error) {
	s.unlocked(&s.sending, func() { err = send() })
	if err != nil {
		return err
	}
	if s.sends.Full() && !r.broken.Load() {
		s.commitLocked()
	}
	return s.halfCloseLocked(r)
}

// halfCloseLocked passes on the caller's half-close, once. An RPC that missed a
// message never gets it, so a truncated upload cannot succeed.
func (s *stream) halfCloseLocked(r *rpc) (err error) {
	if s.halfClosed && !s.progress.halfClosed && !r.broken.Load() {
		s.progress.halfClosed = true
		s.unlocked(&s.sending, func() { err = r.stream.CloseSend() })
	}
	return err
}
