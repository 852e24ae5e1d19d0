//go:build soak

package soak

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

const (
	maxMessages = 12
	maxLifetime = 500 * time.Millisecond // of a call that is to be interrupted
	failurePace = 100 * time.Millisecond
)

type outcome string

const (
	succeeded   outcome = "succeeded at once"
	recovered   outcome = "succeeded after a retry, resumption or hedge"
	failed      outcome = "failed"
	interrupted outcome = "cancelled or out of time"
)

// A call is one random use of the package.
type call struct {
	testpb.TestServiceClient
	book *ledger
	id   int64
	last int64 // how many messages its stream has
	opts []grpc.CallOption

	ctx      context.Context
	cancel   context.CancelFunc // nil unless it is to be interrupted
	timesOut bool               // its attempts have a timeout
	eventful atomic.Bool
	resumed  atomic.Bool
}

// runCall makes and judges one call.
func runCall(ctx context.Context, conn *grpc.ClientConn, book *ledger, id int64) {
	k, entry := kinds[rand.N(len(kinds))], &book.entries[id]
	entry.atMostOnce.Store(k.atMostOnce)
	c := &call{TestServiceClient: testpb.NewTestServiceClient(conn), book: book, id: id, last: 1 + rand.N[int64](maxMessages)}
	c.ctx = metadata.AppendToOutgoingContext(ctx, callKey, strconv.FormatInt(id, 10))
	c.opts = append(slices.Clone(k.opts),
		grpcretry.AtMostOnce(k.atMostOnce),
		grpcretry.WithObserver(c.observe),
		grpc.OnFinish(func(error) { entry.finishes.Add(1) }))

	switch lifetime := rand.N(maxLifetime); rand.N(12) {
	case 0:
		c.ctx, c.cancel = context.WithTimeout(c.ctx, lifetime)
		defer c.cancel()
	case 1:
		c.ctx, c.cancel = context.WithCancel(c.ctx)
		time.AfterFunc(lifetime, c.cancel)
	case 2:
		c.opts = append(c.opts, grpcretry.WithAttemptTimeout(1+lifetime), grpcretry.WithFirstResponseTimeout(1+lifetime))
		c.timesOut = true
	}

	start := time.Now()
	o := c.judge(k, k.run(c))
	book.ended(k.name, o, time.Since(start))
	if o == failed {
		time.Sleep(rand.N(failurePace)) // or an outage would be mostly calls that fail fast
	}
}

func (c *call) observe(_ context.Context, e grpcretry.Event) {
	c.eventful.Store(true)
	if e.Kind == grpcretry.EventResume {
		c.resumed.Store(true)
	}
	if e.Kind != grpcretry.EventEnd {
		c.book.count("event: " + e.Kind.String() + " after " + e.Cause.String())
	} else if e.Reason != nil {
		c.book.count("reason: " + e.Reason.Error())
	}
}

// judge accepts only the errors that this call's faults can cause.
func (c *call) judge(k kind, err error) outcome {
	deadline, hasDeadline := c.ctx.Deadline()
	ended := c.ctx.Err() != nil || hasDeadline && !time.Now().Before(deadline)
	switch code := status.Code(err); {
	case err == nil && c.eventful.Load():
		return recovered
	case err == nil:
		return succeeded
	case ended && (code == codes.Canceled || code == codes.DeadlineExceeded):
		return interrupted
	case code == codes.Unavailable, code == codes.ResourceExhausted, code == codes.DeadlineExceeded && c.timesOut:
	default:
		c.book.wrong(c.id, "%s failed with %v", k.name, err)
	}
	return failed
}
