package grpcretry

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/target"
)

var connections weakMap[grpc.ClientConn, connection]

// A connection is what all calls on one ClientConn share. It must not refer to
// the ClientConn, or neither would ever be collected.
type connection struct {
	target.Target
	latencies memo.Map[latencyWindow]
	isReal    bool // false for the nil or zero ClientConn of a unit test, whose methods panic
}

func newConnection(cc *grpc.ClientConn) *connection {
	return &connection{isReal: cc.CanonicalTarget() != new(grpc.ClientConn).CanonicalTarget()}
}

// init makes c a gRPC call, which has yet to take up its own settings.
func (c *call) init(ctx context.Context, p *policy, shared *connection, cc *grpc.ClientConn, method string, opts callOptions) {
	c.ctx, c.policy, c.method, c.opts, c.target = ctx, p, method, opts, &shared.Target
	if shared.isReal {
		c.conn = cc
	}
}

func isClosed(cc *grpc.ClientConn) bool {
	return cc != nil && cc.GetState() == connectivity.Shutdown
}

// isDown is false for a ready connection: if that did not send a call, the balancer
// dropped it on purpose, and free retries would undo the load shedding.
func isDown(cc *grpc.ClientConn) bool {
	return cc != nil && cc.GetState() != connectivity.Ready
}

// sleep returns when ctx ends or cc, which may be nil, is closed.
func sleep(ctx context.Context, cc *grpc.ClientConn, keepDialing bool) {
	if cc == nil {
		<-ctx.Done()
		return
	}
	awaitState(ctx, cc, func(state connectivity.State) bool {
		if keepDialing && state == connectivity.Idle { // pick_first dials only when asked
			cc.Connect()
		}
		return false
	})
}

// awaitReady reports whether cc is ready or closed within d.
func awaitReady(cc *grpc.ClientConn, d time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return awaitState(ctx, cc, func(state connectivity.State) bool { return state == connectivity.Ready })
}

// awaitState reports whether cc is closed, or in a wanted state, before ctx ends.
func awaitState(ctx context.Context, cc *grpc.ClientConn, wanted func(connectivity.State) bool) bool {
	for {
		state := cc.GetState()
		if state == connectivity.Shutdown || wanted(state) {
			return true
		}
		if !cc.WaitForStateChange(ctx, state) {
			return false
		}
	}
}
