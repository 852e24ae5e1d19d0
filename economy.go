package grpcretry

// This file has the tricks that keep an answered call cheap. Nearly every call is
// answered at once, so it should add no more than three allocations: the one made here,
// the OnFinish function, and grpc's copy of the trailer. BenchmarkAddedAllocations
// holds it to that. Without these tricks the package would behave just the same.

import (
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/route"
)

// Room for an attempt's options is part of another allocation. A longer list moves to
// the heap when it is appended to.
type (
	streamOptionRoom = [2]grpc.CallOption  // for a stream from generated code
	unaryOptionRoom  = [4]grpc.CallOption  // for a unary call from generated code
	wideOptionRoom   = [12]grpc.CallOption // for one with options of its own
)

// newUnaryAttempt allocates the capture and the options together.
func newUnaryAttempt() unaryAttempt {
	memory := new(struct {
		capture
		room unaryOptionRoom
	})
	return unaryAttempt{&memory.capture, memory.room[:0]}
}

// extras is what only some calls need. The call itself stays on the stack, but these
// must live on the heap.
type extras struct {
	policy policy // as changed by the call's options
	route  route.Call
}

func (c *call) needsExtras() bool { return route.InUse || !c.opts.arePlain() }

// use applies the call's own options, with x to hold the result.
func (c *call) use(x *extras) {
	if rules := c.opts.rules(ruleRoom(), c.method); len(rules) > 0 {
		x.policy = *c.policy
		c.policy = x.policy.apply(rules)
	}
	if route.InUse {
		c.route = &x.route
	}
}

// firstAttempt is newUnaryAttempt with any extras in the same allocation.
func (u *unaryCall) firstAttempt() unaryAttempt {
	if !u.needsExtras() && !u.policy.AtMostOnce {
		return newUnaryAttempt()
	}
	memory := new(struct {
		capture
		room wideOptionRoom
		extras
	})
	u.use(&memory.extras)
	return unaryAttempt{&memory.capture, memory.room[:0]}
}

// ruleRoom is inlined, so a short list of rules stays on its caller's stack.
func ruleRoom() []*rule { return make([]*rule, 0, 8) }

// isTerminalAtOnce reports whether a call's first attempt got a terminal error, such as
// NotFound. For many methods those are as common as successes, so they end the call as a
// success does, and are spared the allocation of a failure. A user's classifier needs
// that failure, and must be asked only once. So does the record of an enclosing handler.
func (u *unaryCall) isTerminalAtOnce(a unaryAttempt, result unaryResult) bool {
	err := result.err
	if err == nil || result.timedOut || u.history.eventful || u.policy.classifier != nil || isFalseEOF(err) {
		return false
	}
	if rpc := a.failed.Load(); u.isWrite() || rpc != nil && len(rpc.trailer[pushbackKey]) > 0 {
		return false
	}
	now := u.started // the time matters only with a deadline
	if !u.state.Deadline.IsZero() {
		now = time.Now()
	}
	return isAnswer(u.policy.classify(Attempt{Err: err}), err) && u.contextError(now) == nil
}

var programStart = time.Now()

// monotonicNow is for measuring. It reads one clock where time.Now reads two, so its
// wall time misses any change to the system's.
func monotonicNow() time.Time { return programStart.Add(time.Since(programStart)) }
