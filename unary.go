package grpcretry

import (
	"context"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/message"
	"github.com/grpcretry/grpcretry/internal/route"
)

type unaryCall struct {
	call
	connection *connection
	cc         *grpc.ClientConn // as given, real or not
	req        any
	invoker    grpc.UnaryInvoker
}

type unaryAttempt struct {
	*capture
	room []grpc.CallOption // for its options
}

// newUnaryAttempt has room for the options of generated code, in the same allocation.
func newUnaryAttempt() unaryAttempt {
	memory := new(struct {
		capture
		room [4]grpc.CallOption
	})
	return unaryAttempt{&memory.capture, memory.room[:0]}
}

// firstAttempt makes one allocation whatever the call needs. With OnFinish and grpc's
// copy of the trailer, that keeps a success to three.
func (u *unaryCall) firstAttempt() unaryAttempt {
	if !u.needsExtras() && !u.policy.AtMostOnce {
		return newUnaryAttempt()
	}
	memory := new(struct {
		capture
		room [12]grpc.CallOption
		extras
	})
	u.use(&memory.extras)
	return unaryAttempt{&memory.capture, memory.room[:0]}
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
	blank, isRetry := message.BlankOf(reply), false
	return u.run(func() (f *failure) {
		if isRetry {
			attempt = newUnaryAttempt()
		}
		if u.policy.hedging != nil {
			attempt, f = u.hedge(attempt, reply)
		} else {
			f = u.try(u.ctx, attempt, u.state.Attempts, reply)
		}
		if isRetry = f != nil; isRetry {
			blank.Restore(reply)
		}
		return f
	})
}

// try makes one attempt. It only reads u, so hedges can share one.
func (u *unaryCall) try(ctx context.Context, a unaryAttempt, number int, reply any) *failure {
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
	result := u.invoker(ctx, u.method, u.req, reply, u.cc, opts...)
	timedOut, err := timeout.stop(result)

	sent := a.sent.Load() > 0 // and not, say, answered from a cache
	if sent {
		u.target.Reached()
	}
	if err == nil {
		if sent {
			u.target.Served(u.method, u.started)
		}
		return nil
	}

	f := &failure{Attempt: Attempt{Method: u.method, Number: number, Err: replaceFalseEOF(err)}, timedOut: timedOut}
	f.Unsent = a.unsent(result, p)
	rpc := a.failed.Load()
	if rpc == nil && (sent || u.conn == nil) { // the failure is a lower interceptor's, or a stub's
		rpc = a.copy(err)
	}
	if rpc != nil {
		f.Header, f.Trailer, f.Peer = rpc.header, rpc.trailer, rpc.peer
	}
	return f
}

// extras is what only some calls need, and what must then live on the heap.
type extras struct {
	policy policy // as changed by the call's options
	route  route.Call
}

func (c *call) needsExtras() bool { return route.InUse || !c.opts.arePlain() }

func (c *call) use(x *extras) {
	if rules := c.opts.rules(make([]*rule, 0, 8), c.method); len(rules) > 0 {
		x.policy = *c.policy
		c.policy = x.policy.apply(rules)
	}
	if route.InUse {
		c.route = &x.route
	}
}
