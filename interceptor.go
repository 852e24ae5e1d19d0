package grpcretry

import (
	"time"

	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
)

// UnaryClientInterceptor retries unary calls. Interceptors chained before it
// run once per call, and those after it once per attempt.
//
// grpc.Header, grpc.Trailer and grpc.Peer show the attempt that decided the
// call, and grpc.OnFinish fires once.
func UnaryClientInterceptor(opts ...Option) grpc.UnaryClientInterceptor {
	return newUnchecked(opts).unary
}

// UnaryClientInterceptor is the package's [UnaryClientInterceptor] under the Retrier's options.
func (r *Retrier) UnaryClientInterceptor() grpc.UnaryClientInterceptor { return r.unary }

// StreamClientInterceptor retries server, client and bidirectional streams,
// replaying what the caller has sent, until the stream is committed. That is
// when the caller:
//
//   - has been handed a message or headers,
//   - has been given an error by Send,
//   - has sent more than [WithReplayLimit] allows, or
//   - sent its second message over a minute ago.
//
// A committed stream is never restarted without [WithResume]. Call options and
// chaining work as for [UnaryClientInterceptor].
func StreamClientInterceptor(opts ...Option) grpc.StreamClientInterceptor {
	return newUnchecked(opts).stream
}

// StreamClientInterceptor is the package's [StreamClientInterceptor] under the Retrier's options.
func (r *Retrier) StreamClientInterceptor() grpc.StreamClientInterceptor { return r.stream }

// DialOptions sets up a connection in one line. It chains both interceptors, and turns off
// grpc's own retry policies so that they do not multiply attempts. It also redials a lost
// server sooner than grpc would: after 100 ms instead of 1 s, and then after pauses that
// grow by a fifth each time, up to 10 s.
func DialOptions(opts ...Option) []grpc.DialOption { return newUnchecked(opts).DialOptions() }

// DialOptions is the package's [DialOptions] under the Retrier's options.
func (r *Retrier) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(r.unary),
		grpc.WithChainStreamInterceptor(r.stream),
		grpc.WithDisableRetry(),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: grpcbackoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.2, Jitter: 0.2, MaxDelay: 10 * time.Second},
			// grpc's default. Left at zero, a dial would get only as long as the backoff.
			MinConnectTimeout: 20 * time.Second,
		}),
	}
}
