package lost

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
)

// WhileConnecting reports whether err ends in a failure to connect, directly or through
// a forward proxy. That is no proof that an HTTP request was unsent: the connection may
// have been wanted for net/http's own retry.
func WhileConnecting(err error) bool {
	op, _ := errors.AsType[*net.OpError](err)
	return op != nil && (op.Op == "dial" || op.Op == "proxyconnect") || anyCause(err, isRefusalOfProxy)
}

// isSocketAway reports whether a dial found a Unix socket's file missing, as it is
// while its server restarts, or found its backlog full.
func isSocketAway(err error) bool {
	op, _ := errors.AsType[*net.OpError](err)
	return op != nil && op.Op == "dial" && op.Net == "unix" && isAny(op, []error{syscall.ENOENT, syscall.EAGAIN})
}

// proxyRefusals are all that net/http keeps of a forward proxy's report that it could
// not reach the server.
var proxyRefusals = []string{
	// 502 to 504 in answer to CONNECT, also in the words of nginx and HAProxy.
	"Bad Gateway", "Service Unavailable", "Service Temporarily Unavailable", "Gateway Timeout", "Gateway Time-out",
	// SOCKS 5.
	"unknown error network unreachable", "unknown error host unreachable", "unknown error connection refused",
}

func isRefusalOfProxy(cause error) bool { return slices.Contains(proxyRefusals, fmt.Sprint(cause)) }
