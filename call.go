package grpcretry

import (
	"context"
	"time"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/route"
	"github.com/grpcretry/grpcretry/internal/target"
)

// A call holds what lasts from one attempt to the next, for every kind of call. It asks
// package decision what to do about each failure, and does it. One goroutine uses it at a time.
type call struct {
	ctx    context.Context
	cancel context.CancelFunc // set if there is a call timeout
	policy *policy
	method string
	opts   callOptions

	target *target.Target   // nil under the package's Do
	conn   *grpc.ClientConn // nil unless it is a real one
	route  *route.Call      // nil unless the program has package steer

	host        *host // nil unless it is an HTTP request
	httpMethod  string
	isHTTPWrite bool // the request is not idempotent

	state   decision.Call
	started time.Time // the attempt in progress
	last    error     // the latest retryable failure
	history history
}

// run is the retry loop of a call whose attempts are function calls. try returns
// nil for a success.
func (c *call) run(try func() *failure) (err error) {
	err = errPanicked // unless a return below replaces it
	defer func() { c.end(err) }()
	if err := c.begin(); err != nil {
		return err
	}
	for {
		f := try()
		if f == nil {
			c.succeeded()
			return nil
		}
		if err := c.retry(f, EventRetry); err != nil {
			return err
		}
	}
}

// begin starts the first attempt, or returns why there can be none.
func (c *call) begin() error {
	if c.policy.err != nil {
		return c.policy.err
	}
	if d := c.policy.callTimeout; d > 0 {
		c.ctx, c.cancel = context.WithTimeout(c.ctx, d)
	}
	if c.route != nil {
		c.route.Context = c.ctx
		c.ctx = c.route
	}
	c.started = monotonicNow()
	c.state.Deadline, _ = c.ctx.Deadline()
	if c.contextError(c.started) != nil {
		if reason := c.contextError(time.Now()); reason != nil { // the deadline may be a wall time
			return interruptedBy(withCause(c.ctx, reason), nil)
		}
	}
	c.recordStart()
	if c.target != nil {
		c.state.Ordinal = c.target.Ordinal(c.started)
	}
	c.state.Attempts = 1
	return nil
}

// retry carries out the verdict on f. It returns nil when the next attempt should
// start, and otherwise the call's error.
func (c *call) retry(f *failure, kind EventKind) error {
	c.emitReplicaChanges()
	v := c.decide(f)
	if v.Action != decision.Stop {
		if f.beforeWait != nil {
			f.beforeWait()
		}
		c.emitRetry(kind, f, v)
	}
	isWaitingForServer := false
	for v.Action == decision.Hold {
		if v.AwaitsServer() && !isWaitingForServer {
			isWaitingForServer = true
			defer f.outage.Join()()
		}
		c.wait(v, f.outage)
		v = c.decide(f)
	}
	if v.Action != decision.Stop {
		c.wait(v, f.outage)
		c.started = time.Now()
		if c.interruption(c.started) != nil {
			v = c.decide(f)
		}
	}

	switch v.Action {
	case decision.Stop:
		return c.stop(f, v)
	case decision.Retry:
		c.state.Attempts++
	}
	return nil
}

// wait sleeps as v says, or until the call is interrupted. A wait for the server also
// ends with the outage.
func (c *call) wait(v decision.Verdict, outage *target.Outage) {
	if v.Wait <= 0 {
		return
	}
	start := time.Now()
	ctx, cancel := context.WithTimeout(c.ctx, v.Wait)
	defer cancel()
	if v.AwaitsServer() {
		defer context.AfterFunc(outage.Over(), cancel)()
	}
	sleep(ctx, c.conn, v.AwaitsServer())
	c.history.noteWait(time.Since(start), v.Cause)
}

// stop returns the error of a call that ends on f.
func (c *call) stop(f *failure, v decision.Verdict) error {
	c.recordFailure(f, v)
	untouched := f.Committed || c.policy.disabled()
	switch {
	case v.Reason == nil:
		if f.Answered {
			c.countAnswer()
		}
		return f.Err
	case f.Interrupted != nil && (c.last == nil || untouched):
		return interruptedBy(v.Reason, f.Err)
	}

	c.history.reason = v.Reason
	if untouched {
		return f.Err
	}
	return &Error{Reason: withCause(c.ctx, v.Reason), Attempts: c.state.Attempts, Last: c.last}
}

// succeeded counts the attempt in progress as a success.
func (c *call) succeeded() {
	c.last = nil
	c.state.Failing = false
	c.countAnswer()
}

func (c *call) countAnswer() {
	if c.target != nil {
		c.target.CountAnswer(c.method)
	}
	c.emitAnswered()
}

// startOver makes the attempt in progress count as the first.
func (c *call) startOver() {
	c.history.earlierAttempts += c.state.Attempts - 1
	c.state.StartOver()
}

func (c *call) end(err error) {
	if c.cancel != nil {
		defer c.cancel()
	}
	c.emitEnd(err)
}

// contextError reads the clock too, because an attempt can fail on its deadline
// before the context's timer fires.
func (c *call) contextError(now time.Time) error {
	if err := c.ctx.Err(); err != nil {
		return err
	}
	if deadline := c.state.Deadline; !deadline.IsZero() && !now.Before(deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

// interruption returns why the call cannot go on, or nil.
func (c *call) interruption(now time.Time) error {
	err := c.contextError(now)
	if err == nil && isClosed(c.conn) {
		return ErrConnClosed
	}
	return err
}
