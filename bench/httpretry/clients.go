// Package httpretry compares Retrier.Transport and Retrier.Do with other ways to
// retry HTTP. Its entry point is TestReport, since virtual time needs a *testing.T.
package httpretry

import (
	"io"
	"net/http"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/bench/internal/client"
)

// The rest of grpcretry's schedule, which the peers are given too.
const maxBackoff, jitter = 5 * time.Second, 0.2

// A wrapper is one way to retry. Each use of wrap has state of its own.
type wrapper struct {
	name string
	wrap func(base http.RoundTripper) http.RoundTripper
}

var (
	ours = wrapper{"Transport", func(base http.RoundTripper) http.RoundTripper {
		r, _ := grpcretry.New() // only an option can fail it
		return r.Transport(base)
	}}

	// Its default backoff follows Retry-After. It has no budget.
	retryable = wrapper{"go-retryablehttp", func(base http.RoundTripper) http.RoundTripper {
		c := retryablehttp.NewClient()
		c.HTTPClient, c.Logger, c.ErrorHandler = &http.Client{Transport: base}, nil, retryablehttp.PassthroughErrorHandler
		c.RetryMax, c.RetryWaitMin, c.RetryWaitMax = client.Attempts-1, client.Backoff, maxBackoff
		return &retryablehttp.RoundTripper{Client: c}
	}}

	failsafePlain = wrapper{"failsafe-go", func(base http.RoundTripper) http.RoundTripper {
		return failsafehttp.NewRoundTripper(base, failsafeRetry().Build())
	}}

	failsafeBudget = wrapper{"failsafe-go, budget", func(base http.RoundTripper) http.RoundTripper {
		return failsafehttp.NewRoundTripper(base, failsafeRetry().WithBudget(budget.New()).Build())
	}}

	// The breaker opens at a failure rate well above the flaky scenario's.
	failsafeBreaker = wrapper{"failsafe-go, breaker", func(base http.RoundTripper) http.RoundTripper {
		breaker := circuitbreaker.NewBuilder[*http.Response]().
			HandleIf(func(resp *http.Response, err error) bool { return err != nil || resp.StatusCode != http.StatusOK }).
			WithFailureRateThreshold(0.6, 20, 10*time.Second).
			WithDelay(5 * time.Second).
			WithDelayFunc(failsafehttp.DelayFunc).
			Build()
		return failsafehttp.NewRoundTripper(base, failsafeRetry().AbortOnErrors(circuitbreaker.ErrOpen).Build(), breaker)
	}}
)

//nolint:bodyclose // The builder only has a response as its type argument.
func failsafeRetry() retrypolicy.Builder[*http.Response] {
	return failsafehttp.NewRetryPolicyBuilder().
		WithMaxAttempts(client.Attempts).
		WithBackoff(client.Backoff, maxBackoff).
		WithJitterFactor(jitter).
		WithDelayFunc(func(attempt failsafe.ExecutionAttempt[*http.Response]) time.Duration {
			if delay := failsafehttp.DelayFunc(attempt); delay >= 0 {
				// Jitter applies to this delay too, and must not make the retry early.
				return time.Duration(float64(delay) / (1 - jitter))
			}
			return -1 // use the backoff
		}).
		OnRetryScheduled(func(e failsafe.ExecutionScheduledEvent[*http.Response]) {
			if resp := e.LastResult(); resp != nil { // so that the connection is reused
				_, _ = io.Copy(io.Discard, resp.Body)
				_ = resp.Body.Close()
			}
		}).
		ReturnLastFailure()
}
