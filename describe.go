package grpcretry

import (
	"fmt"
	"math"
	"strings"
	"time"

	"google.golang.org/grpc/status"
)

// Describe returns the settings of a method, such as "/pkg.Service/Method", on one
// line. The empty name gives those of Do and Transport. The text is for people, and
// may change.
func (r *Retrier) Describe(method string) string {
	if method != "" && !strings.HasPrefix(method, "/") {
		method = "/" + method // as metrics and service configs spell it
	}
	p := r.policyFor(method)
	if p.err != nil {
		return status.Convert(p.err).Message()
	}

	var parts []string
	add := func(applies bool, format string, args ...any) {
		if applies {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	addTime := func(name string, d time.Duration) { add(d > 0, "%s %v", name, d) }

	add(p.disabled(), "retries disabled")
	add(p.AtMostOnce, "at most once")
	if !p.disabled() {
		b := p.Backoff
		add(p.MaxAttempts == math.MaxInt, "unlimited attempts")
		add(p.MaxAttempts < math.MaxInt, "max attempts %d", p.MaxAttempts)
		add(p.classifier != nil, "own classifier")
		add(p.classifier == nil, "retries %v", p.retryCodes)
		add(true, "backoff %v to %v (times %v, jitter %v)", b.Initial, b.Max, b.Multiplier, b.Jitter)
		add(true, "max pushback %v", p.MaxPushback)
		add(p.NoBudget, "no budget")
		add(!p.NoBudget, "budget ratio %v reserve %v", p.Budget.Ratio, p.Budget.Reserve)
		addTime("reconnect wait", p.ReconnectWait)
		addTime("startup wait", p.StartupWait)
		add(true, "replay limit %d B", p.replayLimit)
	}
	add(p.resume != nil && p.mayRepeat(), "resumes streams")
	if h := p.hedging; h != nil && p.mayRepeat() {
		addTime("hedges after", h.delay)
		add(h.quantile > 0, "hedges at quantile %v", h.quantile)
	}
	addTime("call timeout", p.callTimeout)
	addTime("attempt timeout", p.attemptTimeout)
	addTime("first response timeout", p.firstResponseTimeout)
	return strings.Join(parts, ", ")
}
