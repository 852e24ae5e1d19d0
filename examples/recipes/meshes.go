package recipes

import (
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
)

func behindEnvoy() grpcretry.Option {
	return grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
		text := status.Convert(a.Err).Message()
		if len(a.Trailer["x-envoy-overloaded"]) > 0 || len(a.Trailer["x-envoy-ratelimited"]) > 0 ||
			text == "local_rate_limited" || strings.Contains(text, "reset reason: overflow") {
			return grpcretry.Terminal
		}
		return grpcretry.Classify(a.Err)
	})
}

func behindLinkerd() []grpc.DialOption {
	return grpcretry.DialOptions(
		grpcretry.WithMaxAttempts(8),
		grpcretry.WithClassifier(func(a grpcretry.Attempt) grpcretry.Class {
			if why := a.Trailer["l5d-proxy-error"]; len(why) > 0 && strings.Contains(why[0], "fail-fast") {
				return grpcretry.Retryable
			}
			return grpcretry.Classify(a.Err)
		}))
}
