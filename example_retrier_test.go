package grpcretry_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func ExampleRetrier() {
	retrier, err := grpcretry.New(grpcretry.ForMethod("/shop.v1.Orders/Create", grpcretry.AtMostOnce(true)))
	if err != nil {
		log.Fatal(err)
	}
	opts := retrier.DialOptions()
	client, stop := connect(testserver.Steps(testserver.Fail(codes.Unavailable)), opts...)
	defer stop()

	fmt.Println(retrier.Update(grpcretry.Disable()), retrier.Describe(pb.TestService_Unary_FullMethodName))
	_, err = client.Unary(context.Background(), &pb.Request{})
	fmt.Println(err)
	// Output:
	// <nil> retries disabled
	// rpc error: code = Unavailable desc = scripted failure
}
