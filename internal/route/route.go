// Package route lets the interceptors and the steer balancer talk through a
// call's context, so that neither imports the other.
package route

import (
	"context"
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
}

// Change says that the balancer has begun to avoid a replica, or has taken it back.
type Change struct {
	Replica string // its address
	Symptom string // "failing", "hanging" or "slow"; empty if it is taken back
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
func (c *Call) Report(change Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changes = append(c.changes, change)
}

// TakeChanges returns the changes reported since it was last called.
func (c *Call) TakeChanges() []Change {
	c.mu.Lock()
	defer c.mu.Unlock()
	changes := c.changes
	c.changes = nil
	return changes
}
