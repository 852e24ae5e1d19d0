package otelretry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/grpcretry/grpcretry"
)

func addSpanEvent(ctx context.Context, e grpcretry.Event) {
	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() {
		return
	}
	// The span may cover many calls, so each event says whose it is.
	attrs := append(whyLabels(e), methodLabel(e), targetLabel(e))
	if isAboutReplica(e) {
		attrs = append(attrs, attribute.String("grpcretry.replica", e.Replica))
	} else {
		attrs = append(attrs, attribute.Int("grpcretry.attempt", e.Attempt.Number), attribute.Float64("grpcretry.delay", e.Delay.Seconds()))
	}
	span.AddEvent("grpcretry."+e.Kind.String(), trace.WithAttributes(attrs...))
}
