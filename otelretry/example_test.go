package otelretry_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats/opentelemetry"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/otelretry"
)

func Example() {
	// These keep telemetry in memory. A real program has exporters in their place.
	reader, spans := sdkmetric.NewManualReader(), tracetest.NewSpanRecorder()
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("shop")

	telemetry, err := otelretry.New(otelretry.WithMeterProvider(provider))
	if err != nil {
		log.Fatal(err)
	}
	opts := grpcretry.DialOptions(telemetry)

	ctx, span := tracer.Start(context.Background(), "checkout")
	callFlakyServer(ctx, opts)
	span.End()

	for _, event := range spans.Ended()[0].Events() {
		attrs := attribute.NewSet(event.Attributes...)
		attempt, _ := attrs.Value("grpcretry.attempt")
		code, _ := attrs.Value("grpc.status")
		fmt.Println(event.Name, "after attempt", attempt.AsInt64(), code.AsString())
	}
	var data metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &data); err != nil {
		log.Fatal(err)
	}
	for _, m := range data.ScopeMetrics[0].Metrics {
		if h, ok := m.Data.(metricdata.Histogram[int64]); ok {
			method, _ := h.DataPoints[0].Attributes.Value("grpc.method")
			fmt.Println(m.Name, method.AsString(), h.DataPoints[0].Sum)
		}
	}
	// Output:
	// the server saw 3 attempts
	// grpcretry.retry after attempt 1 UNAVAILABLE
	// grpcretry.retry after attempt 2 UNAVAILABLE
	// grpc.client.call.retries grpcretry.test.v1.TestService/Unary 2
}

// Listed first, grpc-go's own plugin sees one call with several attempts.
func Example_dialOrder() {
	telemetry, err := otelretry.New()
	if err != nil {
		log.Fatal(err)
	}
	plugin := opentelemetry.DialOption(opentelemetry.Options{
		MetricsOptions: opentelemetry.MetricsOptions{MeterProvider: otel.GetMeterProvider()},
	})
	opts := append([]grpc.DialOption{plugin}, grpcretry.DialOptions(telemetry)...)

	callFlakyServer(context.Background(), opts)
	// Output: the server saw 3 attempts
}

// Observers add up, so your own and the logger can run beside this package's.
func Example_observers() {
	telemetry, err := otelretry.New()
	if err != nil {
		log.Fatal(err)
	}
	observer := grpcretry.WithObserver(func(_ context.Context, e grpcretry.Event) {
		if e.Kind == grpcretry.EventEnd {
			fmt.Println(e.Attempt.Method, "took", e.Attempts, "attempts")
		}
	})
	logging := grpcretry.WithLogger(slog.New(slog.NewJSONHandler(os.Stderr, nil)))

	callFlakyServer(context.Background(), grpcretry.DialOptions(telemetry, observer, logging))
	// Output:
	// /grpcretry.test.v1.TestService/Unary took 3 attempts
	// the server saw 3 attempts
}

// withoutTarget is for a program that dials an unbounded set of addresses.
func withoutTarget() sdkmetric.View {
	return sdkmetric.NewView(
		sdkmetric.Instrument{Name: "grpc*"},
		sdkmetric.Stream{AttributeFilter: attribute.NewDenyKeysFilter("grpc.target")},
	)
}

// callFlakyServer makes one call, which fails twice and then succeeds.
func callFlakyServer(ctx context.Context, opts []grpc.DialOption) {
	unavailable := testserver.Fail(codes.Unavailable)
	server := testserver.Start(testserver.Steps(unavailable, unavailable))
	conn, err := server.Dial(opts...)
	if err != nil {
		log.Fatal(err)
	}
	if _, err := testpb.NewTestServiceClient(conn).Unary(ctx, new(testpb.Request), grpcretry.WithBackoff(0, 0)); err != nil {
		log.Fatal(err)
	}
	fmt.Println("the server saw", server.Count(), "attempts")
	_ = conn.Close()
	server.Stop()
}
