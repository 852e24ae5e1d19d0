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

// Reasons for giving up, found in [Error] and [Event]. The error of the caller's
// context is one too.
var (
	ErrMaxAttempts     = decision.ErrMaxAttempts
	ErrBudgetExhausted = decision.ErrBudgetExhausted
	ErrDeadlineTooNear = decision.ErrDeadlineTooNear
	ErrPushback        = decision.ErrPushback
	ErrAlreadyRetried  = decision.ErrAlreadyRetried
	ErrMaybeSent       = decision.ErrMaybeSent
	ErrConnClosed      = errors.New("client connection closed")
)

// Reasons found only in [Event]: the caller gets the failure untouched.
var (
	ErrDisabled  = decision.ErrDisabled
	ErrCommitted = decision.ErrCommitted
)

// ErrRateLimited marks an error of your own as [Retryable]. Return or wrap it.
var ErrRateLimited = errors.New("rate limited")

// Error reports that the package gave up on a retryable failure. [errors.Is] and
// [errors.As] reach both Reason and Last.
type Error struct {
	Reason   error // such as ErrMaxAttempts, or the error of the caller's context
	Attempts int   // for a resumed stream, since the count last started over
	Last     error // the latest retryable failure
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

// UpstreamError carries an HTTP status to [Classify].
type UpstreamError struct {
	Code       int
	Err        error         // optional
	RetryAfter time.Duration // the least wait before a retry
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

// interruptCode returns OK for a reason that leaves the code to the server.
func interruptCode(reason error) codes.Code {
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
