package roundtrip

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	// A body is read ahead until it has given aheadBytes, or taken aheadReads.
	aheadBytes, aheadReads = 64 << 10, 256
	// drainTime is how long a retry with no backoff waits to reuse the connection.
	drainTime = 20 * time.Millisecond
)

// Held is a failed attempt's response, which a call keeps through its wait for a
// retry, in case it then gives up.
type Held struct {
	Response *http.Response // replaced by BeginWait
	Context  *Context       // the attempt's, or nil if it had none of its own
	IsPlain  bool           // Response came straight from an http.Transport
}

// BeginWait pauses the attempt's timeout, and starts to move the body into memory. That
// frees the connection while the call waits, and leaves the body whole.
//
// A read that has stalled is ended through the attempt's context. With no context, it
// can be ended only by Close, which net/http's own bodies are made to allow. Any other
// body is then read only if it has a known length. If that one stalls, it stays open
// until its server or the caller's context ends it.
func (h *Held) BeginWait() {
	h.Context.Pause()
	interrupt := func() {}
	switch body := h.Response.Body; {
	case h.Context != nil:
		interrupt = h.Context.Cancel
	case h.IsPlain:
		interrupt = func() { _ = body.Close() }
	case h.Response.ContentLength < 0:
		return
	}
	h.Response = readAhead(h.Response, interrupt) //nolint:bodyclose // Whoever takes h.Response closes it.
}

// readAhead returns a copy to use in place of resp, because a read may write to resp.Trailer.
func readAhead(resp *http.Response, interrupt func()) *http.Response {
	held := new(*resp)
	held.Trailer = resp.Trailer.Clone()
	b := &aheadBody{
		source: resp, held: held, interrupt: interrupt,
		started: time.Now(), closing: make(chan struct{}),
		chunks: make(chan []byte, aheadReads), done: make(chan struct{}),
	}
	held.Body = b
	go b.fill()
	return held
}

// Discard closes the body of a response that a retry replaces.
func Discard(resp *http.Response) {
	if b, ok := resp.Body.(*aheadBody); ok {
		select {
		case <-b.done:
		case <-time.After(drainTime - time.Since(b.started)):
		}
	}
	_ = resp.Body.Close()
}

// An aheadBody is the body of held. Only fill touches source until done is closed.
type aheadBody struct {
	source, held *http.Response
	interrupt    func()
	started      time.Time
	closed       atomic.Bool
	closing      chan struct{} // ends a Read, even if fill cannot be interrupted

	chunks chan []byte
	done   chan struct{}
	err    error // that ended fill, set before chunks is closed

	unread []byte // of the latest chunk
}

func (b *aheadBody) fill() {
	defer close(b.chunks)
	defer close(b.done)
	defer func() {
		if value := recover(); value != nil { // no caller could recover it on this goroutine
			b.err = fmt.Errorf("grpcretry: panic in reading the response body: %v", value)
		}
	}()
	buf := make([]byte, 4<<10)
	for reads, total := 0, 0; reads < aheadReads && total < aheadBytes && b.err == nil && !b.closed.Load(); reads++ {
		var n int
		n, b.err = b.source.Body.Read(buf)
		if n > 0 {
			b.chunks <- bytes.Clone(buf[:n])
			total += n
		}
	}
}

func (b *aheadBody) Read(p []byte) (n int, err error) {
	if len(b.unread) == 0 {
		select {
		case b.unread = <-b.chunks:
		case <-b.closing:
		}
	}
	switch {
	case b.closed.Load():
		return 0, http.ErrBodyReadAfterClose
	case len(b.unread) > 0:
		n = copy(p, b.unread)
		b.unread = b.unread[n:]
	case b.err != nil:
		err = b.err
	default:
		n, err = b.source.Body.Read(p)
	}
	if err == io.EOF {
		b.passOnTrailer()
	}
	return n, err
}

// passOnTrailer fills the map that the caller may already hold, as net/http does.
func (b *aheadBody) passOnTrailer() {
	if b.held.Trailer == nil {
		b.held.Trailer = b.source.Trailer
	} else {
		maps.Copy(b.held.Trailer, b.source.Trailer)
	}
}

// Close waits for no read, and closes the source only once fill has left it. A wrapped
// body need not allow Close during Read.
func (b *aheadBody) Close() error {
	if b.closed.Swap(true) {
		return nil
	}
	close(b.closing)
	select {
	case <-b.done:
		return b.source.Body.Close()
	default:
	}
	b.interrupt()
	go func() {
		<-b.done
		_ = b.source.Body.Close()
	}()
	return nil
}
