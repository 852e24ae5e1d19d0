package grpcretry

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// A policy is every setting for one call. It never changes once resolved.
type policy struct {
	decision.Policy
	err error // the first invalid option that applies

	retryCodes []codes.Code
	classifier func(Attempt) Class // replaces retryCodes, if not nil

	callTimeout          time.Duration
	attemptTimeout       time.Duration
	firstResponseTimeout time.Duration

	replayLimit int
	resume      *resumeFunc
	hedging     *hedging

	observers []func(context.Context, Event)
	loggers   []logSink
	logLimit  *logLimit // of the Retrier, or of the package's Do. It outlasts a logger made for one call.
}

var defaultPolicy = policy{
	Policy: decision.Policy{
		MaxAttempts:   3,
		Backoff:       decision.Backoff{Initial: 100 * time.Millisecond, Max: 5 * time.Second, Multiplier: 2, Jitter: 0.2},
		MaxPushback:   time.Minute,
		ReconnectWait: 7 * time.Second,
		Budget:        decision.DefaultTerms,
	},
	retryCodes:  defaultRetryCodes,
	replayLimit: 256 << 10,
	logLimit:    new(logLimit),
}

func (p *policy) isObserved() bool { return len(p.observers)+len(p.loggers) > 0 }

func (p *policy) disabled() bool { return p.MaxAttempts == decision.Disabled }

// mayRepeat reports whether a server may run the call more than once.
func (p *policy) mayRepeat() bool { return !p.disabled() && !p.AtMostOnce }

func (p *policy) classify(a Attempt) Class {
	if isTransportFailure(a) {
		a.Err = transportError{&withStatusError{a.Err, statusOf(a.Err)}}
	}
	if p.classifier != nil {
		return p.classifier(a)
	}
	return classify(a.Err, p.retryCodes)
}
