package grpcretry

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/grpcretry/grpcretry/internal/decision"
	"github.com/grpcretry/grpcretry/internal/message"
)

// WithHedging starts another attempt of a unary call each time delay passes with
// no answer. Use it only for calls that are safe to run twice. The first success
// or terminal error decides the call and cancels the rest.
//
// Hedges and retries share the attempt limit. A connection sends hedges for about 10% of
// its hedged calls, and none while the budget is refusing the method's retries. A call
// whose reply is not a google.golang.org/protobuf message is retried without hedging.
//
// Zero, the default, turns hedging off. It overrides an earlier [WithAdaptiveHedging],
// and a later one overrides it.
func WithHedging(delay time.Duration) Option {
	return duration("WithHedging", delay, hedgeBy(hedging{delay: delay}))
}

// WithAdaptiveHedging is [WithHedging] with a delay that follows a quantile, such
// as 0.95, of the method's last 512 successes on the connection. It sends no
// hedge until it has enough of them: 40 for 0.95. Zero turns hedging off.
func WithAdaptiveHedging(quantile float64) Option {
	if !within(quantile, 0, 1) || quantile == 1 {
		return invalid("WithAdaptiveHedging(%v): want 0 <= quantile < 1", quantile)
	}
	return setting(hedgeBy(hedging{quantile: quantile}))
}

type hedging struct {
	delay    time.Duration
	quantile float64
}

func hedgeBy(h hedging) func(*policy) {
	if h == (hedging{}) {
		return func(p *policy) { p.hedging = nil }
	}
	return func(p *policy) { p.hedging = &h }
}

// hedge runs the call's next attempt with its hedges, and returns the one that decides.
func (u *unaryCall) hedge(first unaryAttempt, reply any) (unaryAttempt, *failure) {
	if !u.policy.mayRepeat() || message.Reflect(reply) == nil {
		return first, u.try(u.ctx, first, u.state.Attempts, reply)
	}
	if !u.history.eventful { // once per call
		u.target.CountHedgedCall()
	}
	delay := u.policy.hedging.delay
	var recent *latencyWindow
	if q := u.policy.hedging.quantile; q > 0 {
		recent = u.connection.latencies.Get(u.method, func() *latencyWindow { return new(latencyWindow) })
		delay = recent.quantile(q)
	}

	decider := outcome{attempt: first}
	if delay > 0 && u.state.HasAttemptsLeft(&u.policy.Policy) {
		decider = u.race(first, reply.(proto.Message), delay)
	} else {
		decider.failure = u.try(u.ctx, first, u.state.Attempts, reply)
	}
	if recent != nil && decider.failure == nil {
		// Timed from the first start, even if a hedge won: the winner's own time
		// would hide every slow attempt and drag the quantile down.
		recent.add(time.Since(u.started))
	}
	return decider.attempt, decider.failure
}

// An outcome is how one attempt of a race ended.
type outcome struct {
	attempt  unaryAttempt
	failure  *failure
	reply    proto.Message
	panicked any
}

// A race is an attempt and its hedges. The first runs on the caller's goroutine
// and decodes into the caller's reply, so a call that is answered in time starts
// no goroutine and copies nothing.
type race struct {
	unaryCall // a copy, which the hedging goroutine may change while the first attempt runs
	replyType protoreflect.MessageType
	delay     time.Duration

	ended   chan outcome
	running int
	decider outcome
	over    sync.WaitGroup
}

func (u *unaryCall) race(first unaryAttempt, reply proto.Message, delay time.Duration) (result outcome) {
	ctx, cancel := context.WithCancel(u.ctx)
	defer cancel()
	r := &race{unaryCall: *u, replyType: reply.ProtoReflect().Type(), delay: delay, ended: make(chan outcome), running: 1}
	r.over.Add(1)
	timer := time.AfterFunc(delay, func() {
		defer r.over.Done()
		r.hedgeUntilDecided(ctx)
		cancel()
		r.awaitLosers()
	})
	// Deferred, so that a panic below does not leave the hedges running.
	defer func() {
		if timer.Stop() {
			return
		}
		r.ended <- result
		r.over.Wait()
		u.call = r.call
		result = r.decider
		if result.panicked != nil {
			panic(result.panicked)
		}
		if result.failure == nil && result.attempt.capture != first.capture {
			message.Move(reply, result.reply)
		}
	}()
	result = outcome{attempt: first, reply: reply}
	result.failure = u.try(ctx, first, u.state.Attempts, reply)
	return result
}

// hedgeUntilDecided starts hedges until an attempt decides the call. A retryable
// failure decides only if it is the last to end.
func (r *race) hedgeUntilDecided(ctx context.Context) {
	defer catchPanic(func(value any) { r.decider.panicked = value })
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
			if r.startHedge(ctx) {
				timer.Reset(r.delay)
			}
		case r.decider = <-r.ended:
			r.running--
			f := r.decider.failure
			if f == nil || r.running == 0 {
				return
			}
			r.examine(f, time.Now())
			if !f.Retryable {
				return
			}
			f.OthersRunning = true
			if v := r.decide(f); v.Action == decision.Stop {
				timer.Stop()
			} else if v.Cause == decision.ByPushback {
				timer.Reset(v.Wait)
			}
		}
	}
}

// awaitLosers waits because even a cancelled attempt may still be reading the request.
func (r *race) awaitLosers() {
	for range r.running {
		if loser := <-r.ended; loser.panicked != nil {
			r.decider.panicked = loser.panicked
		}
	}
}

func (r *race) startHedge(ctx context.Context) bool {
	if r.interruption(time.Now()) != nil || !r.target.Hedge(r.method, &r.policy.Policy, &r.state) {
		return false
	}
	r.state.Attempts++
	r.history.hedges++
	r.history.eventful = true
	number := r.state.Attempts
	r.emit(Event{Kind: EventHedge, Attempt: Attempt{Number: number}, Delay: r.delay})

	r.running++
	go func() {
		result := outcome{attempt: newUnaryAttempt(), reply: r.replyType.New().Interface()}
		defer func() { r.ended <- result }()
		result.panicked = errPanicked // stands if the goroutine exits, as in a failed test
		defer catchPanic(func(value any) { result.panicked = value })
		result.failure = r.try(ctx, result.attempt, number, result.reply)
		result.panicked = nil
	}()
	return true
}
