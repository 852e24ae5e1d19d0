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
// and ignores the other fields, such as those for load balancing.
//
// As in gRPC, a method uses the entry that names it, or else the entry for its
// service, or else the default entry. If there is none, or that entry has no
// policy, the method is not retried, even if the interceptor has [WithMaxAttempts].
// An entry has the same precedence as [ForMethod] with the same name. A field
// that the entry leaves out keeps the interceptor's value.
//
// retryThrottling sizes the budget, so that retries stop after about as many failed
// calls as they would in gRPC.
//
// The input must be UTF-8 JSON of at most 1 MiB. If it has a mistake, the error
// gives the JSON path of the mistake.
func ParseServiceConfig(json []byte) (Option, error) {
	config, err := serviceconfig.Parse(json)
	if err != nil {
		return nil, fmt.Errorf("grpcretry: service config: %w", err)
	}
	// An empty default entry turns retries off for the methods that are not named.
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
			r.set = disable
			r.overriding = name == "" // so that a later interceptor option does not undo it
		}
		rules = append(rules, r)
	}
	if t := config.Throttling; t != nil {
		rules = append(rules, budgetRule(decision.Terms{Ratio: t.TokenRatio, Reserve: math.Ceil(t.MaxTokens / 3), AsGRPC: true}))
	}
	return newOption(rules...), nil
}

// entryFor returns the name of the one entry that applies to the method.
func entryFor(config *serviceconfig.Config, method string) string {
	service := method[:strings.LastIndexByte(method, '/')+1]
	for _, name := range []string{method, service} {
		if _, ok := config.Methods[name]; ok {
			return name
		}
	}
	return ""
}

// adopt returns a function that copies an entry's settings into a policy.
func adopt(from *serviceconfig.Policy) func(*policy) {
	return func(p *policy) {
		p.retryCodes = from.Codes
		p.classifier = nil
		assign(&p.MaxAttempts, from.MaxAttempts)
		assign(&p.Backoff.Initial, from.InitialBackoff)
		assign(&p.Backoff.Max, from.MaxBackoff)
		assign(&p.Backoff.Multiplier, from.Multiplier)
		assign(&p.attemptTimeout, from.AttemptTimeout)
		if from.HedgingDelay != nil {
			// In gRPC, a delay of zero sends every hedge at once, and a non-fatal
			// failure is followed by the next attempt without a backoff.
			p.hedging = &hedging{delay: max(*from.HedgingDelay, time.Nanosecond)}
			p.Backoff.Initial = 0
		}
	}
}

// assign copies a value if the config gave one.
func assign[T any](to, from *T) {
	if from != nil {
		*to = *from
	}
}
