package otelretry_test

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/otelretry"
)

func TestSuccessAllocatesNoMore(t *testing.T) {
	for method, call := range shapes {
		bubble(t, method, func(t *testing.T) {
			s := newSDK(t)
			ctx, span := s.tracers.Tracer("test").Start(t.Context(), "caller")
			defer span.End()

			// A mean with its fraction, because pools miss at random under the race detector.
			allocs := func(opts ...grpcretry.Option) float64 {
				const calls = 1000
				r := newRig(t, steps(), grpcretry.DialOptions(opts...)...)
				total := testing.AllocsPerRun(1, func() {
					for range calls {
						require.NoError(t, call(r, ctx))
						synctest.Wait()
					}
				})
				r.saw(2 * calls) // AllocsPerRun warms up with one more run
				return total / calls
			}
			off, on := allocs(), allocs(s.telemetry)
			t.Logf("allocations per call, client and server: %.2f off, %.2f on", off, on)
			assert.Less(t, on, off+0.6)
		})
	}
}

// BenchmarkSuccess leaves out the transport, whose noise would hide any difference.
func BenchmarkSuccess(b *testing.B) {
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	telemetry, err := otelretry.New(otelretry.WithMeterProvider(provider))
	require.NoError(b, err)

	run := func(name string, opts ...grpcretry.Option) {
		b.Run(name, func(b *testing.B) {
			intercept, attempts := grpcretry.UnaryClientInterceptor(opts...), 0
			invoker := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
				attempts++
				return nil
			}
			ctx, req, reply := b.Context(), new(testpb.Request), new(testpb.Response)
			callOpts := []grpc.CallOption{grpc.StaticMethod()}
			b.ReportAllocs()
			for b.Loop() {
				if err := intercept(ctx, testpb.TestService_Unary_FullMethodName, req, reply, nil, invoker, callOpts...); err != nil {
					b.Fatal(err)
				}
			}
			assert.Equal(b, b.N, attempts)
		})
	}
	run("off")
	run("on", telemetry)
}
