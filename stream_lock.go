package grpcretry

import (
	"context"
	"time"
)

// runThenRetry runs f under the lock, for one of the caller's methods. If the RPC
// has failed meanwhile and nobody else is there, it goes on to retry or end the
// stream, which can take a whole backoff: the caller may never come back.
func (s *stream) runThenRetry(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	returned := false
	defer func() {
		if !returned {
			s.endAfterPanicLocked()
		}
	}()
	f()
	s.handleUnattendedFailureLocked()
	returned = true
	if value := s.panicked; value != nil {
		s.panicked = nil
		panic(value)
	}
}

// unlocked runs f, which may block or run the user's code, without the lock. It
// holds the role meanwhile, unless that is nil.
func (s *stream) unlocked(role *bool, f func()) {
	if role != nil {
		*role = true
	}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		if role != nil {
			*role = false
		}
		s.changed.Broadcast()
	}()
	f()
}

// inBackground is runThenRetry for a goroutine that is not the caller's. It keeps
// the lock until a panic is stored, so that no method can end without raising it.
func (s *stream) inBackground(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	keep := func(value any) { s.panicked = value }
	defer catchPanic(keep) // from an observer that hears of the first
	defer catchPanic(func(value any) {
		keep(value)
		s.endAfterPanicLocked()
	})
	f()
	s.handleUnattendedFailureLocked()
}

func (s *stream) endAfterPanicLocked() {
	if s.done {
		return
	}
	_ = s.failLocked(errPanicked)
	if !s.retrying { // else that goroutine carries on, with no retry after this one
		s.finishLocked(errPanicked)
	}
}

func (s *stream) handleUnattendedFailureLocked() {
	for !s.done && !s.retrying && !s.sending && !s.reading && s.headerCalls == 0 {
		switch aborted, err := s.current.aborted(), s.progress.finishErr; {
		case aborted != nil:
			s.retryLocked(aborted)
		case err == nil:
			return
		case isFalseEOF(err) && s.current.sending.Load():
			return // a direct send, which is about to fail and come here
		case isFalseEOF(err):
			s.progress.finishErr = nil
			s.readStatusLocked()
		case s.call.interruption(time.Now()) != nil:
			s.retryLocked(err)
		default:
			// It may be another RPC that has finished, which a lower interceptor opened
			// with the same options. If it is ours, the caller will read or cancel.
			if !s.progress.watched {
				s.progress.watched = true
				context.AfterFunc(s.current.ctx, func() { s.inBackground(func() {}) })
			}
			return
		}
	}
}
