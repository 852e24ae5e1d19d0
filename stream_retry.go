package grpcretry

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/replay"
)

// openLocked starts an RPC and replays sends on it.
func (s *stream) openLocked(sends replay.Buffer) (err error) {
	c, p := &s.call, s.call.policy
	isRetry := s.current != nil
	r := &rpc{desc: s.desc, timeout: p.firstResponseTimeout}
	r.ctx, r.cancel = context.WithCancel(numbered(c.ctx, c.state.Attempts))
	s.current = r
	s.progress = rpcProgress{}

	opts := c.opts.forAttempt(r.room[:0], p, &r.capture, outputs{peer: p.AtMostOnce}, func(err error) {
		r.capture.finish(err)
		r.finished.Store(true)
		if err != nil {
			s.inBackground(func() { s.noteFinishLocked(r, err) })
		}
	})
	if sends.NeedsCodec() {
		opts = append(opts, grpc.ForceCodecV2(&s.codec))
	}
	var opened grpc.ClientStream
	s.unlocked(&s.retrying, func() {
		opened, err = r.open(func() (grpc.ClientStream, error) { return s.streamer(r.ctx, s.desc, s.cc, c.method, opts...) })
		c.emitReplicaChanges()
	})
	if err != nil {
		s.progress.drained = true
		return err
	}

	r.stream = opened
	s.opened = r
	c.target.NoteReached()
	if s.cursor != nil {
		c.started = time.Now() // the time that it took to open is not time spent open
	}
	if p.AtMostOnce {
		r.endBuiltInRetry() // MaxRetryRPCBufferSize(0) stops grpc's retry only after the first SendMsg
	}
	if s.responded {
		r.timeout = 0 // a resumed stream may well be quiet
	}
	if isRetry {
		// The server may answer as the replay goes, and stop reading until those answers
		// are received. So the replay cannot run on the receiver's goroutine.
		s.sending = true
		go s.replay(r, sends)
	}
	return nil
}

func (s *stream) noteFinishLocked(r *rpc, err error) {
	if r == s.current {
		s.progress.finishErr = err
	}
}

func (s *stream) replay(r *rpc, sends replay.Buffer) {
	s.inBackground(func() {
		err := s.transmitLocked(r, func() error { return sends.Replay(r.send, &s.codec) })
		if err != nil && !r.broken.Load() {
			r.abort(err)
		}
	})
}

// countSuccessLocked counts the current RPC as a success, once.
func (s *stream) countSuccessLocked() {
	if c := &s.call; !s.progress.answerCounted && !s.done && !s.retrying {
		s.progress.answerCounted = true
		c.target.NoteServed(c.method, c.started)
		c.succeeded()
	}
}

// retryLocked handles the failure of the current RPC. It returns when another has
// opened or the stream is done.
func (s *stream) retryLocked(err error) {
	for err != nil {
		s.stopCurrentLocked()
		r, f := s.current, s.failureLocked(err)
		kind, sends := EventRetry, s.sends
		if s.cursor != nil && s.committed {
			var resumable bool
			sends, resumable = s.cursor.reopen(&s.codec)
			kind = EventResume
			f.Committed = !resumable
		}
		s.unlocked(&s.retrying, func() {
			// After an interruption this may be grpc's callback, inside a direct RecvMsg,
			// whose locks a lower interceptor still holds.
			if s.call.interruption(time.Now()) == nil {
				r.describe(&f.Attempt)
			}
			err = s.call.retry(f, kind)
		})
		if err != nil {
			if s.cursor != nil && s.cursor.progress == Complete && errors.Is(s.call.history.reason, ErrCommitted) {
				err = nil
			}
			s.finishLocked(err)
			return
		}
		err = s.openLocked(sends)
	}
}

// stopCurrentLocked cancels the current RPC and waits until nobody uses it. A send
// in flight may yet commit the stream.
func (s *stream) stopCurrentLocked() {
	s.current.cancel()
	s.retrying = true
	for s.sending || s.headerCalls > 0 {
		s.changed.Wait()
	}
	s.retrying = false
	s.current.broken.Store(true)
}

func (s *stream) failureLocked(err error) *failure {
	c, r := &s.call, s.current
	f := &failure{timedOut: errors.Is(r.aborted(), errNoFirstResponse), resumable: s.cursor != nil}
	wasOpen := r.stream != nil && !f.timedOut && !neverReachedBackend(Attempt{Err: err})
	if f.resumable && (s.cursor.moved || wasOpen && time.Since(c.started) >= workedAfter) {
		s.countSuccessLocked()
		c.startOver()
	}
	f.Attempt = Attempt{Method: c.method, Number: c.state.Attempts, Err: err}
	f.Unsent, f.Committed = r.unsent(err, c.policy), s.committed
	if c.policy.AtMostOnce && s.answered == nil && !f.Unsent && !s.sendFailed {
		f.Committed = false // "maybe sent" tells the caller more
	}
	return f
}

// finishLocked ends the call. Responses that have already arrived can still be read.
func (s *stream) finishLocked(err error) {
	r := s.current
	// RecvMsg can return a cancellation while OnFinish is still on its way.
	if r.finished.Load() || s.progress.drained && r.aborted() == nil && (err == nil || isStopCode(statusOf(err).Code())) {
		s.call.opts.publish(&r.capture)
	}
	s.forbidRetryLocked()
	s.done = true
	s.err = err
	s.directSend.Store(nil)
	s.directReceive.Store(nil)
	r.cancel()
	if s.ctx != nil {
		s.ctx.cancel()
	}
	s.changed.Broadcast()
	s.unlocked(nil, func() { s.reportEnd(err) })
}

func (s *stream) reportEnd(err error) {
	defer s.call.opts.finish(err)
	s.call.end(err)
}
