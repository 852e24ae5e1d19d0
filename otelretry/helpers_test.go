package otelretry_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/otelretry"
)

const (
	ms = time.Millisecond

	service = "grpcretry.test.v1.TestService/"

	retries    = "grpc.client.call.retries"
	hedges     = "grpc.client.call.hedges"
	retryDelay = "grpc.client.call.retry_delay"
	givenUp    = "grpcretry.calls.given_up"

	liveRetries     = "grpcretry.retries"
	liveResumptions = "grpcretry.resumptions"
	liveHedges      = "grpcretry.hedges"
	avoided         = "grpcretry.replicas.avoided"
	restored        = "grpcretry.replicas.restored"
)

var (
	steps  = testserver.Steps
	always = testserver.Always

	down      = testserver.Fail(codes.Unavailable)
	downAfter = testserver.Step{Err: down.Err, After: 1}
	stall     = testserver.Step{Delay: time.Hour}

	resume = grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
		req.After = got.GetId()
		return grpcretry.Resumable
	})
)

func pushback(millis string) testserver.Step {
	return testserver.Step{Err: down.Err, Trailer: metadata.Pairs("grpc-retry-pushback-ms", millis)}
}

func bubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// An sdk is the real OpenTelemetry SDK, read in memory.
type sdk struct {
	t         *testing.T
	reader    *sdkmetric.ManualReader
	meters    *sdkmetric.MeterProvider
	spans     *tracetest.SpanRecorder
	tracers   *sdktrace.TracerProvider
	telemetry grpcretry.Option
}

func newSDK(t *testing.T, views ...sdkmetric.View) *sdk {
	t.Helper()
	s := &sdk{t: t, reader: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	s.meters = sdkmetric.NewMeterProvider(sdkmetric.WithReader(s.reader), sdkmetric.WithView(views...))
	s.tracers = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(s.spans))
	var err error
	s.telemetry, err = otelretry.New(otelretry.WithMeterProvider(s.meters))
	require.NoError(t, err)
	return s
}

func (s *sdk) dialOptions() []grpc.DialOption {
	return grpcretry.DialOptions(s.telemetry, grpcretry.WithJitter(0))
}

func (s *sdk) collect() (all []metricdata.Metrics) {
	var data metricdata.ResourceMetrics
	require.NoError(s.t, s.reader.Collect(s.t.Context(), &data))
	for _, scope := range data.ScopeMetrics {
		all = append(all, scope.Metrics...)
	}
	return all
}

type attrs = map[string]any

func attrsOf(list []attribute.KeyValue) attrs {
	byKey := attrs{}
	for _, kv := range list {
		byKey[string(kv.Key)] = kv.Value.AsInterface()
	}
	return byKey
}

// labels are those of a call to the test server, and then pairs of key and value.
func labels(method string, pairs ...any) attrs {
	all := attrs{"grpc.method": method, "grpc.target": testserver.Target}
	for i := 0; i < len(pairs); i += 2 {
		all[pairs[i].(string)] = pairs[i+1]
	}
	return all
}

// A point is one series. For a counter, count is its value and sum is zero.
type point struct {
	labels attrs
	count  int
	sum    float64
}

type points = map[string][]point

func (s *sdk) points() points {
	all := points{}
	for _, m := range s.collect() {
		switch data := m.Data.(type) {
		case metricdata.Histogram[int64]:
			all[m.Name] = histogramPoints(data)
		case metricdata.Histogram[float64]:
			all[m.Name] = histogramPoints(data)
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				all[m.Name] = append(all[m.Name], point{attrsOf(p.Attributes.ToSlice()), int(p.Value), 0})
			}
		}
	}
	return all
}

// atEnd returns the points that are recorded when a call ends.
func (s *sdk) atEnd() points {
	all := s.points()
	for _, live := range []string{liveRetries, liveResumptions, liveHedges} {
		delete(all, live)
	}
	return all
}

func histogramPoints[N int64 | float64](h metricdata.Histogram[N]) (list []point) {
	for _, p := range h.DataPoints {
		list = append(list, point{attrsOf(p.Attributes.ToSlice()), int(p.Count), float64(p.Sum)})
	}
	return list
}

type event struct {
	name  string
	attrs attrs
}

// traced runs fn in a span, and returns that span's events.
func (s *sdk) traced(fn func(context.Context)) (events []event) {
	ctx, span := s.tracers.Tracer("test").Start(s.t.Context(), "caller")
	fn(ctx)
	span.End()
	for _, e := range span.(sdktrace.ReadOnlySpan).Events() {
		events = append(events, event{e.Name, attrsOf(e.Attributes)})
	}
	return events
}

// A rig is a scripted server and a client of it.
type rig struct {
	testpb.TestServiceClient
	*testserver.Server
	t    *testing.T
	conn *grpc.ClientConn
}

func newRig(t *testing.T, script testserver.Script, opts ...grpc.DialOption) *rig {
	t.Helper()
	server := testserver.Start(script)
	conn, err := server.Dial(opts...)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = conn.Close()
		server.Stop()
	})
	return &rig{testpb.NewTestServiceClient(conn), server, t, conn}
}

// saw asserts how many attempts reached the server.
func (r *rig) saw(attempts int) {
	r.t.Helper()
	synctest.Wait()
	require.Equal(r.t, attempts, r.Count(), "attempts at the server")
}

// shapes make one whole call each, and go by the name of its method.
var shapes = map[string]func(*rig, context.Context, ...grpc.CallOption) error{
	"Unary":        (*rig).unary,
	"ServerStream": (*rig).list,
	"ClientStream": (*rig).upload,
	"Bidi":         (*rig).chat,
}

func (r *rig) unary(ctx context.Context, opts ...grpc.CallOption) error {
	_, err := r.Unary(ctx, &testpb.Request{Id: 1}, opts...)
	return err
}

func (r *rig) list(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := r.ServerStream(ctx, &testpb.Request{Last: 3}, opts...)
	if err != nil {
		return err
	}
	return drain(stream)
}

func (r *rig) upload(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := r.ClientStream(ctx, opts...)
	if err == nil {
		_ = stream.Send(&testpb.Request{Id: 1}) // Recv has the outcome
		_, err = stream.CloseAndRecv()
	}
	return err
}

func (r *rig) chat(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := r.Bidi(ctx, opts...)
	if err != nil {
		return err
	}
	_ = stream.Send(&testpb.Request{Id: 1})
	_ = stream.CloseSend()
	return drain(stream)
}

func drain(stream grpc.ServerStreamingClient[testpb.Response]) error {
	for {
		if _, err := stream.Recv(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
