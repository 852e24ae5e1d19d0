package grpcretry

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/grpcretry/grpcretry/internal/message"
)

var errNoFirstResponse = interruptedBy(fmt.Errorf("grpcretry: first response timeout: %w", context.DeadlineExceeded), nil)

// An rpc is one attempt of a stream, and knows nothing of retries. It works around the
// defects of grpc-go that show within a single RPC; docs/architecture.md lists them all.
// As with grpc's own stream, one goroutine may send while another receives.
type rpc struct {
	ctx     context.Context
	cancel  context.CancelFunc
	desc    *grpc.StreamDesc
	timeout time.Duration     // on each wait for the server until it responds, or zero
	stream  grpc.ClientStream // nil if it did not open
	capture capture
	room    streamOptionRoom

	abortErr atomic.Pointer[error]
	broken   atomic.Bool  // it takes no more messages
	received atomic.Bool  // it has given a response
	finished atomic.Bool  // by grpc, which until then may be writing the trailer
	sending  atomic.Bool  // a send is in progress, before the first response
	awaiting atomic.Int32 // waits for the headers or the first response
}

// abort cancels the RPC, and makes err its failure unless it has one.
func (r *rpc) abort(err error) {
	r.abortErr.CompareAndSwap(nil, &err)
	r.broken.Store(true)
	r.cancel()
}

// aborted returns why this package cancelled the RPC, or nil.
func (r *rpc) aborted() error {
	if err := r.abortErr.Load(); err != nil {
		return *err
	}
	return nil
}

// orAborted prefers the reason for an abort to the error that the abort caused.
func (r *rpc) orAborted(err error) error {
	if aborted := r.aborted(); aborted != nil {
		return aborted
	}
	return err
}

// open runs start, which calls the streamer.
func (r *rpc) open(start func() (grpc.ClientStream, error)) (stream grpc.ClientStream, err error) {
	r.underTimeout(func() { stream, err = start() })
	if err != nil {
		return nil, r.orAborted(replaceFalseEOF(err))
	}
	return stream, nil
}

// underTimeout runs a wait for the server under the first-response timeout.
func (r *rpc) underTimeout(wait func()) {
	if r.timeout > 0 {
		timer := time.AfterFunc(r.timeout, func() { r.abort(errNoFirstResponse) })
		defer func() {
			if !timer.Stop() { // its goroutine may have yet to run
				r.abort(errNoFirstResponse)
			}
		}()
	}
	wait()
}

// endBuiltInRetry commits grpc's own stream, which Context does as a side effect.
//
// If a connection dies before a stream's headers are written, grpc-go's SendMsg
// returns io.EOF, and its next RecvMsg or Header revives the stream. Nobody would
// send the rest. So grpc's retry must end before a receive can follow a failed
// send, which is whenever one has failed or the two overlap.
func (r *rpc) endBuiltInRetry() { r.stream.Context() }

func (r *rpc) couldRevive() bool { return r.desc.ClientStreams && !r.received.Load() }

// awaitFirst runs a wait for the headers or the first response.
func (r *rpc) awaitFirst(wait func()) {
	r.awaiting.Add(1)
	defer r.awaiting.Add(-1)
	if r.couldRevive() && (r.sending.Load() || r.broken.Load()) {
		r.endBuiltInRetry()
	}
	r.underTimeout(wait)
}

// send returns io.EOF if the RPC has ended, and then only receive has the outcome.
func (r *rpc) send(m any) error {
	if r.couldRevive() {
		r.sending.Store(true)
		defer r.sending.Store(false)
		if r.awaiting.Load() > 0 {
			r.endBuiltInRetry()
		}
	}
	err := r.stream.SendMsg(m)
	if err != nil && isFalseEOF(err) {
		r.broken.Store(true)
		return io.EOF
	}
	return err
}

func (r *rpc) header() (md metadata.MD, err error) {
	if r.received.Load() {
		return r.stream.Header()
	}
	r.awaitFirst(func() { md, err = r.stream.Header() })
	return md, err
}

// receive reports whether it put a response in m, and the RPC's end if that has
// come: io.EOF or a failure. A client stream gives both at once.
func (r *rpc) receive(m any) (got bool, end error) {
	if err := r.aborted(); err != nil {
		return false, err
	}
	if r.received.Load() {
		return r.afterReceiving(r.stream.RecvMsg(m))
	}

	blank, single := message.BlankOf(m), !r.desc.ServerStreams
	var err error
	r.awaitFirst(func() {
		// Asked again after what may be a false EOF, grpc-go tells the truth.
		err = r.stream.RecvMsg(m)
		if err != nil && isFalseEOF(err) {
			err = r.stream.RecvMsg(m)
		}
	})
	switch {
	case single && err == nil:
		return true, io.EOF
	case single:
		blank.Restore(m) // a response may have come before the failure
		return false, r.orAborted(replaceFalseEOF(err))
	case err == nil && r.aborted() != nil:
		blank.Restore(m)
		return false, r.aborted()
	}
	r.received.Store(err == nil)
	return r.afterReceiving(err)
}

// afterReceiving takes the result of a RecvMsg that cannot be a false EOF.
func (r *rpc) afterReceiving(err error) (got bool, end error) {
	if err == nil || isEOF(err) {
		return err == nil, err
	}
	return false, r.orAborted(err)
}

// describe adds what the server sent to the record of a failed attempt. It asks
// the stream, since call options may have been shared with another RPC.
func (r *rpc) describe(a *Attempt) {
	if r.stream == nil || !r.finished.Load() {
		return
	}
	a.Header, _ = r.stream.Header()
	a.Trailer = r.stream.Trailer()
	if from, ok := peer.FromContext(r.stream.Context()); ok {
		a.Peer = from.Addr
	}
}

// unsent reports whether the RPC that failed with err never reached a server.
func (r *rpc) unsent(err error, p *policy) bool {
	if r.stream != nil {
		return wasExcludedByGoAway(err) && r.capture.unsent(err, p)
	}
	if failed := r.capture.failed.Load(); failed != nil && r.aborted() != nil {
		err = failed.err // which the abort caused
	}
	return r.capture.unsent(err, p)
}
