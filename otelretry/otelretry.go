// Package otelretry reports what grpcretry does to OpenTelemetry.
//
// As they happen, it counts grpcretry.retries, grpcretry.resumptions,
// grpcretry.hedges, grpcretry.replicas.avoided and grpcretry.replicas.restored. Each
// is also an event on the span in the call's context.
//
// At the end of a call it records gRFC A96's histograms grpc.client.call.retries,
// grpc.client.call.hedges and grpc.client.call.retry_delay, and counts a call that
// was given up on in grpcretry.calls.given_up. A call that succeeds at once records
// nothing.
//
// No payloads, metadata, URLs or error text are recorded.
package otelretry

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/grpcretry/grpcretry"
)

const scopeName = "github.com/grpcretry/grpcretry/otelretry"

// Option is a setting for [New].
type Option func(*config)

type config struct {
	meterProvider metric.MeterProvider
}

// WithMeterProvider sets where metrics go. The default is the global provider,
// which may be installed before or after [New].
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(c *config) { c.meterProvider = provider }
}

// New returns an option for grpcretry's interceptors, its HTTP transport or
// [grpcretry.Do]. Make it once and share it. Like any observer it adds up, so a call
// that is given it in two scopes is recorded twice.
//
// It fails if an option or the provider is nil, or if the provider refuses an
// instrument.
func New(opts ...Option) (grpcretry.Option, error) {
	c := config{meterProvider: otel.GetMeterProvider()}
	for _, opt := range opts {
		if opt == nil {
			return nil, errors.New("otelretry: invalid option nil: want an Option made by this package")
		}
		opt(&c)
	}
	if isNil(c.meterProvider) {
		return nil, errors.New("otelretry: invalid option WithMeterProvider(nil): want a provider")
	}
	m, err := newMetrics(c.meterProvider.Meter(scopeName))
	if err != nil {
		return nil, fmt.Errorf("otelretry: creating instruments: %w", err)
	}
	return grpcretry.WithObserver(func(ctx context.Context, e grpcretry.Event) {
		if e.Kind == grpcretry.EventEnd {
			m.recordEnd(ctx, e)
		} else {
			m.count(ctx, e)
			addSpanEvent(ctx, e)
		}
	}), nil
}

// isNil also catches an unset pointer to the SDK's provider, which panics when used.
func isNil(provider metric.MeterProvider) bool {
	v := reflect.ValueOf(provider)
	return provider == nil || v.Kind() == reflect.Pointer && v.IsNil()
}
