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
// Whoever learns of a failure retries it while the others wait. That may be the receiver,
// a sender, Header, or grpc's callback if nobody else is there.
//
// These always hold:
//
//  1. mu guards the fields below it. It is released for anything that waits on the
//     network or a timer, and for observers, classifiers and a resume function. Only a
//     logger may run under it, to record that a long wait has ended.
//  2. Work outside mu is done in a role: retrying, sending or reading. Each role has one
//     holder at a time, and changed wakes those who wait for it.
//  3. While retrying is set, its holder owns call, and nobody starts a send or a read.
//  4. The next RPC opens only when the current one is cancelled and nobody is using it.
//  5. Until the stream is committed, sends holds every message that the caller has sent.
//     A new RPC gets them all, in order, before any other.
//  6. An RPC that missed a message is never half-closed, so a cut upload cannot succeed.
//  7. The stream is committed before the caller sees a response, headers or a failed
//     send. After that only the cursor can open another RPC, so no response comes twice.
//  8. directSend is set only when no RPC can follow, and directReceive when none can be
//     resumed. Both are cleared when the stream is done.
//  9. done is set once, and observers and OnFinish then hear of the end once.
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
	halfClosed    bool
	answerCounted bool  // by the budget
	drained       bool  // it gives no more messages
	finishErr     error // the failure given to its OnFinish, if that has yet to be handled
	watched       bool  // for its context's end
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
	s.committed = true
	s.sends = replay.Buffer{}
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
