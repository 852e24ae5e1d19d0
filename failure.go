package grpcretry

import (
	"errors"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/target"
)

// A failure is a failed attempt. Each kind of call fills in what only it knows, and
// examine turns the rest into the decision's plain values.
type failure struct {
	Attempt
	decision.Failure

	timedOut  bool // by one of this package's timeouts
	resumable bool // of a stream under WithResume

	beforeWait func() // if not nil, called unless the call ends at once

	examined bool
	class    Class
	outage   *target.Outage // that it is part of, or nil
}

// decide puts f before the decision. It may be asked again after a wait.
func (c *call) decide(f *failure) (v decision.Verdict) {
	now := time.Now()
	c.examine(f, now)
	if f.class == Terminal { // an answer stands, though the connection has been closed since
		f.Interrupted = c.contextError(now)
	} else {
		f.Interrupted = c.interruption(now)
	}
	// An interrupted call keeps a failure that was not merely the interruption's effect.
	if f.Retryable && (f.Interrupted == nil || c.last == nil && statusOf(f.Err).Code() != interruptCode(f.Interrupted)) {
		c.last = f.Err
	}
	v, c.state = c.target.Decide(c.method, &c.policy.Policy, c.state, &f.Failure, f.outage, now)
	return v
}

// examine does its work once per failure, so that a classifier is asked once.
func (c *call) examine(f *failure, now time.Time) {
	if f.examined {
		return
	}
	f.examined = true
	f.Started, f.Ended = c.started, now
	if f.timedOut || f.MayBeRunning || f.resumable && isStreamCut(f.Attempt) {
		f.class = Retryable
	} else {
		a := f.Attempt
		if isRequestDeadline(a.Err) && c.contextError(now) == nil {
			a.Err = requestTimeoutError{a.Err}
		}
		f.class = c.policy.classify(a)
	}
	f.Retryable, f.Answered = f.class == Retryable, isAnswer(f.class, f.Err)
	if f.Retryable {
		f.Pushback = pushbackOf(f.Attempt)
		f.outage = c.outageOf(f)
	}
	if f.Answered && f.Peer != nil && c.method != "" {
		c.target.NoteServed(c.method, f.Started)
	}
}

// isAnswer reports whether an error shows a server at work. An [*Error] is terminal
// too, but shows the opposite.
func isAnswer(class Class, err error) bool {
	_, gaveUp := errors.AsType[*Error](err)
	return class == Terminal && !gaveUp
}

// outageOf returns the outage that f shows, if there is no server to answer.
func (c *call) outageOf(f *failure) *target.Outage {
	switch {
	case c.method == "": // Do cannot tell when its server is back
		return nil
	case f.resumable && f.Pushback.AlreadyRetried:
		// To a watch, such a server is a proxy that has lost its backend.
		f.Pushback.AlreadyRetried = false
		return c.target.NoBackend(c.method, &c.policy.Policy, &f.Failure)
	case f.Pushback == (decision.Pushback{}) && isNoBackend(f.Attempt):
		return c.target.NoBackend(c.method, &c.policy.Policy, &f.Failure)
	case f.Unsent && (f.timedOut || statusOf(f.Err).Code() == codes.Unavailable) && isDown(c.conn):
		conn := c.conn
		return c.target.Reconnecting(&c.policy.Policy, &f.Failure, func(d time.Duration) bool { return awaitReady(conn, d) })
	}
	return nil
}
