package roundtrip

import (
	"context"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"time"
)

// A Host hears of a new connection as soon as it is made, since the answer may be slow.
type Host interface{ NoteConnected(started time.Time) }

// Progress is how far an attempt got. One attempt can use several connections, because
// net/http resends some requests itself, and a base may make requests of its own.
// It is all zero for a base that does not support httptrace.
type Progress struct {
	Connecting bool // a connection was asked for, and has not come
	Connected  bool // a connection came, at any time
	Answered   bool // a response began, at any time
	Resent     bool // a connection came while the request on the one before was unanswered

	// Of the latest connection.
	Reused  bool
	conn    net.Conn
	pending bool // no response has begun on it
}

// NeverConnected proves that nothing was written. The silence of WroteHeaders would
// not, since it may be called after RoundTrip returns.
func (p Progress) NeverConnected() bool { return p.Connecting && !p.Connected }

// Peer returns the other end of the latest connection, or nil.
func (p Progress) Peer() net.Addr {
	if p.conn == nil {
		return nil
	}
	return p.conn.RemoteAddr()
}

// A Trace follows one attempt through net/http.
type Trace struct {
	// Request is the copy to send. It lives here to save an allocation.
	Request http.Request
	hooks   httptrace.ClientTrace

	mu       sync.Mutex
	progress Progress
}

// NewTrace follows a copy of req, for an attempt begun at started. A trace already in ctx still runs.
func NewTrace(ctx context.Context, req *http.Request, host Host, started time.Time) *Trace {
	t := new(Trace)
	p := &t.progress
	t.hooks.GetConn = func(string) {
		t.mu.Lock()
		defer t.mu.Unlock()
		p.Connecting = true
	}
	t.hooks.GotConn = func(info httptrace.GotConnInfo) {
		t.mu.Lock()
		defer t.mu.Unlock()
		p.Resent = p.Resent || p.pending
		p.pending = true
		p.Connecting = false
		p.Connected = true
		p.conn, p.Reused = info.Conn, info.Reused
		if !info.Reused {
			host.NoteConnected(started)
		}
	}
	t.hooks.GotFirstResponseByte = func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		p.Answered = true
		p.pending = false
	}
	t.Request = *req.WithContext(httptrace.WithClientTrace(ctx, &t.hooks))
	return t
}

// Progress returns what has happened so far.
func (t *Trace) Progress() Progress {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.progress
}
