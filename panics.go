package grpcretry

import (
	"runtime/debug"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/status"
)

// errPanicked is what observers, OnFinish and later uses of a stream get.
var errPanicked = status.Error(codes.Internal, "grpcretry: the call was ended by a panic")

// catchPanic, when deferred, hands a panic to keep, so that it can be raised on the
// caller's goroutine: on one of this package's, nobody could recover it. The stack
// does not survive the move, so it is logged.
func catchPanic(keep func(value any)) {
	if value := recover(); value != nil {
		grpclog.Errorf("grpcretry: passing a panic to the caller: %v\n%s", value, debug.Stack())
		keep(value)
	}
}
