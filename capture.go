package grpcretry

import (
	"errors"
	"net"
	"sync/atomic"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

// A capture takes what grpc reports about one attempt through call options.
//
// A lower interceptor may give those options to no RPC, to several, or to one that
// outlives the attempt. So what grpc wrote is read in OnFinish, which runs on the
// goroutine that wrote it.
type capture struct {
	header, trailer metadata.MD
	peer            peer.Peer

	sent   atomic.Int32              // RPCs that finished after one had been sent
	failed atomic.Pointer[failedRPC] // the latest
}

// A failedRPC is a copy of a capture as an RPC's failure left it.
type failedRPC struct {
	err             error
	header, trailer metadata.MD
	peer            net.Addr
}

// unwritten marks a peer that grpc has not filled in, as it does once an RPC has a
// stream. A nil address would not show that, since some connections have none.
type unwritten struct{ *net.TCPAddr }

func isWritten(p *peer.Peer) bool {
	_, marked := p.LocalAddr.(unwritten)
	return !marked
}

// finish is the attempt's OnFinish.
func (c *capture) finish(err error) {
	if isWritten(&c.peer) {
		c.sent.Add(1)
	}
	if err != nil {
		c.failed.Store(c.copy(err))
	}
}

func (c *capture) wasSent() bool { return c.sent.Load() > 0 }

func (c *capture) copy(err error) *failedRPC {
	return &failedRPC{err: err, header: c.header, trailer: c.trailer, peer: c.peer.Addr}
}

// unsent reports whether the attempt that failed with err never reached a server.
// An at-most-once call needs proof that the capture is about that very failure, and
// not about a side call of a lower interceptor's.
func (c *capture) unsent(err error, p *policy) bool {
	failed, sent := c.failed.Load(), c.sent.Load()
	if failed == nil || p.AtMostOnce && !errors.Is(err, failed.err) {
		return false
	}
	return sent == 0 || sent == 1 && wasExcludedByGoAway(err)
}
