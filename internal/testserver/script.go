package testserver

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// Attempt is the record of one RPC as the server saw it.
type Attempt struct {
	Number     int // from 1, over all calls
	Method     string
	At         time.Time
	Metadata   metadata.MD
	Requests   []*testpb.Request
	HalfClosed bool
	Abandoned  bool // the client left before the handler returned
}

// Script chooses the step for an attempt that has just arrived. It runs
// concurrently for concurrent attempts.
type Script func(Attempt) Step

// Steps plays one step per attempt, and serves normally when they run out.
func Steps(steps ...Step) Script {
	return func(a Attempt) Step {
		if a.Number > len(steps) {
			return Step{}
		}
		return steps[a.Number-1]
	}
}

// Always plays the same step for every attempt.
func Always(step Step) Script {
	return func(Attempt) Step { return step }
}

// Stream is the server's side of an attempt, whatever its shape.
type Stream = grpc.BidiStreamingServer[testpb.Request, testpb.Response]

// Step is what the server does with one attempt. The zero value serves the
// method as its proto describes.
type Step struct {
	Delay   time.Duration // before anything is read
	Header  metadata.MD
	Trailer metadata.MD

	// Err fails the attempt once it has sent After responses or, for
	// ClientStream, has read After requests. If the method ends sooner, it fails then.
	Err   error
	After int

	// Handle replaces the method, Err and After.
	Handle func(Stream) error
}

// Fail returns a step that fails at once with the code and details.
func Fail(code codes.Code, details ...protoadapt.MessageV1) Step {
	st := status.New(code, "scripted failure")
	if detailed, err := st.WithDetails(details...); err == nil {
		st = detailed
	}
	return Step{Err: st.Err()}
}

// ForwardTo returns a step that calls the next service, and returns its error as it is.
func ForwardTo(next testpb.TestServiceClient, opts ...grpc.CallOption) Step {
	return Step{Handle: func(stream Stream) error {
		resp, err := next.Unary(stream.Context(), &testpb.Request{}, opts...)
		if err != nil {
			return err
		}
		return stream.Send(resp)
	}}
}

// Sleep waits for d, or returns the status of a context that ends sooner.
func Sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return nil
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}
