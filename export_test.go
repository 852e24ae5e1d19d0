package grpcretry

import (
	"reflect"
	"sync"
	"weak"

	"google.golang.org/grpc"
)

// WatchState returns a function that reports whether what cc's calls share is still in memory.
func WatchState(cc *grpc.ClientConn) (isLive func() bool) {
	state := weak.Make(connections.get(cc, newConnection))
	return func() bool { return state.Value() != nil }
}

// LockOf returns the lock on what cc's calls share, their budgets included.
func LockOf(cc *grpc.ClientConn) *sync.Mutex {
	shared := reflect.ValueOf(&connections.get(cc, newConnection).Target).Elem()
	return (*sync.Mutex)(shared.FieldByName("mu").Addr().UnsafePointer())
}
