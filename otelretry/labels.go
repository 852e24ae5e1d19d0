package otelretry

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"unicode/utf8"

	"go.opentelemetry.io/otel/attribute"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
)

// other stands for every value that could make a label unbounded.
const other = "other"

const (
	targetKey     attribute.Key = "grpc.target"
	statusKey     attribute.Key = "grpc.status"
	httpStatusKey attribute.Key = "http.response.status_code"
)

// methodLabel trusts only generated code and the standard HTTP methods: a proxy's
// callers choose its method names.
func methodLabel(e grpcretry.Event) attribute.KeyValue {
	method := other
	if e.StaticMethod {
		method = strings.TrimPrefix(e.Attempt.Method, "/")
	}
	return attribute.String("grpc.method", method)
}

// targetLabel sets Do apart with "none", which no canonical target can be.
func targetLabel(e grpcretry.Event) attribute.KeyValue {
	return targetKey.String(cmp.Or(e.Target, "none"))
}

const (
	maxHosts      = 100
	maxHostLength = 253 + len(":65535")
)

// hostLabels are the HTTP hosts that have series of their own. A program chooses
// its connections, but its input may choose its hosts. None is ever forgotten,
// because an exporter keeps a series for good.
type hostLabels struct {
	mu    sync.Mutex
	named map[string]bool
}

// boundedTarget is targetLabel for metrics.
func (h *hostLabels) boundedTarget(e grpcretry.Event) attribute.KeyValue {
	isHTTP := e.Target != "" && !strings.Contains(e.Attempt.Method, "/")
	if isHTTP && !h.admit(e.Target) {
		return targetKey.String(other)
	}
	return targetLabel(e)
}

func (h *hostLabels) admit(host string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.named) < maxHosts && len(host) <= maxHostLength && utf8.ValidString(host) {
		h.named[strings.Clone(host)] = true // the original may be part of a URL
	}
	return h.named[host]
}

func isAboutReplica(e grpcretry.Event) bool {
	return e.Kind == grpcretry.EventAvoid || e.Kind == grpcretry.EventRestore
}

type statusError interface {
	error
	GRPCStatus() *status.Status
}

// whyLabels says what led to an event. Of an error it gives only codes: the text may
// quote the request or a URL with a secret in it, and a server can make it any bytes.
func whyLabels(e grpcretry.Event) (labels []attribute.KeyValue) {
	if e.Cause != grpcretry.CauseNone {
		labels = append(labels, attribute.String("grpcretry.cause", e.Cause.String()))
	}
	if e.Symptom != "" {
		labels = append(labels, attribute.String("grpcretry.symptom", e.Symptom))
	}
	if carrier, ok := errors.AsType[statusError](e.Attempt.Err); ok {
		// Spelt as in grpc-go's own label: UNAVAILABLE, not Unavailable.
		labels = append(labels, statusKey.String(code.Code(carrier.GRPCStatus().Code()).String()))
	}
	if upstream, _ := errors.AsType[*grpcretry.UpstreamError](e.Attempt.Err); upstream != nil {
		labels = append(labels, httpStatusKey.Int(upstream.Code))
	}
	return labels
}

// boundCodes replaces the codes that no standard has, since a server can send any number.
func boundCodes(labels []attribute.KeyValue) []attribute.KeyValue {
	for i, label := range labels {
		if _, defined := code.Code_value[label.Value.AsString()]; label.Key == statusKey && !defined {
			labels[i] = statusKey.String(other)
		}
		if n := label.Value.AsInt64(); label.Key == httpStatusKey && (n < 100 || n > 599) {
			labels[i] = httpStatusKey.Int(0)
		}
	}
	return labels
}

var reasons = []struct {
	err  error
	name string
}{
	{grpcretry.ErrMaxAttempts, "max_attempts"},
	{grpcretry.ErrBudgetExhausted, "budget_exhausted"},
	{grpcretry.ErrDeadlineTooNear, "deadline_too_near"},
	{grpcretry.ErrPushback, "pushback"},
	{grpcretry.ErrAlreadyRetried, "already_retried"},
	{grpcretry.ErrMaybeSent, "maybe_sent"},
	{grpcretry.ErrConnClosed, "conn_closed"},
	{grpcretry.ErrDisabled, "disabled"},
	{grpcretry.ErrCommitted, "committed"},
	{context.Canceled, "canceled"},
	{context.DeadlineExceeded, "deadline_exceeded"},
}

func reasonLabel(reason error) attribute.KeyValue {
	const key attribute.Key = "grpcretry.reason"
	for _, r := range reasons {
		if errors.Is(reason, r.err) {
			return key.String(r.name)
		}
	}
	return key.String(other)
}
