package grpcretry

import (
	"context"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/message"
)

type unaryCall struct {
	call
	connection *connection
	cc         *grpc.ClientConn // as given, real or not
	req        any
	invoker    grpc.UnaryInvoker
}

// A unaryAttempt has what one attempt writes to, so that hedges share nothing.
type unaryAttempt struct {
	*capture
	room []grpc.CallOption // for its options
}

// A unaryResult is how an attempt ended.
type unaryResult struct {
	err      error // nil for a success
	invoked  error // the invoker's own, which differs from err after a timeout
	timedOut bool
}

func (r *Retrier) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) (err error) {
	var u unaryCall // a literal would be built aside and then copied
	u.connection, u.cc, u.req, u.invoker = r.connectionOf(cc), cc, message.ApartFrom(reply, req), invoker
	u.init(ctx, r.policyFor(method), u.connection, cc, method, opts)
	attempt := u.firstAttempt()

	if !u.opts.arePlain() {
		err = errPanicked // unless the return below replaces it
		defer func() {
			u.opts.publish(attempt.capture)
			u.opts.finish(err)
		}()
	}
	blank := message.BlankOf(reply)
	var terminal error
	err = u.run(func() (f *failure) {
		if u.history.eventful {
			attempt = newUnaryAttempt()
		}
		if u.policy.hedging != nil {
			attempt, f = u.hedge(attempt, reply)
		} else if result := u.send(u.ctx, attempt, u.state.Attempts, reply); u.isTerminalAtOnce(attempt, result) {
			u.noteAnswer(attempt)
			terminal = result.err
		} else {
			f = u.failureOf(attempt, u.state.Attempts, result)
		}
		if f != nil || terminal != nil {
			blank.Restore(reply)
		}
		return f
	})
	if terminal != nil {
		return terminal
	}
	return err
}

// try makes one attempt, and returns nil for a success. It only reads u, so hedges can share one.
func (u *unaryCall) try(ctx context.Context, a unaryAttempt, number int, reply any) *failure {
	return u.failureOf(a, number, u.send(ctx, a, number, reply))
}

func (u *unaryCall) send(ctx context.Context, a unaryAttempt, number int, reply any) (result unaryResult) {
	p := u.policy
	want := outputs{header: number > 1 || p.classifier != nil, trailer: true, peer: true}
	opts := u.opts.forAttempt(a.room, p, a.capture, want, a.finish)
	// A raw request may be the very buffer that grpc frees after sending it.
	if u.req != nil && !message.IsProto(u.req) && !p.disabled() {
		if codec := message.CodecOf(u.opts); codec.Frees() {
			opts = append(opts, grpc.ForceCodecV2(new(codec)))
		}
	}

	ctx, timeout := timeAttempt(numbered(ctx, number), p.attemptTimeout)
	result.invoked = u.invoker(ctx, u.method, u.req, reply, u.cc, opts...)
	result.timedOut, result.err = timeout.stop(result.invoked)
	if a.wasSent() {
		u.target.NoteReached()
	}
	return result
}

// noteAnswer records that the server is at work, unless a cache, say, answered in its place.
func (u *unaryCall) noteAnswer(a unaryAttempt) {
	if a.wasSent() {
		u.target.NoteServed(u.method, u.started)
	}
}

// failureOf returns nil for a success.
func (u *unaryCall) failureOf(a unaryAttempt, number int, result unaryResult) *failure {
	if result.err == nil {
		u.noteAnswer(a)
		return nil
	}
	f := &failure{Attempt: Attempt{Method: u.method, Number: number, Err: replaceFalseEOF(result.err)}, timedOut: result.timedOut}
	f.Unsent = a.unsent(result.invoked, u.policy)
	rpc := a.failed.Load()
	if rpc == nil && (a.wasSent() || u.conn == nil) { // the failure is a lower interceptor's, or a stub's
		rpc = a.copy(result.err)
	}
	if rpc != nil {
		f.Header, f.Trailer, f.Peer = rpc.header, rpc.trailer, rpc.peer
	}
	return f
}
