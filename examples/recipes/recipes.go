// Package recipes holds the snippets of the README and the docs, so that they
// are compiled and tested.
package recipes

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

func scoped() ([]grpc.DialOption, error) {
	opts := []grpcretry.Option{
		grpcretry.WithCallTimeout(10 * time.Second),
		grpcretry.ForMethod("/shop.v1.Catalog/", grpcretry.WithMaxAttempts(5)),
		grpcretry.ForMethod("/shop.v1.Catalog/Reindex", grpcretry.Disable()),
	}
	if err := grpcretry.Validate(opts...); err != nil {
		return nil, err
	}
	return grpcretry.DialOptions(opts...), nil
}

func ordered(metrics, auth grpc.UnaryClientInterceptor) grpc.DialOption {
	return grpc.WithChainUnaryInterceptor(
		metrics, // once per call
		grpcretry.UnaryClientInterceptor(),
		auth, // once per attempt
	)
}

func withIdempotencyKey(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if md, _ := metadata.FromOutgoingContext(ctx); len(md["idempotency-key"]) == 0 {
		ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", rand.Text())
	}
	return invoke(ctx, method, req, reply, cc, opts...)
}

func beneathRetries() []grpc.DialOption {
	return grpcretry.DialOptions(grpcretry.WithMaxAttempts(1))
}

func safeWrites() []grpc.DialOption {
	return grpcretry.DialOptions(
		grpcretry.AtMostOnce(true),
		grpcretry.ForIdempotent(grpcretry.AtMostOnce(false)),
	)
}

func beforeASidecar() []grpc.DialOption {
	return grpcretry.DialOptions(grpcretry.WithStartupWait(30 * time.Second))
}

func throughALongGap() []grpc.DialOption {
	return grpcretry.DialOptions(grpcretry.WithReconnectWait(time.Minute))
}

func throughALongRefusal() []grpc.DialOption {
	return grpcretry.DialOptions(grpcretry.WithMaxAttempts(20))
}

func failOver(ctx context.Context, primary, standby pb.TestServiceClient, req *pb.Request) (*pb.Response, error) {
	resp, err := primary.Get(ctx, req,
		grpcretry.WithReconnectWait(0),
		grpcretry.WithMaxAttempts(1),
		grpcretry.WithAttemptTimeout(500*time.Millisecond))
	if _, gaveUp := errors.AsType[*grpcretry.Error](err); gaveUp {
		return standby.Get(ctx, req)
	}
	return resp, err
}

func untilTheDeadline(ctx context.Context, client pb.TestServiceClient, req *pb.Request) (*pb.Response, error) {
	return client.Get(ctx, req,
		grpcretry.WithMaxAttempts(math.MaxInt),
		grpcretry.WithoutBudget(),
		grpcretry.WithCallTimeout(time.Minute))
}

func watchForEver(ctx context.Context, client pb.TestServiceClient, req *pb.Request) (grpc.ServerStreamingClient[pb.Response], error) {
	return client.ServerStream(ctx, req,
		grpcretry.WithMaxAttempts(math.MaxInt),
		grpcretry.WithoutBudget(),
		grpcretry.WithResume(func(req *pb.Request, got *pb.Response) grpcretry.Progress {
			req.After = got.Id
			return grpcretry.Resumable
		}))
}

func keepAlive() (grpc.DialOption, grpc.ServerOption) {
	ping := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second, Timeout: 10 * time.Second})
	allow := grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 20 * time.Second})
	return ping, allow
}

func comeBackIn(ctx context.Context, wait time.Duration) error {
	ms := strconv.FormatInt(wait.Milliseconds(), 10)
	if err := grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", ms)); err != nil {
		return err
	}
	return status.Error(codes.ResourceExhausted, "over quota")
}

func fromFile(path string) ([]grpc.DialOption, error) {
	json, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	config, err := grpcretry.ParseServiceConfig(json)
	if err != nil {
		return nil, err
	}
	return grpcretry.DialOptions(config), nil
}
