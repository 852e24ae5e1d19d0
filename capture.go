package grpcretry

import (
	"errors"
	"net"
	"sync"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

// A capture takes what grpc reports about one attempt through call options.
//
// A lower interceptor may give those options to no RPC, to several, or to one that
// outlives the attempt. So what grpc wrote is copied in OnFinish, which runs on the
// goroutine that wrote it, and the retry logic reads only the copy.
type capture struct {
	header, trailer metadata.MD
	peer            peer.Peer

	mu     sync.Mutex
	latest report
}

// A report is a capture as of the latest RPC to finish.
type report struct {
	finishes        int
	err             error
	sent            bool // by any of them
	header, trailer metadata.MD
	peer            net.Addr
}

// unwritten marks a peer that grpc has not filled in, as it does once an RPC has a
// stream. A nil address would not show that, since some connections have none.
type unwritten struct{ *net.TCPAddr }

func isWritten(p *peer.Peer) bool { return p.LocalAddr != unwritten{} }

// finish is the attempt's OnFinish.
func (c *capture) finish(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.latest = report{
		finishes: c.latest.finishes + 1,
		err:      err,
		sent:     c.latest.sent || isWritten(&c.peer),
		header:   c.header,
		trailer:  c.trailer,
		peer:     c.peer.Addr,
	}
}

func (c *capture) report() report {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest
}

// unsent reports whether the attempt that failed with err never reached a server.
// An at-most-once call needs proof that the report is about that very failure, and
// not about a side call of a lower interceptor's.
func (r *report) unsent(err error, p *policy) bool {
	if r.finishes == 0 || p.AtMostOnce && !errors.Is(err, r.err) {
		return false
	}
	return !r.sent || r.finishes == 1 && wasExcludedByGoAway(err)
}
