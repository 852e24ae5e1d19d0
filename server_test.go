package grpcretry_test

// These tests check the one reply of a server that has the interceptors.

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestPushbackAfterACall(t *testing.T) {
	type callOptions = []grpc.CallOption
	never, retried := []string{"-1"}, []string{"-2"}
	once := grpcretry.WithMaxAttempts(1)
	terminal := func(value string) step { return step{Err: fail(codes.Internal).Err, Trailer: pushback(value).Trailer} }

	for name, c := range map[string]struct {
		script   testserver.Script
		opts     callOptions
		then     time.Duration // until the handler fails
		attempts int
		want     []string
	}{
		"a success":          {steps(), nil, 0, 1, nil},
		"a saved call":       {steps(down), nil, 0, 2, nil},
		"a terminal answer":  {steps(fail(codes.NotFound)), nil, 0, 1, nil},
		"an answer after -2": {steps(pushback("-2"), fail(codes.NotFound)), nil, 0, 2, nil},

		"a write that failed":    {always(down), callOptions{atMostOnce}, 0, 1, never},
		"a write that succeeded": {steps(), callOptions{atMostOnce}, 0, 1, never},
		"a write an hour ago":    {steps(), callOptions{atMostOnce}, time.Hour, 1, never},
		"a write told to wait":   {always(pushback("5000")), callOptions{atMostOnce}, 0, 1, never},

		"told -1":                      {always(pushback("-1")), nil, 0, 1, never},
		"told -1 with retries off":     {always(pushback("-1")), callOptions{grpcretry.Disable()}, 0, 1, never},
		"told -1 with a terminal code": {always(terminal("-1")), nil, 0, 1, never},
		"told -1 after a retry":        {steps(down, pushback("-1")), nil, 0, 2, never},
		"told -1 just under 10 s ago":  {always(pushback("-1")), nil, 10*time.Second - ms, 1, never},
		"told -1 10 s ago":             {always(pushback("-1")), nil, 10 * time.Second, 1, nil},

		"given up on":                     {always(down), nil, 0, 3, retried},
		"given up on near its deadline":   {always(down), callOptions{grpcretry.WithCallTimeout(200 * ms)}, 0, 2, retried},
		"given up on just under 10 s ago": {always(down), nil, 10*time.Second - ms, 3, retried},
		"given up on 10 s ago":            {always(down), nil, 10 * time.Second, 3, nil},
		"told -2 on its only attempt":     {always(pushback("-2")), callOptions{once}, 0, 1, retried},
		"told -2 with a terminal code":    {always(terminal("-2")), nil, 0, 1, retried},

		"allowed one attempt":      {always(down), callOptions{once}, 0, 1, nil},
		"with retries off":         {always(down), callOptions{grpcretry.Disable()}, 0, 1, nil},
		"with no time for a retry": {always(down), callOptions{grpcretry.WithCallTimeout(50 * ms)}, 0, 1, nil},

		"a long delay":                {always(pushback("90000")), nil, 30 * time.Second, 1, []string{"60000"}},
		"a delay on its only attempt": {always(retryInfo(time.Second)), callOptions{once}, 0, 1, []string{"1000"}},
		"a delay that has passed":     {always(pushback("90000")), nil, 90 * time.Second, 1, nil},
		"a long delay after a retry":  {steps(down, pushback("90000")), nil, 0, 2, []string{"-2", "90000"}},
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			last := newRig(t, c.script, noJitter)
			st, got := replyOf(t, call, func(ctx context.Context) error {
				_ = calling(last, c.opts...)(ctx)
				time.Sleep(c.then)
				return down.Err
			})
			assert.Equal(t, codes.Unavailable, st.Code())
			assert.Equal(t, c.want, got)
			last.saw(c.attempts)
		})
	}
}

func TestWhatCountsAsGivenUpOn(t *testing.T) {
	for name, c := range map[string]struct {
		work     func(context.Context, *rig)
		attempts int
		want     []string
	}{
		"a Do": {func(ctx context.Context, last *rig) {
			_ = grpcretry.Do(ctx, calling(last, grpcretry.Disable()))
		}, 3, []string{"-2"}},
		"a call inside Do": {func(ctx context.Context, last *rig) { _ = grpcretry.Do(ctx, calling(last)) }, 3, []string{"-2"}},
		"calls on several goroutines": {func(ctx context.Context, last *rig) {
			burst(5, func() error { return calling(last)(ctx) })
		}, 15, []string{"-2"}},
		"not a call that the handler cancels": {func(ctx context.Context, last *rig) {
			ctx, cancel := context.WithCancel(ctx)
			time.AfterFunc(150*ms, cancel)
			_ = calling(last)(ctx)
		}, 2, nil},
		"not a call whose connection it closes": {func(ctx context.Context, last *rig) {
			time.AfterFunc(150*ms, func() { _ = last.conn.Close() })
			_ = calling(last)(ctx)
		}, 2, nil},
	} {
		eachHandlerShape(t, name, func(t *testing.T, call shape) {
			last := newRig(t, always(down))
			_, got := replyOf(t, call, func(ctx context.Context) error {
				c.work(ctx, last)
				return down.Err
			})
			assert.Equal(t, c.want, got)
			last.saw(c.attempts)
		})
	}
	eachHandlerShape(t, "a call whose retries the budget skipped", func(t *testing.T, call shape) {
		last := newRig(t, always(down), grpcretry.WithBudget(0, 0))
		_, got := replyOf(t, call, calling(last))
		assert.Equal(t, []string{"-2"}, got)
		last.saw(1)
	})
	eachHandlerShape(t, "not a stream that a retry opened, and that broke later", func(t *testing.T, call shape) {
		last := newRig(t, steps(down, downAfter(1)))
		_, got := replyOf(t, call, func(ctx context.Context) error { return shapes["server stream"](ctx, last) })
		assert.Empty(t, got)
		last.saw(2)
	})
}

func TestACodeThatBlamesTheRequestGetsNoPushback(t *testing.T) {
	serversFault := []codes.Code{
		codes.Canceled, codes.Unknown, codes.DeadlineExceeded, codes.ResourceExhausted,
		codes.Aborted, codes.Internal, codes.Unavailable, codes.DataLoss,
	}
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		eachHandlerShape(t, code.String(), func(t *testing.T, call shape) {
			last := newRig(t, always(fail(code)), atMostOnce)
			_, got := replyOf(t, call, func(ctx context.Context) error { return handlings["wrapped"](calling(last)(ctx)) })
			assert.Equal(t, slices.Contains(serversFault, code), len(got) > 0, "pushback %v", got)
			last.saw(1)
		})
	}
	runInSynctest(t, "so grpc's own throttle keeps its retries", func(t *testing.T) {
		exists := fail(codes.AlreadyExists)
		last := newRig(t, steps(exists, exists, exists, exists, exists, down), grpcretry.Disable())
		edge, _ := hop(t, func(ctx context.Context) error {
			return calling(last, grpcretry.AtMostOnce(last.Count() < 5))(ctx)
		}, grpc.WithDefaultServiceConfig(`{"retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},
			"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 2, "initialBackoff": "0.01s",
			"maxBackoff": "0.01s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`))
		for range 5 {
			require.Equal(t, codes.AlreadyExists, status.Code(edge.call()))
		}
		require.NoError(t, edge.call())
		last.saw(7)
	})
}

func TestADelayThatIsPassedOnDoesNotShortenTheErrorsOwn(t *testing.T) {
	eachHandlerShape(t, "since a caller prefers the trailer to a RetryInfo", func(t *testing.T, call shape) {
		last := newRig(t, always(pushback("10")), grpcretry.Disable())
		_, got := replyOf(t, call, func(ctx context.Context) error {
			_ = calling(last)(ctx)
			return retryInfo(time.Minute).Err
		})
		assert.Equal(t, []string{"60000"}, got)
		last.saw(1)
	})
}

// The race detector fails this test if the interceptors read the trailer.
func TestAHandlersGoroutineMaySetATrailer(t *testing.T) {
	eachHandlerShape(t, "as the handler returns", func(t *testing.T, call shape) {
		var late sync.WaitGroup
		defer late.Wait()
		_, got := replyOf(t, call, func(ctx context.Context) error {
			late.Go(func() { _ = grpc.SetTrailer(ctx, metadata.Pairs("cost", "1")) })
			runtime.Gosched()
			return down.Err
		})
		assert.Empty(t, got)
	})
}

func TestOnlyAnErrorThatAsksForARetryGetsAStatus(t *testing.T) {
	for _, c := range []struct {
		err   error
		code  codes.Code
		delay time.Duration
	}{
		{grpcretry.ErrRateLimited, codes.ResourceExhausted, 0},
		{fmt.Errorf("search: %w", &grpcretry.UpstreamError{Code: 429, RetryAfter: time.Second}), codes.ResourceExhausted, time.Second},
		{&grpcretry.UpstreamError{Code: 503}, codes.Unavailable, 0},
		{&grpcretry.Error{Reason: grpcretry.ErrMaxAttempts, Attempts: 3, Last: syscall.ECONNRESET}, codes.Unavailable, 0},

		{errTruncatedJSON, codes.Unknown, 0},
		{fmt.Errorf("query: %w", syscall.ECONNRESET), codes.Unknown, 0},
		{&grpcretry.UpstreamError{Code: 404, RetryAfter: time.Second}, codes.Unknown, 0},
		{errors.New("no such row"), codes.Unknown, 0},
		{context.DeadlineExceeded, codes.DeadlineExceeded, 0},
		{errors.Join(fail(codes.Aborted).Err, grpcretry.ErrRateLimited), codes.Aborted, 0},
	} {
		eachHandlerShape(t, c.err.Error(), func(t *testing.T, call shape) {
			st, got := replyOf(t, call, func(context.Context) error { return c.err })
			assert.Equal(t, c.code, st.Code())
			assert.Equal(t, c.err.Error(), st.Message())
			var delay time.Duration
			for _, detail := range st.Details() {
				delay = detail.(*errdetails.RetryInfo).GetRetryDelay().AsDuration()
			}
			assert.Equal(t, c.delay, delay)
			assert.Empty(t, got)
		})
	}
}

func TestASuccessGainsNoTrailer(t *testing.T) {
	eachHandlerShape(t, "though calls failed, or outlive the handler", func(t *testing.T, call shape) {
		last := newRig(t, always(down))
		var late sync.WaitGroup
		edge, _ := hop(t, func(ctx context.Context) error {
			late.Go(func() { assert.Error(t, calling(last)(context.WithoutCancel(ctx))) })
			assert.Error(t, calling(last, atMostOnce)(ctx))
			return grpc.SetSendCompressor(ctx, "identity")
		})
		for range 2 {
			var trailer metadata.MD
			require.NoError(t, call(t.Context(), edge, grpc.Trailer(&trailer)))
			assert.Empty(t, trailer)
		}
		late.Wait()
		last.saw(2 * 4)
	})
}

func TestASuccessCostsTheServerOneAllocation(t *testing.T) {
	unary, stream, inner := grpcretry.UnaryServerInterceptor(), grpcretry.StreamServerInterceptor(), &contextOnly{ctx: t.Context()}
	for name, call := range map[string]func(){
		"unary": func() {
			_, _ = unary(inner.ctx, nil, nil, func(context.Context, any) (any, error) { return nil, nil })
		},
		"stream": func() { _ = stream(nil, inner, nil, func(any, grpc.ServerStream) error { return nil }) },
	} {
		assert.LessOrEqual(t, testing.AllocsPerRun(100, call), 1.0, name)
	}
}

type contextOnly struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *contextOnly) Context() context.Context { return s.ctx }
