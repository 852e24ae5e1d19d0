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
	capture
	opts [6]grpc.CallOption // room for the usual ones, which saves an allocation
}

func (r *Retrier) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) (err error) {
	u := unaryCall{connection: r.connectionOf(cc), cc: cc, req: message.ApartFrom(reply, req), invoker: invoker}
	u.call = r.newCall(ctx, u.connection, cc, method, opts)
	var attempt *unaryAttempt
	if u.needsExtras() {
		both := new(struct { // one allocation, to stay within three
			unaryAttempt
			extras
		})
		attempt = &both.unaryAttempt
		u.use(&both.extras)
	} else {
		attempt = new(unaryAttempt)
	}

	err = errPanicked // unless the return below replaces it
	defer func() {
		u.opts.publish(&attempt.capture)
		u.opts.finish(err)
	}()
	blank, isRetry := message.BlankOf(reply), false
	return u.run(func() (f *failure) {
		if isRetry {
			attempt = new(unaryAttempt)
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
func (u *unaryCall) try(ctx context.Context, a *unaryAttempt, number int, reply any) *failure {
	p := u.policy
	want := outputs{header: number > 1 || p.classifier != nil, trailer: true, peer: true}
	opts := u.opts.forAttempt(a.opts[:0], p, &a.capture, want, a.finish)
	// A raw request may be the very buffer that grpc frees after sending it.
	if u.req != nil && !message.IsProto(u.req) && !p.disabled() {
		if codec := message.CodecOf(u.opts); codec.Frees() {
			opts = append(opts, grpc.ForceCodecV2(new(codec)))
		}
	}

	ctx, timeout := timeAttempt(numbered(ctx, number), p.attemptTimeout)
	result := u.invoker(ctx, u.method, u.req, reply, u.cc, opts...)
	timedOut, err := timeout.stop(result)

	report := a.report()
	if report.sent { // and not, say, answered from a cache
		u.target.Reached()
		if err == nil {
			u.target.Served(u.method, u.started)
		}
	}
	if err == nil {
		return nil
	}
	if u.conn == nil { // a test's stub invoker fills these in without OnFinish
		report.header, report.trailer = a.header, a.trailer
	}
	f := &failure{timedOut: timedOut}
	f.Attempt = Attempt{Method: u.method, Number: number, Err: replaceFalseEOF(err), Header: report.header, Trailer: report.trailer, Peer: report.peer}
	f.Unsent = report.unsent(result, p)
	return f
}

// extras is what only some calls need, and what must then live on the heap.
type extras struct {
	policy policy // as changed by the call's options
	route  route.Call
}

func (c *call) needsExtras() bool { return route.InUse || c.opts.haveSettings() }

func (c *call) use(x *extras) {
	if rules := c.opts.rules(make([]*rule, 0, 8), c.method); len(rules) > 0 {
		x.policy = *c.policy
		c.policy = x.policy.apply(rules)
	}
	if route.InUse {
		c.route = &x.route
	}
}
