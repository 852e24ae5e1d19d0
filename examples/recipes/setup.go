package recipes

import (
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/steer"
)

func newClient(target string, creds grpc.DialOption) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient(target, append(grpcretry.DialOptions(), creds)...)
	return conn, err
}

// dial replaces any interceptor that an SDK has set the same way.
func dial(target string, creds grpc.DialOption) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient(target, creds,
		grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor()),
		grpc.WithStreamInterceptor(grpcretry.StreamClientInterceptor()))
	return conn, err
}

func newClientOfReplicas(target string, creds grpc.DialOption) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient(target, append(grpcretry.DialOptions(), steer.DialOption(), creds)...)
	return conn, err
}

func newServer() *grpc.Server {
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(grpcretry.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(grpcretry.StreamServerInterceptor()))
	return server
}
