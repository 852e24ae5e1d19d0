package roundtrip

import (
	"context"
	"time"
)

// A Context is that of one attempt. Its timeout can be paused, so that a response is
// not cut off while the call holds it through a wait. The methods that it adds to
// context.Context do nothing if it is nil.
type Context struct {
	context.Context // the call's, which gives the values

	life   context.Context
	cancel context.CancelCauseFunc

	deadline time.Time
	timer    *time.Timer   // nil if there is no timeout
	left     time.Duration // of the timeout, while it is paused
}

// NewContext returns a Context that ends with parent, or after the timeout if that is not zero.
func NewContext(parent context.Context, timeout time.Duration) *Context {
	c := &Context{Context: parent}
	c.life, c.cancel = context.WithCancelCause(parent)
	if timeout > 0 {
		c.deadline = time.Now().Add(timeout)
		c.timer = time.AfterFunc(timeout, func() { c.cancel(context.DeadlineExceeded) })
	}
	return c
}

// Deadline takes no account of a pause, which comes only once the request has been answered.
func (c *Context) Deadline() (time.Time, bool) {
	deadline, ok := c.Context.Deadline()
	if c.timer != nil && (!ok || c.deadline.Before(deadline)) {
		return c.deadline, true
	}
	return deadline, ok
}

// Done is part of context.Context.
func (c *Context) Done() <-chan struct{} { return c.life.Done() }

// Err is part of context.Context.
func (c *Context) Err() error {
	err := c.life.Err()
	if err != nil && context.Cause(c.life) == context.DeadlineExceeded { //nolint:errorlint // The timer gives the bare value.
		return context.DeadlineExceeded
	}
	return err
}

// AfterFunc lets package context end a child of c without a goroutine to watch it.
func (c *Context) AfterFunc(f func()) (stop func() bool) { return context.AfterFunc(c.life, f) }

// TimedOut goes by the clock, since the error of a timed-out attempt can be anything.
func (c *Context) TimedOut() bool {
	return c != nil && c.timer != nil && !time.Now().Before(c.deadline)
}

// Pause stops the timeout's clock.
func (c *Context) Pause() {
	if c != nil && c.timer != nil && c.timer.Stop() {
		c.left = max(time.Until(c.deadline), time.Nanosecond)
	}
}

// Resume starts the clock again, if it was paused.
func (c *Context) Resume() {
	if c != nil && c.left > 0 {
		c.timer.Reset(c.left)
	}
}

// Cancel ends c, and with it any read of the attempt's response.
func (c *Context) Cancel() {
	if c == nil {
		return
	}
	if c.timer != nil {
		c.timer.Stop()
	}
	c.cancel(nil)
}
