package grpcretry

import (
	"context"
	"net"
	"strconv"
	"time"

	"google.golang.org/grpc/metadata"
)

// Attempt describes one try of a call. Its metadata is read only.
type Attempt struct {
	Method string // /pkg.Service/Method, an HTTP method, or empty under Do
	Number int    // from 1
	Err    error

	// Header is nil if the server sent none. Reading it slows a success, so the first
	// attempt of a unary call has it only under [WithClassifier] or with grpc.Header.
	Header  metadata.MD
	Trailer metadata.MD
	Peer    net.Addr // nil if the attempt was never sent
}

// numbered tells the server how many attempts came before this one. It replaces
// any value in the caller's metadata, such as one that a proxy forwarded.
func numbered(ctx context.Context, number int) context.Context {
	if number == 1 {
		return ctx
	}
	md, ok := metadata.FromOutgoingContext(ctx)
	if !ok {
		md = metadata.MD{}
	}
	md.Set("grpc-previous-rpc-attempts", strconv.Itoa(number-1))
	return metadata.NewOutgoingContext(ctx, md)
}

// An attemptTimeout is nil if the policy has none.
type attemptTimeout struct {
	deadline time.Time
	cancel   context.CancelFunc
}

func timeAttempt(ctx context.Context, d time.Duration) (context.Context, *attemptTimeout) {
	if d == 0 {
		return ctx, nil
	}
	t := &attemptTimeout{deadline: time.Now().Add(d)}
	ctx, t.cancel = context.WithDeadline(ctx, t.deadline)
	return ctx, t
}

// stop goes by the clock, since the error of a timed-out attempt can be anything.
func (t *attemptTimeout) stop(result error) (timedOut bool, err error) {
	if t == nil {
		return false, result
	}
	t.cancel()
	if result == nil || time.Now().Before(t.deadline) {
		return false, result
	}
	return true, interruptedBy(context.DeadlineExceeded, result)
}
