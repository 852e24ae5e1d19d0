package steer_test

import (
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/steer"
)

var creds = insecure.NewCredentials()

func ExampleDialOption() {
	opts := append(grpcretry.DialOptions(), steer.DialOption(), grpc.WithTransportCredentials(creds))
	conn, err := grpc.NewClient("dns:///orders.example:443", opts...)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close() //nolint:errcheck // It fails only if already closed.
}

func Example_ownServiceConfig() {
	config := grpc.WithDefaultServiceConfig(`{
		"loadBalancingConfig": [{"` + steer.Name + `": {}}],
		"healthCheckConfig": {"serviceName": ""}
	}`)
	conn, err := grpc.NewClient("dns:///orders.example:443", config, grpc.WithTransportCredentials(creds))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close() //nolint:errcheck // It fails only if already closed.
}
