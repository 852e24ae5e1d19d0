package grpcretry

import "context"

// A streamContext lasts as long as the stream, and has the values of its latest
// RPC, such as the peer.
type streamContext struct {
	context.Context
	cancel context.CancelFunc
	stream *stream
}

// Context neither commits the stream nor ends between attempts.
func (s *stream) Context() context.Context {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx == nil {
		s.ctx = &streamContext{stream: s}
		s.ctx.Context, s.ctx.cancel = context.WithCancel(s.call.ctx)
		if s.done {
			s.ctx.cancel()
		}
	}
	return s.ctx
}

func (c *streamContext) Value(key any) any {
	own := c.Context.Value(key)
	// Package context finds a context's cancellation through a value that is a
	// context. That must be the stream's, and not an RPC's.
	if _, ok := own.(context.Context); ok {
		return own
	}
	c.stream.mu.Lock()
	r := c.stream.opened
	c.stream.mu.Unlock()
	return r.stream.Context().Value(key)
}
