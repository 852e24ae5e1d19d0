package grpcretry

import (
	"cmp"
	"io"

	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry/internal/protoinfo"
)

// RecvMsg returns the next response, from whichever RPC gives one.
func (s *stream) RecvMsg(m any) (err error) {
	var end error
	if r := s.directReceive.Load(); r != nil {
		end = s.direct(r.stream.RecvMsg, m)
		if end == nil {
			return nil
		}
		_, end = r.afterReceiving(end)
	}
	s.runThenRetry(func() {
		s.awaitReadingLocked()
		s.concludeLocked(end)
		err = s.receiveLocked(m)
	})
	return err
}

// direct runs a send or a receive that needs no lock unless it fails.
func (s *stream) direct(transfer func(m any) error, m any) error {
	returned := false
	defer func() {
		if !returned {
			s.runThenRetry(s.endAfterPanicLocked)
		}
	}()
	err := transfer(m)
	returned = true
	return err
}

func (s *stream) receiveLocked(m any) error {
	for {
		s.awaitReadingLocked()
		if s.cursor != nil {
			if err := s.cursor.checkResponse(m); err != nil {
				_ = s.failLocked(err) // the read below reports it
			}
		}
		if response := s.readAhead; response != nil {
			s.readAhead = nil
			if err := s.codec.Copy(m, response); err != nil {
				return s.failLocked(misuse("cannot decode the response into a %T: %v", m, err))
			}
			s.handOverLocked(m)
			return nil
		}
		if s.progress.drained {
			return cmp.Or(s.err, io.EOF)
		}
		got, end := s.readLocked(m)
		if got {
			s.handOverLocked(m)
		}
		s.concludeLocked(end)
		if got {
			return nil
		}
	}
}

func (s *stream) awaitReadingLocked() {
	for s.retrying || s.reading {
		s.changed.Wait()
	}
}

func (s *stream) readLocked(m any) (got bool, end error) {
	r := s.current
	s.unlocked(&s.reading, func() { got, end = r.receive(m) })
	return got, end
}

// handOverLocked does what must come before the caller sees a response.
func (s *stream) handOverLocked(m any) {
	s.commitToLocked(s.current)
	succeeded := !s.responded
	s.responded = true
	if c := s.cursor; c != nil {
		progress := NotResumable // with no request to move, a response cannot be skipped
		if c.request != nil {
			s.unlocked(&s.reading, func() { progress = c.pass(m) })
		}
		c.progress = progress
		succeeded = succeeded || c.moved
	} else if s.desc.ServerStreams && !s.done {
		s.directReceive.Store(s.current)
	}
	if succeeded {
		s.countSuccessLocked()
	}
}

// concludeLocked acts on the end of the current RPC, if a read reported one.
func (s *stream) concludeLocked(end error) {
	if end == nil {
		return
	}
	s.progress.drained = true
	switch {
	case isEOF(end) && s.done:
		s.err = nil // the server had finished before the context ended
	case isEOF(end):
		s.countSuccessLocked()
		s.finishLocked(nil)
	case !s.done:
		s.retryLocked(end)
	}
}

// readStatusLocked makes one step towards learning why the current RPC is over, for
// a caller who is not receiving. Only RecvMsg has the status, and it may give a
// response first.
func (s *stream) readStatusLocked() {
	if s.retrying || s.reading {
		s.changed.Wait()
		return
	}
	response := protoinfo.NewResponse(s.call.method)
	if !s.codec.Reads(response) && s.mayHaveResponseLocked() {
		s.forbidRetryLocked()
		return
	}
	got, end := s.readLocked(response)
	if got {
		s.readAhead = response
		s.forbidRetryLocked()
	}
	s.concludeLocked(end)
}

func (s *stream) mayHaveResponseLocked() bool {
	r := s.current
	var header metadata.MD
	s.unlocked(&s.reading, func() { header, _ = r.header() })
	return header != nil && r.aborted() == nil
}
