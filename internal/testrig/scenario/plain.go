package scenario

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/grpcretry/grpcretry/internal/testserver"
)

// RetryPlainly is the loop that anyone would write: three attempts, 100 ms and then
// 200 ms apart with 20% jitter, or later if the server states a delay. Every failure of
// a scenario is retryable, so it does not look at the code.
func RetryPlainly(ctx context.Context, call func(context.Context) error) error {
	err := call(ctx)
	for _, backoff := range []time.Duration{100 * time.Millisecond, 200 * time.Millisecond} {
		if err == nil {
			break
		}
		wait := max(float64(backoff)*(0.8+0.4*rand.Float64()), float64(statedDelay(err))*(1+0.2*rand.Float64()))
		if testserver.Sleep(ctx, time.Duration(wait)) != nil {
			break
		}
		err = call(ctx)
	}
	return err
}
