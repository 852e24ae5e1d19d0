package grpcretry

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/serviceconfig"
)

// ParseServiceConfig turns a gRPC service config into an Option. It reads
// retryPolicy, hedgingPolicy, timeout (over the whole call) and retryThrottling,
// and passes over the fields that are grpc's business.
//
// As in gRPC, a method takes the one entry that names it, else its service, else
// the default. If that has no policy, the method is not retried, whatever the
// interceptor's other options say. An entry ranks as [ForMethod] of its name
// would, and a field that it lacks keeps the interceptor's value.
//
// retryThrottling sizes the budget, so that retries stop after about as many failed
// calls as they would in gRPC.
//
// The input is UTF-8 JSON of at most 1 MiB. A mistake gets an error with its path.
func ParseServiceConfig(json []byte) (Option, error) {
	config, err := serviceconfig.Parse(json)
	if err != nil {
		return nil, fmt.Errorf("grpcretry: service config: %w", err)
	}
	if _, ok := config.Methods[""]; !ok {
		config.Methods[""] = serviceconfig.Method{}
	}

	rules := make([]rule, 0, 2*len(config.Methods)+1)
	for name, entry := range config.Methods {
		r := rule{name: name, only: func(method string) bool { return entryFor(config, method) == name }}
		if entry.Timeout != nil {
			r.set = func(p *policy) { p.callTimeout = *entry.Timeout }
			rules = append(rules, r)
		}
		if from := entry.Policy; from != nil && (len(from.Codes) > 0 || from.HedgingDelay != nil) {
			r.set = adopt(from)
		} else {
			r.set, r.overriding = disable, name == ""
		}
		rules = append(rules, r)
	}
	if t := config.Throttling; t != nil {
		rules = append(rules, budgetRule(decision.Terms{Ratio: t.TokenRatio, Reserve: math.Ceil(t.MaxTokens / 3), AsGRPC: true}))
	}
	return newOption(rules...), nil
}

func entryFor(config *serviceconfig.Config, method string) string {
	for _, name := range []string{method, method[:strings.LastIndexByte(method, '/')+1]} {
		if _, ok := config.Methods[name]; ok {
			return name
		}
	}
	return ""
}

func adopt(from *serviceconfig.Policy) func(*policy) {
	return func(p *policy) {
		p.retryCodes, p.classifier = from.Codes, nil
		assign(&p.MaxAttempts, from.MaxAttempts)
		assign(&p.Backoff.Initial, from.InitialBackoff)
		assign(&p.Backoff.Max, from.MaxBackoff)
		assign(&p.Backoff.Multiplier, from.Multiplier)
		assign(&p.attemptTimeout, from.AttemptTimeout)
		if from.HedgingDelay != nil {
			// To gRPC no delay means at once, and so does a non-fatal failure.
			p.hedging, p.Backoff.Initial = &hedging{delay: max(*from.HedgingDelay, time.Nanosecond)}, 0
		}
	}
}

func assign[T any](to, from *T) {
	if from != nil {
		*to = *from
	}
}
