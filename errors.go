package grpcretry

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// These errors say why a call that had a retryable failure was not retried again. They
// appear as the Reason of an [Error] or an [Event], and [errors.Is] finds them. If the
// caller's context ends, the reason is that context's error.
var (
	// ErrMaxAttempts means that the call used all the attempts that [WithMaxAttempts] allows.
	ErrMaxAttempts = decision.ErrMaxAttempts
	// ErrBudgetExhausted means that retries were skipped, because those of recent calls
	// had not been working. See [WithBudget].
	ErrBudgetExhausted = decision.ErrBudgetExhausted
	// ErrDeadlineTooNear means that the call's deadline would have passed before the next retry.
	ErrDeadlineTooNear = decision.ErrDeadlineTooNear
	// ErrPushback means that the server asked for no retry, or for a longer wait than
	// [WithMaxPushback] allows.
	ErrPushback = decision.ErrPushback
	// ErrAlreadyRetried means that the server had itself retried a call to another
	// server, and given up.
	ErrAlreadyRetried = decision.ErrAlreadyRetried
	// ErrMaybeSent means that the server may have run the call, so find out whether it
	// did before you make the call again. It ends a call under [AtMostOnce], an HTTP request
	// that is not safe to repeat, and an HTTP request whose retry met 409 Conflict.
	ErrMaybeSent = decision.ErrMaybeSent
	// ErrConnClosed means that the program closed the call's grpc.ClientConn.
	ErrConnClosed = errors.New("client connection closed")
)

// These reasons appear only in an [Event]. The caller gets the failure itself, unwrapped.
var (
	// ErrDisabled means that [Disable] applied to the call.
	ErrDisabled = decision.ErrDisabled
	// ErrCommitted means that the call could not be sent again from its start, as when a
	// stream has delivered a message or an HTTP request's body cannot be read again.
	ErrCommitted = decision.ErrCommitted
)

// ErrRateLimited marks an error of your own as [Retryable]. Return it or wrap it.
var ErrRateLimited = errors.New("rate limited")

// Error is what a call returns when the package gives up on a retryable failure.
// [errors.Is] and [errors.As] look in both Reason and Last.
type Error struct {
	// Reason is why there was no further attempt, such as ErrMaxAttempts. If the caller's
	// context ended, it is that context's error, wrapped with any [context.Cause].
	Reason error
	// Attempts is how many were made. A resumed stream counts from when it last worked.
	Attempts int
	// Last is the latest retryable failure.
	Last error
}

// Error gives the attempts, the reason and the last failure.
func (e *Error) Error() string {
	return fmt.Sprintf("grpcretry: gave up after attempt %d (%v): %v", e.Attempts, e.Reason, e.Last)
}

// Unwrap returns Reason and Last.
func (e *Error) Unwrap() []error {
	if e == nil {
		return nil
	}
	return []error{e.Reason, e.Last}
}

// GRPCStatus returns the status of Last, unchanged. If the caller's context ended
// or the connection was closed, it is Canceled or DeadlineExceeded instead.
func (e *Error) GRPCStatus() *status.Status {
	if e == nil {
		return nil
	}
	if code := interruptCode(e.Reason); code != codes.OK {
		return status.New(code, e.Error())
	}
	return statusOf(e.Last)
}

// UpstreamError is a failure that has an HTTP status. Return one from the function given
// to [Do] to have it retried as that status would be. [Retrier.Transport] gives one to
// classifiers and observers for each status from 400 up.
type UpstreamError struct {
	Code int   // the HTTP status
	Err  error // the underlying error, if there is one

	// RetryAfter is the least wait before a retry. Transport takes it from the Retry-After
	// header. A classifier may change it, for an API that states its delay in another way.
	RetryAfter time.Duration
}

// Error gives the HTTP status and Err.
func (e *UpstreamError) Error() string {
	text := strings.TrimSpace(fmt.Sprintf("upstream status %d %s", e.Code, http.StatusText(e.Code)))
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	return text
}

// Unwrap returns Err.
func (e *UpstreamError) Unwrap() error {
	if e == nil {
		return nil
	}
	return e.Err
}

// A causedError is the error of a context that was ended with a cause.
type causedError struct{ err, cause error }

func (e causedError) Error() string   { return e.err.Error() + ": " + e.cause.Error() }
func (e causedError) Unwrap() []error { return []error{e.err, e.cause} }

// withCause adds ctx's cause to a reason for giving up, if the reason is that ctx ended.
func withCause(ctx context.Context, reason error) error {
	if cause := context.Cause(ctx); errors.Is(reason, ctx.Err()) && !errors.Is(reason, cause) {
		return causedError{reason, cause}
	}
	return reason
}

// interruptCode returns OK for a reason that leaves the code to the server.
func interruptCode(reason error) codes.Code {
	if caused, ok := reason.(causedError); ok { //nolint:errorlint // A cause may be any error, and must not set the code.
		reason = caused.err
	}
	switch {
	case errors.Is(reason, context.DeadlineExceeded):
		return codes.DeadlineExceeded
	case errors.Is(reason, context.Canceled), errors.Is(reason, ErrConnClosed):
		return codes.Canceled
	}
	return codes.OK
}

// interruptedBy gives err the code of what cut it short: a handler may have made
// anything of its expired context. err is nil if nothing was tried.
func interruptedBy(reason, err error) error {
	code := interruptCode(reason)
	switch {
	case err == nil:
		err = reason
	case statusOf(err).Code() == code:
		return err
	default:
		err = fmt.Errorf("%w: %w", reason, err)
	}
	return &withStatusError{err, status.New(code, err.Error())}
}

// A withStatusError gives a status to an error that has none, such as a context's,
// and leaves that error within reach of errors.Is.
type withStatusError struct {
	error
	status *status.Status
}

func (e *withStatusError) Unwrap() error              { return e.error }
func (e *withStatusError) GRPCStatus() *status.Status { return e.status }

// misuse reports a mistake in the calling program, with the code that grpc
// gives a bad call option.
func misuse(format string, args ...any) error {
	return status.Errorf(codes.Internal, "grpcretry: "+format, args...)
}
