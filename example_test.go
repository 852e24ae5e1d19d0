package grpcretry_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	pb "github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// connect returns a client of an in-process server that plays the script.
func connect(script testserver.Script, opts ...grpc.DialOption) (client pb.TestServiceClient, stop func()) {
	server := testserver.Start(script)
	conn, err := server.Dial(opts...)
	if err != nil {
		log.Fatal(err)
	}
	return pb.NewTestServiceClient(conn), func() {
		_ = conn.Close()
		server.Stop()
	}
}

func ExampleUnaryClientInterceptor() {
	failsTwice := testserver.Steps(testserver.Fail(codes.Unavailable), testserver.Fail(codes.Unavailable))
	client, stop := connect(failsTwice, grpc.WithUnaryInterceptor(grpcretry.UnaryClientInterceptor()))
	defer stop()

	resp, err := client.Unary(context.Background(), &pb.Request{})
	fmt.Println("attempt", resp.GetAttempt(), err)
	// Output: attempt 3 <nil>
}

func ExampleError() {
	client, stop := connect(testserver.Always(testserver.Fail(codes.Unavailable)), grpcretry.DialOptions()...)
	defer stop()

	_, err := client.Unary(context.Background(), &pb.Request{}, grpcretry.WithMaxAttempts(2))
	if gaveUp, ok := errors.AsType[*grpcretry.Error](err); ok {
		fmt.Println(status.Code(err), gaveUp.Attempts, gaveUp.Reason)
	}
	// Output: Unavailable 2 attempt limit reached
}

func ExampleRetrier_Transport() {
	answers := make(chan int, 3)
	answers <- http.StatusServiceUnavailable
	answers <- http.StatusTooManyRequests
	answers <- http.StatusOK
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(<-answers) }))
	defer server.Close()

	retrier, err := grpcretry.New()
	if err != nil {
		panic(err)
	}
	client := &http.Client{Transport: retrier.Transport(nil)}

	resp, err := client.Get(server.URL)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close() //nolint:errcheck // Nothing was written to it.
	fmt.Println(resp.Status)
	// Output: 200 OK
}

// A restartingDB stands in for an *sql.DB whose server drops the first connection.
type restartingDB struct{ statements int }

func (db *restartingDB) ExecContext(context.Context, string, ...any) (sql.Result, error) {
	if db.statements++; db.statements == 1 {
		return nil, syscall.ECONNRESET
	}
	return driver.RowsAffected(1), nil
}

func ExampleRetrier_Do() {
	ctx, db, id := context.Background(), new(restartingDB), 7
	retrier, err := grpcretry.New()
	if err != nil {
		log.Fatal(err)
	}

	err = retrier.Do(ctx, func(ctx context.Context) error {
		_, err := db.ExecContext(ctx, "INSERT INTO orders (id) VALUES ($1) ON CONFLICT DO NOTHING", id)
		return err
	})
	fmt.Println(db.statements, err)
	// Output: 2 <nil>
}

func ExampleWithResume() {
	breaksEveryTwo := testserver.Always(testserver.Step{After: 2, Err: status.Error(codes.Unavailable, "cut")})
	client, stop := connect(breaksEveryTwo, grpcretry.DialOptions()...)
	defer stop()
	ctx := context.Background()

	stream, err := client.ServerStream(ctx, &pb.Request{Last: 5},
		grpcretry.WithResume(func(req *pb.Request, got *pb.Response) grpcretry.Progress {
			req.After = got.Id
			if got.Id == req.Last {
				return grpcretry.Complete
			}
			return grpcretry.Resumable
		}))
	for err == nil {
		var got *pb.Response
		if got, err = stream.Recv(); err == nil {
			fmt.Println(got.Id, "from attempt", got.Attempt)
		}
	}
	fmt.Println(err)
	// Output:
	// 1 from attempt 1
	// 2 from attempt 1
	// 3 from attempt 2
	// 4 from attempt 2
	// 5 from attempt 3
	// EOF
}

func ExampleWithHedging() {
	opts := grpcretry.DialOptions(
		grpcretry.ForIdempotent(grpcretry.WithHedging(15 * time.Millisecond)),
	)
	stallsOnce := testserver.Steps(testserver.Step{Delay: time.Hour})
	client, stop := connect(stallsOnce, opts...)
	defer stop()

	resp, err := client.Get(context.Background(), &pb.Request{})
	fmt.Println("a hedge won:", resp.GetAttempt() > 1, err)
	// Output: a hedge won: true <nil>
}

func ExampleParseServiceConfig() {
	_, err := grpcretry.ParseServiceConfig([]byte(`{"methodConfig": [{
		"name": [{"service": "shop.v1.Catalog"}],
		"retryPolicy": {"initialBackoff": "100ms", "retryableStatusCodes": ["UNAVAILABLE"]}
	}]}`))
	fmt.Println(err)
	// Output: grpcretry: service config: $.methodConfig[0].retryPolicy.initialBackoff: got "100ms", want a duration in seconds, such as "0.1s"
}

func ExampleValidate() {
	fmt.Println(status.Convert(grpcretry.Validate(grpcretry.WithMaxAttempts(0))).Message())
	// Output: grpcretry: invalid option WithMaxAttempts(0): want at least 1
}
