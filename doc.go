// Package grpcretry retries gRPC client calls, unary and streaming, with
// defaults that are meant for production:
//
//	conn, err := grpc.NewClient(target, append(grpcretry.DialOptions(), creds)...)
//
// The interceptors can also be passed alone. Beneath an SDK, chain them or use
// [DialOptions], because this form replaces an interceptor that the SDK has set:
//
//	conn, err := grpc.NewClient(target, creds,
//		grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor()),
//		grpc.WithStreamInterceptor(grpcretry.StreamClientInterceptor()))
//
// A server that calls other services adds [UnaryServerInterceptor] and
// [StreamServerInterceptor], so that retries do not multiply. A client of several
// replicas adds package steer's balancer, so that calls reach a healthy one.
//
// # What is retried
//
// A call that fails with Unavailable or ResourceExhausted gets three attempts, with
// exponential backoff or the delay that the server asks for. [Classify] has the full
// rules. A budget skips retries while they are not working ([WithBudget]). Calls wait for
// a server that is restarting, behind a proxy too ([WithReconnectWait]).
//
// Unavailable can follow a call that ran, so a retried write may run twice. Use
// [AtMostOnce] where it must not.
//
// # Errors
//
// An error that is not retryable comes back untouched. When the package gives
// up on a retryable one it returns an [*Error], which says why and still has
// the server's status.
//
// # Beyond the defaults
//
// [WithResume] continues a broken stream where it left off, and [WithHedging]
// races a slow call. [WithLogger] and [WithObserver] show what happened.
// [ParseServiceConfig] reads an existing gRPC service config. [Option] says how
// settings combine.
//
// A [Retrier] has options that can change while calls run. [Retrier.Transport] and
// [Do] bring the same loop to HTTP and database work.
package grpcretry
