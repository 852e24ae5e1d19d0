package grpcretry

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/grpcretry/grpcretry/internal/message"
	"github.com/grpcretry/grpcretry/internal/replay"
)

// A stream is the caller's one ClientStream over a series of RPCs.
//
//	           +----------- an RPC fails ------------+
//	           v                                     |
//	start -> retrying -- opens, replays the sends -> open -- a response, headers, --> committed
//	          |   ^                                  |       or too much to keep       |    |
//	          |   +----------------------------------|--- fails, and can be resumed ---+    |
//	          | gives up                             | ends                            ends |
//	          +--------------------> done <----------+--------------------------------------+
//
// Whoever learns of a failure retries it while the others wait: the receiver, a
// sender, Header, or grpc's callback if nobody else is there. mu guards the fields
// below it, but is never held while blocking. The role fields say who is at work
// outside it, and changed wakes those who wait for them.
type stream struct {
	call     call // belongs to whoever set retrying, while that is set
	cc       *grpc.ClientConn
	desc     *grpc.StreamDesc
	streamer grpc.Streamer
	codec    message.Codec

	// Once no retry can follow, messages go straight to the RPC, without the lock.
	directSend, directReceive atomic.Pointer[rpc]

	mu      sync.Mutex
	changed sync.Cond

	retrying    bool // deciding, waiting, or opening an RPC
	sending     bool // the caller, or a replay
	reading     bool // the caller, or a read ahead
	headerCalls int

	current  *rpc
	progress rpcProgress // of current
	opened   *rpc        // the latest that did open
	answered *rpc        // the one whose headers or first response the caller got

	sends      replay.Buffer
	sendCount  int
	halfClosed bool
	sendFailed bool        // and the caller was told
	expiry     *time.Timer // commits an upload that goes on and on

	committed bool
	responded bool
	readAhead proto.Message // a response that is owed to the caller
	cursor    *cursor       // nil unless the stream may be resumed

	done     bool
	err      error // once done; nil for success
	panicked any   // on another goroutine, and yet to be raised on the caller's
	ctx      *streamContext
}

// rpcProgress is how far the stream has got with its current RPC.
type rpcProgress struct {
	halfClosed bool
	credited   bool  // as a success
	drained    bool  // it gives no more messages
	finishErr  error // the failure given to its OnFinish, if that has yet to be handled
	watched    bool  // for its context's end
}

func (r *Retrier) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s := &stream{cc: cc, desc: desc, streamer: streamer, codec: message.CodecOf(opts)}
	s.changed.L = &s.mu
	c := &s.call
	c.init(ctx, r.policyFor(method), r.connectionOf(cc), cc, method, slices.Clone(opts))
	if c.needsExtras() {
		c.use(new(extras))
	}
	if err := c.begin(); err != nil {
		s.reportEnd(err)
		return nil, err
	}
	if p := c.policy; p.resume != nil && p.mayRepeat() && desc.ServerStreams {
		s.cursor = &cursor{resumeFunc: p.resume, progress: Resumable}
	}

	var err error
	s.runThenRetry(func() {
		if failed := s.openLocked(replay.Buffer{}); failed != nil {
			s.retryLocked(failed)
		}
		err = s.err
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Header waits for an RPC that has headers, and commits the stream to it.
// Like grpc's, it leaves a failure for RecvMsg to report.
func (s *stream) Header() (md metadata.MD, err error) {
	s.runThenRetry(func() { md, err = s.headerLocked() })
	return md, err
}

func (s *stream) headerLocked() (metadata.MD, error) {
	for {
		for s.retrying && s.answered == nil {
			s.changed.Wait()
		}
		r := cmp.Or(s.answered, s.current)
		if r.stream == nil {
			return nil, nil
		}
		md, err := s.awaitHeaderLocked(r)
		switch {
		case r == s.answered || s.done || s.readAhead != nil:
			return md, err
		case md != nil && r.aborted() == nil && !s.retrying:
			s.commitToLocked(r)
			return md, err
		}
		s.readStatusLocked()
	}
}

func (s *stream) awaitHeaderLocked(r *rpc) (md metadata.MD, err error) {
	s.headerCalls++
	defer func() { s.headerCalls-- }()
	s.unlocked(nil, func() { md, err = r.header() })
	return md, err
}

// Trailer returns nil until the stream has ended.
func (s *stream) Trailer() metadata.MD {
	s.mu.Lock()
	r, done := s.current, s.done
	s.mu.Unlock()
	if !done || r.stream == nil || r.aborted() != nil && !r.finished.Load() {
		return nil
	}
	return r.stream.Trailer()
}

// commitLocked gives up replaying what was sent, and frees it.
func (s *stream) commitLocked() {
	s.committed, s.sends = true, replay.Buffer{}
	if s.expiry != nil {
		s.expiry.Stop()
		s.expiry = nil
	}
}

func (s *stream) commitToLocked(r *rpc) {
	s.commitLocked()
	s.answered = cmp.Or(s.answered, r)
}

// forbidRetryLocked rules out any further RPC, by resumption too.
func (s *stream) forbidRetryLocked() {
	s.commitLocked()
	s.cursor = nil
}

// failLocked ends the stream with err, which it returns.
func (s *stream) failLocked(err error) error {
	s.forbidRetryLocked()
	s.current.abort(err)
	return err
}
