package otelretry_test

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/otelretry"
)

func TestNewRefusesInvalidInput(t *testing.T) {
	// refusing has a view that the SDK rejects when the named instrument is made.
	refusing := func(name string) otelretry.Option {
		return otelretry.WithMeterProvider(sdkmetric.NewMeterProvider(
			sdkmetric.WithReader(sdkmetric.NewManualReader()),
			sdkmetric.WithView(sdkmetric.NewView(
				sdkmetric.Instrument{Name: name}, sdkmetric.Stream{Aggregation: sdkmetric.AggregationLastValue{}}))))
	}
	for name, tc := range map[string]struct {
		opt  otelretry.Option
		want string
	}{
		"nil option":   {nil, "invalid option nil"},
		"nil provider": {otelretry.WithMeterProvider(nil), "WithMeterProvider(nil)"},
		"nil pointer":  {otelretry.WithMeterProvider((*sdkmetric.MeterProvider)(nil)), "WithMeterProvider(nil)"},
		retries:        {refusing(retries), "incompatible aggregation"},
		hedges:         {refusing(hedges), "incompatible aggregation"},
		retryDelay:     {refusing(retryDelay), "incompatible aggregation"},
		givenUp:        {refusing(givenUp), "incompatible aggregation"},
		liveRetries:    {refusing(liveRetries), "incompatible aggregation"},
		restored:       {refusing(restored), "incompatible aggregation"},
	} {
		bubble(t, name, func(t *testing.T) {
			telemetry, err := otelretry.New(tc.opt)
			assert.ErrorContains(t, err, tc.want)

			// A program that drops the error still hears of it.
			r := newRig(t, steps(), grpcretry.DialOptions(telemetry)...)
			assert.Equal(t, codes.Internal, status.Code(r.unary(t.Context())))
			r.saw(0)
		})
	}
}

// A process hands its first global provider over only once. Reading deltas lets
// the test run again under -count.
var installGlobal = sync.OnceValue(func() *sdkmetric.ManualReader {
	reader := sdkmetric.NewManualReader(sdkmetric.WithTemporalitySelector(
		func(sdkmetric.InstrumentKind) metricdata.Temporality { return metricdata.DeltaTemporality }))
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	return reader
})

func TestGlobalProvider(t *testing.T) {
	before, errBefore := otelretry.New()
	reader := installGlobal()
	after, errAfter := otelretry.New()
	require.NoError(t, errors.Join(errBefore, errAfter))

	for name, telemetry := range map[string]grpcretry.Option{"installed after New": before, "installed before New": after} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, steps(down), grpcretry.DialOptions(telemetry)...)
			require.NoError(t, r.unary(t.Context()))
			r.saw(2)
			assert.Equal(t, []point{{labels(service + "Unary"), 1, 1}}, (&sdk{t: t, reader: reader}).points()[retries])
		})
	}
	bubble(t, "unused if another is given", func(t *testing.T) {
		r := newRig(t, steps(down), newSDK(t).dialOptions()...)
		require.NoError(t, r.unary(t.Context()))
		r.saw(2)
		assert.Empty(t, (&sdk{t: t, reader: reader}).points())
	})
}

func TestConcurrentCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls = 10
		s := newSDK(t)
		r := newRig(t, always(down), s.dialOptions()...)
		var group sync.WaitGroup
		for range calls {
			group.Go(func() { assert.ErrorIs(t, r.unary(t.Context()), grpcretry.ErrMaxAttempts) })
		}
		group.Wait()
		r.saw(3 * calls)
		assert.Equal(t, []point{{labels(service + "Unary"), calls, 2 * calls}}, s.points()[retries])
	})
}
