package grpcretry

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/grpcretry/grpcretry/internal/decision"
)

// innerCalls is the context of a handler or of an attempt of Do. It hears how the
// calls made on it went, and so whether the whole may be tried again. The error alone
// cannot say: it may be flattened to text, or come from a later step.
type innerCalls struct {
	context.Context

	mu   sync.Mutex
	seen *innerSummary // nil until there is something to tell
}

type innerSummary struct {
	ranAtMostOnceCall bool
	serverSaidStop    bool            // for a reason of its own
	gaveUp            bool            // after the retries that were due
	notBefore         time.Time       // the end of a delay that a call could not wait out
	delays            []time.Duration // that failures carried, to know them if they are passed on
}

// maxDelays bounds the memory of a handler that lives for days.
const maxDelays = 64

type innerCallsKey struct{}

func (in *innerCalls) Value(key any) any {
	if key == (innerCallsKey{}) {
		return in
	}
	return in.Context.Value(key)
}

// enclosing returns the innermost handler or Do around ctx, or nil.
func enclosing(ctx context.Context) *innerCalls {
	in, _ := ctx.Value(innerCallsKey{}).(*innerCalls)
	return in
}

// note tells in, which may be nil, and all that enclose it.
func (in *innerCalls) note(change func(*innerSummary)) {
	for ; in != nil; in = enclosing(in.Context) {
		in.mu.Lock()
		if in.seen == nil {
			in.seen = new(innerSummary)
		}
		change(in.seen)
		in.mu.Unlock()
	}
}

func (in *innerCalls) summary() innerSummary {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.seen == nil {
		return innerSummary{}
	}
	return *in.seen // delays is only appended to, so the copy may share it
}

func (in *innerCalls) noteAtMostOnceCall() {
	in.note(func(s *innerSummary) { s.ranAtMostOnceCall = true })
}

// noteDelays records any delay that a call's last failure asked for.
func (in *innerCalls) noteDelays(a Attempt) {
	if in == nil {
		return
	}
	for _, source := range []Attempt{{Err: a.Err}, {Trailer: a.Trailer}} {
		if asked := pushbackOf(source); asked.Kind == decision.AtLeast || asked.Kind == decision.Exactly {
			in.note(func(s *innerSummary) { s.delays = append(s.delays[max(0, len(s.delays)-maxDelays):], asked.Delay) })
		}
	}
}

// noteGivingUp records a call that ended on a retryable failure.
func (in *innerCalls) noteGivingUp(c *decision.Call, f *failure, v decision.Verdict) {
	if errors.Is(v.Reason, context.Canceled) || errors.Is(v.Reason, ErrConnClosed) {
		return // the program's own doing, as when it shuts down
	}
	leftToCaller := c.Attempts == 1 && (errors.Is(v.Reason, ErrDisabled) || errors.Is(v.Reason, ErrCommitted))
	in.note(func(s *innerSummary) {
		switch {
		case c.ServerSaidStop:
			s.serverSaidStop = true
		case c.AlreadyRetried || !leftToCaller && v.Cause != decision.ByPushback:
			s.gaveUp = true
		case c.NotBefore.After(s.notBefore):
			s.notBefore = c.NotBefore
		}
	})
}
