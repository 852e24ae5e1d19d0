package roundtrip

import (
	"bytes"
	"io"
	"net/http"
	"time"
)

const (
	// A body is read ahead until it has given aheadBytes, or taken aheadReads.
	aheadBytes, aheadReads = 64 << 10, 256
	// drainTime is how long a retry with no backoff waits to reuse the connection.
	drainTime = 20 * time.Millisecond
)

// ReadAhead starts to move resp's body into memory. That frees the connection while
// the call waits, and leaves the body whole in case the wait ends in giving up.
func ReadAhead(resp *http.Response) {
	b := &aheadBody{ReadCloser: resp.Body, started: time.Now(), chunks: make(chan []byte, aheadReads), done: make(chan struct{})}
	resp.Body = b
	go b.fill()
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

type aheadBody struct {
	io.ReadCloser
	started time.Time
	chunks  chan []byte
	done    chan struct{}
	err     error // that ended fill, set before chunks is closed

	unread []byte // of the latest chunk
}

func (b *aheadBody) fill() {
	defer close(b.done)
	defer close(b.chunks)
	buf := make([]byte, 4<<10)
	for reads, total := 0, 0; reads < aheadReads && total < aheadBytes && b.err == nil; reads++ {
		var n int
		if n, b.err = b.ReadCloser.Read(buf); n > 0 {
			b.chunks <- bytes.Clone(buf[:n])
			total += n
		}
	}
}

func (b *aheadBody) Read(p []byte) (int, error) {
	if len(b.unread) == 0 {
		b.unread = <-b.chunks
	}
	switch {
	case len(b.unread) > 0:
		n := copy(p, b.unread)
		b.unread = b.unread[n:]
		return n, nil
	case b.err != nil:
		return 0, b.err
	}
	return b.ReadCloser.Read(p)
}

// AfterClose has release, which may be nil, called when resp's body is closed.
func AfterClose(resp *http.Response, release func()) {
	if release == nil {
		return
	}
	body := &releasingBody{resp.Body, release}
	if w, ok := resp.Body.(io.Writer); ok {
		resp.Body = upgradedBody{body, w}
	} else {
		resp.Body = body
	}
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b *releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

// An upgradedBody is the connection itself, after 101 Switching Protocols.
type upgradedBody struct {
	*releasingBody
	io.Writer
}

// CloseWrite is how httputil.ReverseProxy passes on a half close.
func (b upgradedBody) CloseWrite() error {
	if conn, ok := b.Writer.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return http.ErrNotSupported
}
