package recipes

import (
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
)

func forTests() []grpc.DialOption {
	return grpcretry.DialOptions(
		grpcretry.WithBackoff(0, 0),    // retry at once
		grpcretry.WithReconnectWait(0), // do not wait for a stopped server
		grpcretry.WithoutBudget(),      // one test's failures do not cost the next its retries
	)
}
