// Package route lets the interceptors and the steer balancer talk through a
// call's context, so that neither imports the other.
package route

import (
	"context"
	"slices"
	"sync"
)

// InUse is set while package steer is initialised. Without it, calls carry no [Call].
var InUse bool

// Call is the context that all attempts of one call derive from. It is safe for
// concurrent use once Context is set.
type Call struct {
	context.Context

	mu      sync.Mutex
	changes []Change
	tried   []uint32  // replicas, the latest last
	room    [2]uint32 // backs tried at first, to save an allocation
}

// These bound a Call's memory. A resumed watch lives for days, and calls that
// nobody observes may inherit its context.
const (
	maxTried   = 32
	maxChanges = 256
)

// Change says that the balancer has begun to avoid a replica, or has taken it back.
type Change struct {
	Replica string // its address
	Symptom string // "failing" or "hanging"; empty if it is taken back
}

type key struct{}

// Value makes c reachable from the contexts derived from it.
func (c *Call) Value(k any) any {
	if k == (key{}) {
		return c
	}
	return c.Context.Value(k)
}

// FromContext returns nil for a call that passed no interceptor.
func FromContext(ctx context.Context) *Call {
	c, _ := ctx.Value(key{}).(*Call)
	return c
}

// Report leaves a change for the call's observers, which must not run inside a picker.
// It does nothing on a nil Call.
func (c *Call) Report(change Change) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.changes) < maxChanges {
		c.changes = append(c.changes, change)
	}
}

// TakeChanges returns the changes reported since it was last called.
func (c *Call) TakeChanges() []Change {
	c.mu.Lock()
	defer c.mu.Unlock()
	changes := c.changes
	c.changes = nil
	return changes
}

// Try records the replica that choose returns, given those that the call has
// tried, the latest last. Concurrent attempts take turns, so each sees the others'
// choices. A number must stand for one replica in the whole process.
// A nil Call has tried none, and records nothing.
func (c *Call) Try(choose func(tried []uint32) uint32) {
	if c == nil {
		choose(nil)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tried == nil {
		c.tried = c.room[:0]
	}
	replica := choose(c.tried)
	if i := slices.Index(c.tried, replica); i >= 0 {
		c.tried = slices.Delete(c.tried, i, i+1)
	} else if len(c.tried) == maxTried {
		c.tried = slices.Delete(c.tried, 0, 1)
	}
	c.tried = append(c.tried, replica)
}
