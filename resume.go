package grpcretry

import (
	"math"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/grpcretry/grpcretry/internal/message"
	"github.com/grpcretry/grpcretry/internal/replay"
)

// Progress says where a response leaves a stream. The latest answer decides.
type Progress int

const (
	// NotResumable is between checkpoints: a failure now goes to the caller.
	NotResumable Progress = iota
	// Resumable means that the request now asks for exactly what is left.
	Resumable
	// Complete means that nothing is left: a retryable failure now ends the
	// stream with io.EOF.
	Complete
)

// WithResume continues a committed server stream after a retryable failure, and
// a bidirectional one on which the caller sent exactly one message. Other calls
// ignore it.
//
// advance runs for each response before the caller gets it. It should change req, a
// private copy of the opening request, to ask for what comes after got. It must copy
// any slice or message that it takes from got, which belongs to the caller.
//
// The attempt count and the backoff start over whenever the stream has worked: its request
// has changed since it was last opened, or it stayed open for 5 s. A stream that a proxy
// cuts is resumed whatever code that gives it.
//
// A stream whose types are not Req and Resp fails with Internal, so set this option for
// one call or within [ForMethod].
func WithResume[Req, Resp any](advance func(req *Req, got *Resp) Progress) Option {
	if advance == nil {
		return invalid("WithResume(nil): want a function")
	}
	fn := &resumeFunc{
		newRequest:    func() any { return new(Req) },
		checkRequest:  checkType[Req],
		checkResponse: checkType[Resp],
		advance:       func(req, got any) Progress { return advance(req.(*Req), got.(*Resp)) },
	}
	return setting(func(p *policy) { p.resume = fn })
}

// resumeFunc is the user's function in the untyped terms of grpc.ClientStream.
type resumeFunc struct {
	newRequest                  func() any
	checkRequest, checkResponse func(m any) error
	advance                     func(req, got any) Progress
}

func checkType[T any](m any) error {
	if typed, ok := m.(*T); !ok {
		return misuse("invalid option WithResume: its function takes %T, want the stream's %T", typed, m)
	}
	return nil
}

// workedAfter is how long a quiet RPC must stay open to count as having worked.
const workedAfter = 5 * time.Second

// A cursor is a resumable stream's place.
type cursor struct {
	*resumeFunc
	request  any // nil until the caller has sent it
	opened   any // the request as it was last sent
	moved    bool
	progress Progress
}

// open records the request that an attempt starts from.
func (c *cursor) open(req any, codec *message.Codec) error {
	var copies [2]any
	for i := range copies {
		if view := message.Reflect(req); view != nil {
			copies[i] = proto.Clone(view.Interface())
			continue
		}
		copies[i] = c.newRequest()
		if err := codec.Copy(copies[i], req); err != nil {
			return misuse("WithResume cannot copy the request, a %T: %v", req, err)
		}
	}
	c.request, c.opened = copies[0], copies[1]
	c.moved = false
	return nil
}

// pass moves the request past a response. It compares only until the first
// move, so a stream that is under way pays nothing for it.
func (c *cursor) pass(got any) Progress {
	progress := c.advance(c.request, got)
	c.moved = c.moved || !message.Equal(c.request, c.opened)
	return progress
}

// reopen returns what the next attempt must send, if the stream can go on.
func (c *cursor) reopen(codec *message.Codec) (sends replay.Buffer, ok bool) {
	if c.request == nil || c.progress != Resumable {
		return sends, false
	}
	sends.Add(c.request, math.MaxInt, codec)
	return sends, c.open(c.request, codec) == nil
}
