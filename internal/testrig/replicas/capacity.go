package replicas

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/testserver"
)

var errShed = testserver.Fail(codes.ResourceExhausted).Err

// workers give a replica its capacity. Each works on one attempt at a time, and
// attempts wait for one in order of arrival.
type workers struct {
	longestWait time.Duration // an attempt that would wait longer is refused

	mu     sync.Mutex
	freeAt []time.Time
	served int
}

// serve returns when a worker has spent so long on the attempt.
func (w *workers) serve(ctx context.Context, work time.Duration) error {
	done, err := w.book(ctx, work)
	if err != nil {
		return err
	}
	return testserver.Sleep(ctx, time.Until(done))
}

// book returns when the attempt will be done. Work that has begun is finished
// even if the caller leaves, but an attempt that expires in the queue costs nothing.
func (w *workers) book(ctx context.Context, work time.Duration) (time.Time, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	first := slices.MinFunc(w.freeAt, time.Time.Compare)
	wait := max(time.Until(first), 0)
	if wait > w.longestWait {
		return time.Time{}, errShed
	}
	start := time.Now().Add(wait)
	done := start.Add(work)
	if deadline, _ := ctx.Deadline(); start.Before(deadline) {
		w.freeAt[slices.Index(w.freeAt, first)] = done
		w.served++
	}
	return done, nil
}

func (w *workers) servedCount() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.served
}
