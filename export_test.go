package grpcretry

import "google.golang.org/grpc"

// ConnectionCount returns how many connections have state.
var ConnectionCount = connections.Len

// LockConnection takes the lock on what cc's calls share, their budgets included.
func LockConnection(cc *grpc.ClientConn) (unlock func()) {
	return connections.Get(cc, newConnection).Lock()
}
