package otelretry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"

	"github.com/grpcretry/grpcretry"
)

// Bucket boundaries, from gRFC A96 and A66. Importing grpc-go's copy of the
// second would link its whole plugin into every program.
var (
	countBounds   = []float64{1, 2, 3, 4, 5}
	latencyBounds = []float64{
		0, 0.00001, 0.00005, 0.0001, 0.0003, 0.0006, 0.0008,
		0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.008,
		0.01, 0.013, 0.016, 0.02, 0.025, 0.03, 0.04, 0.05, 0.065, 0.08,
		0.1, 0.13, 0.16, 0.2, 0.25, 0.3, 0.4, 0.5, 0.65, 0.8,
		1, 2, 5, 10, 20, 50, 100,
	}
)

var liveCounters = []struct {
	kind                    grpcretry.EventKind
	name, unit, description string
}{
	{grpcretry.EventRetry, "grpcretry.retries", "{retry}", "Failed attempts that are to be retried."},
	{grpcretry.EventResume, "grpcretry.resumptions", "{resumption}", "Failures of committed streams that are to be reopened."},
	{grpcretry.EventHedge, "grpcretry.hedges", "{hedge}", "Hedges started."},
	{grpcretry.EventAvoid, "grpcretry.replicas.avoided", "{replica}", "Times that the steer balancer began to avoid a replica."},
	{grpcretry.EventRestore, "grpcretry.replicas.restored", "{replica}", "Times that the steer balancer took a replica back."},
}

type metrics struct {
	retries, hedges metric.Int64Histogram
	retryDelay      metric.Float64Histogram
	givenUp         metric.Int64Counter
	live            map[grpcretry.EventKind]metric.Int64Counter

	hosts hostLabels
}

func newMetrics(meter metric.Meter) (*metrics, error) {
	m := &metrics{live: map[grpcretry.EventKind]metric.Int64Counter{}, hosts: hostLabels{named: map[string]bool{}}}
	errs := make([]error, 4+len(liveCounters))
	m.retries, errs[0] = meter.Int64Histogram("grpc.client.call.retries",
		metric.WithDescription("Retries and resumptions of a call that had any."),
		metric.WithUnit("{retry}"), metric.WithExplicitBucketBoundaries(countBounds...))
	m.hedges, errs[1] = meter.Int64Histogram("grpc.client.call.hedges",
		metric.WithDescription("Hedges of a call that had any."),
		metric.WithUnit("{hedge}"), metric.WithExplicitBucketBoundaries(countBounds...))
	m.retryDelay, errs[2] = meter.Float64Histogram("grpc.client.call.retry_delay",
		metric.WithDescription("Time that a call spent waiting with no attempt running."),
		metric.WithUnit("s"), metric.WithExplicitBucketBoundaries(latencyBounds...))
	m.givenUp, errs[3] = meter.Int64Counter("grpcretry.calls.given_up",
		metric.WithDescription("Calls that ended because a retryable failure was not retried."),
		metric.WithUnit("{call}"))
	for i, c := range liveCounters {
		m.live[c.kind], errs[4+i] = meter.Int64Counter(c.name, metric.WithDescription(c.description), metric.WithUnit(c.unit))
	}
	return m, errors.Join(errs...)
}

// count takes any event but EventEnd.
func (m *metrics) count(ctx context.Context, e grpcretry.Event) {
	counter, known := m.live[e.Kind]
	if !known { // to this module, which may be older than grpcretry
		return
	}
	labels := append(boundCodes(whyLabels(e)), m.hosts.boundedTarget(e))
	if !isAboutReplica(e) { // which call noticed is chance
		labels = append(labels, methodLabel(e))
	}
	counter.Add(ctx, 1, metric.WithAttributes(labels...))
}

func (m *metrics) recordEnd(ctx context.Context, e grpcretry.Event) {
	method, target := methodLabel(e), m.hosts.boundedTarget(e)
	labels := metric.WithAttributes(method, target)
	if retries := e.Attempts - 1 - e.Hedges; retries > 0 {
		m.retries.Record(ctx, int64(retries), labels)
	}
	if e.Hedges > 0 {
		m.hedges.Record(ctx, int64(e.Hedges), labels)
	}
	// A call can wait without a second attempt: for a reconnect, or until it is cancelled.
	if e.Attempts > 1 || e.Waited > 0 {
		m.retryDelay.Record(ctx, e.Waited.Seconds(), labels)
	}
	if e.Reason != nil {
		m.givenUp.Add(ctx, 1, metric.WithAttributes(method, target, reasonLabel(e.Reason)))
	}
}
