package roundtrip

import (
	"context"
	"net"
	"net/http/httptrace"
	"sync"
	"time"
)

// A Host hears of a new connection as soon as it is made, since the answer may be slow.
type Host interface{ Connected(started time.Time) }

// Trace follows one attempt through net/http. A nil Trace knows nothing.
type Trace struct {
	hooks httptrace.ClientTrace

	mu         sync.Mutex
	wantedConn bool
	gotConn    bool
	conn       net.Conn
	reused     bool
}

// Start returns the context for an attempt begun at started. A trace already in ctx still runs.
func (t *Trace) Start(ctx context.Context, host Host, started time.Time) context.Context {
	t.hooks.GetConn = func(string) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.wantedConn = true
	}
	t.hooks.GotConn = func(info httptrace.GotConnInfo) {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.gotConn, t.conn, t.reused = true, info.Conn, info.Reused; !info.Reused {
			host.Connected(started)
		}
	}
	return httptrace.WithClientTrace(ctx, &t.hooks)
}

// NeverConnected reports whether a connection was asked for and none came, which
// proves that nothing was written. The silence of a RoundTripper that does not trace
// proves nothing. Nor does that of WroteHeaders, which may come after RoundTrip returns.
func (t *Trace) NeverConnected() bool {
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.wantedConn && !t.gotConn
}

// Reused reports whether the attempt's connection had carried an earlier request.
func (t *Trace) Reused() bool {
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.reused
}

// Peer returns the other end of the attempt's connection, or nil.
func (t *Trace) Peer() net.Addr {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.conn == nil {
		return nil
	}
	return t.conn.RemoteAddr()
}
