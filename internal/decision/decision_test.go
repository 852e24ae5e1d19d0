package decision

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	ms  = time.Millisecond
	sec = time.Second
)

var t0 = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func defaults() Policy {
	return Policy{
		MaxAttempts:   3,
		Backoff:       Backoff{Initial: 100 * ms, Max: 5 * sec, Multiplier: 2},
		MaxPushback:   time.Minute,
		ReconnectWait: 7 * sec,
		Budget:        &Terms{Ratio: 0.1, Reserve: 100},
	}
}

// inputs begin as a first retryable failure, at t0, under the defaults.
type inputs struct {
	Policy
	Call
	Failure
	outage *Outage
}

func emptyBudget(in *inputs) { in.Budget = &Terms{} }

func TestDecide(t *testing.T) {
	down := func(since time.Duration) *Outage { return &Outage{Start: t0.Add(-since)} }
	proxied := func(since time.Duration) *Outage {
		return &Outage{Start: t0.Add(-since), Proxied: true, confirmed: true}
	}
	backoff := Verdict{Action: Retry, Wait: 100 * ms, Cause: ByBackoff}
	asked := func(d time.Duration) Verdict { return Verdict{Action: Retry, Wait: d, Cause: ByPushback} }
	hold := func(d time.Duration, cause Cause) Verdict { return Verdict{Action: Hold, Wait: d, Cause: cause} }

	for name, c := range map[string]struct {
		change func(*inputs)
		want   Verdict
	}{
		"retryable":             {func(*inputs) {}, backoff},
		"terminal":              {func(in *inputs) { in.Retryable = false }, stop(nil)},
		"interrupted":           {func(in *inputs) { in.Interrupted = context.Canceled }, stop(context.Canceled)},
		"disabled":              {func(in *inputs) { in.MaxAttempts, in.outage = Disabled, down(0) }, stop(ErrDisabled)},
		"committed":             {func(in *inputs) { in.Committed = true }, stop(ErrCommitted)},
		"at most once":          {func(in *inputs) { in.AtMostOnce = true }, stop(ErrMaybeSent)},
		"at most once, unsent":  {func(in *inputs) { in.AtMostOnce, in.Unsent = true, true }, backoff},
		"at most once, proxied": {func(in *inputs) { in.AtMostOnce, in.outage = true, proxied(0) }, stop(ErrMaybeSent)},
		"unrepeatable":          {func(in *inputs) { in.Unrepeatable = true }, stop(ErrMaybeSent)},
		"last attempt":          {func(in *inputs) { in.Attempts = 3 }, stop(ErrMaxAttempts)},
		"deadline too near":     {func(in *inputs) { in.Deadline = t0.Add(100 * ms) }, Verdict{Reason: ErrDeadlineTooNear, Cause: ByBackoff}},
		"empty budget":          {emptyBudget, stop(ErrBudgetExhausted)},
		"no budget":             {func(in *inputs) { in.Budget = nil }, backoff},
		"beside other hedges":   {func(in *inputs) { emptyBudget(in); in.OthersRunning = true }, Verdict{Action: Retry, Cause: ByBackoff}},

		"told to stop":          {func(in *inputs) { in.Pushback.Kind = DoNotRetry }, stop(ErrPushback)},
		"exact delay":           {func(in *inputs) { in.Pushback = Pushback{Exactly, ms} }, asked(ms)},
		"least wait, short":     {func(in *inputs) { in.Pushback = Pushback{AtLeast, ms} }, backoff},
		"least wait, long":      {func(in *inputs) { in.Pushback = Pushback{AtLeast, sec} }, asked(sec)},
		"an earlier hedge's":    {func(in *inputs) { in.NotBefore, in.Pushback = t0.Add(sec), Pushback{Exactly, ms} }, asked(sec)},
		"delay too long":        {func(in *inputs) { in.Pushback = Pushback{Exactly, time.Hour} }, Verdict{Reason: ErrPushback, Cause: ByPushback}},
		"delay passes deadline": {func(in *inputs) { in.Pushback, in.Deadline = Pushback{AtLeast, sec}, t0.Add(sec) }, Verdict{Reason: ErrDeadlineTooNear, Cause: ByPushback}},

		"connection down":       {func(in *inputs) { emptyBudget(in); in.Attempts, in.outage = 3, down(2*sec) }, hold(5*sec, ByConnection)},
		"down, window over":     {func(in *inputs) { in.outage = down(7 * sec) }, backoff},
		"down, call has waited": {func(in *inputs) { in.held, in.outage = 6*sec, down(0) }, hold(sec, ByConnection)},
		"down, dial hung":       {func(in *inputs) { in.Started, in.outage = t0.Add(-4*sec), down(0) }, hold(3*sec, ByConnection)},
		"down, hedges running":  {func(in *inputs) { in.OthersRunning, in.outage = true, down(0) }, Verdict{Action: Retry, Cause: ByBackoff}},
		"down, told to stop":    {func(in *inputs) { in.ServerSaidStop, in.outage = true, down(0) }, stop(ErrPushback)},
		"down, told to wait":    {func(in *inputs) { in.NotBefore, in.outage = t0.Add(sec), down(0) }, asked(sec)},
		"down at start-up":      {func(in *inputs) { in.StartupWait, in.outage = time.Minute, &Outage{Start: t0, Startup: true} }, hold(time.Minute, ByConnection)},

		"no backend, attempts to spare": {func(in *inputs) { in.outage = proxied(0) }, backoff},
		"no backend, last attempt":      {func(in *inputs) { in.Attempts, in.Deadline, in.outage = 2, t0.Add(5*sec), proxied(0) }, hold(4*sec, ByProxy)},
		"no backend, refused":           {func(in *inputs) { emptyBudget(in); in.outage = proxied(sec) }, hold(6*sec, ByProxy)},
		"no backend, unconfirmed":       {func(in *inputs) { in.MaxAttempts, in.outage = 2, &Outage{Start: t0, Proxied: true} }, backoff},
		"no backend, yet again":         {func(in *inputs) { emptyBudget(in); in.outage = proxied(0); in.outage.Repeats = 2 }, stop(ErrBudgetExhausted)},
		"again, but not alone":          {func(in *inputs) { emptyBudget(in); in.outage = proxied(0); in.outage.Repeats, in.outage.Waiting = 2, 1 }, hold(7*sec, ByProxy)},
		"no backend, window over":       {func(in *inputs) { emptyBudget(in); in.outage = proxied(7 * sec) }, stop(ErrBudgetExhausted)},
		"no backend, limit holds":       {func(in *inputs) { in.Attempts, in.outage = 3, proxied(0) }, stop(ErrMaxAttempts)},
	} {
		t.Run(name, func(t *testing.T) {
			in := inputs{Policy: defaults(), Call: Call{Attempts: 1}, Failure: Failure{Started: t0, Ended: t0, Retryable: true}}
			c.change(&in)
			got, _ := Decide(&in.Policy, in.Call, &in.Failure, Target{Budget: new(Budget), Outage: in.outage}, t0)
			assert.Equal(t, c.want, got)
		})
	}
}

func TestAfterAHold(t *testing.T) {
	for name, c := range map[string]struct {
		proxied, over bool
		want          Verdict
	}{
		"the connection is back":    {false, true, Verdict{Action: Resend, Cause: ByConnection}},
		"it is not":                 {false, false, Verdict{Action: Resend, Cause: ByConnection}},
		"another call gets through": {true, true, Verdict{Action: Retry, Cause: ByBackoff}},
		"none does":                 {true, false, stop(ErrBudgetExhausted)},
	} {
		t.Run(name, func(t *testing.T) {
			p, f := defaults(), Failure{Started: t0, Ended: t0, Retryable: true}
			p.Budget = &Terms{}
			target := Target{Budget: new(Budget), Outage: &Outage{Start: t0, Proxied: c.proxied, confirmed: true, Waiting: 1}}
			v, call := Decide(&p, Call{Attempts: 1}, &f, target, t0)
			require.Equal(t, Hold, v.Action)
			target.Outage.Over = c.over
			v, call = Decide(&p, call, &f, target, t0.Add(3*sec))
			assert.Equal(t, c.want, v)
			assert.Equal(t, 3*sec, call.held)
		})
	}
}

// A timeline plays whole calls, which take no time, against one budget.
type timeline struct {
	policy Policy
	target Target
	now    time.Time
}

func newTimeline() *timeline {
	return &timeline{policy: defaults(), target: Target{Budget: new(Budget)}, now: t0}
}

// call fails so many attempts and then succeeds, if it is let. It returns its attempts.
func (l *timeline) call(failures int) int {
	c := Call{Attempts: 1}
	for ; c.Attempts <= failures; c.Attempts++ {
		var v Verdict
		if v, c = Decide(&l.policy, c, &Failure{Ended: l.now, Retryable: true}, l.target, l.now); v.Action == Stop {
			return c.Attempts
		}
	}
	if l.target.Successes++; c.Admitted() {
		Refund(&l.policy, &c, l.target, l.now)
	}
	return c.Attempts
}

// admitted counts the failing calls that get their retries.
func (l *timeline) admitted() (n int) {
	for l.call(math.MaxInt) > 1 {
		n++
	}
	return n
}

func (l *timeline) succeed(perSecond int, d time.Duration) {
	l.target.Successes += int64(perSecond) * int64(d/sec)
	l.now = l.now.Add(d)
}

func TestBudgetTimelines(t *testing.T) {
	for name, c := range map[string]struct {
		before func(*timeline)
		want   int
	}{
		"new":                          {func(*timeline) {}, 50},
		"saved calls cost nothing":     {func(l *timeline) { l.call(2); l.call(2); l.succeed(0, 10*sec) }, 50},
		"lost calls cost two":          {func(l *timeline) { l.call(3); l.call(3) }, 48},
		"quiet after a loss":           {func(l *timeline) { l.call(3); l.succeed(1, 3*sec) }, 3},
		"quiet after four":             {func(l *timeline) { l.call(3); l.call(3); l.call(3); l.call(3); l.succeed(0, 3*sec) }, 0},
		"busy after a loss":            {func(l *timeline) { l.call(3); l.succeed(100, 3*sec) }, 50},
		"in between":                   {func(l *timeline) { l.call(3); l.succeed(8, 30*sec) }, 20},
		"successes earn":               {func(l *timeline) { l.admitted(); l.succeed(100, sec) }, 5},
		"time earns little":            {func(l *timeline) { l.admitted(); l.succeed(0, 3*sec); l.admitted(); l.succeed(0, 50*sec) }, 1},
		"a long call saved":            {func(l *timeline) { l.policy.MaxAttempts = 9; l.call(8); l.policy = defaults(); l.succeed(0, 30*sec) }, 50},
		"a larger reserve allows more": {func(l *timeline) { l.policy.Budget = &Terms{Ratio: 0.1, Reserve: 200} }, 100},
		"so does a larger ratio": {func(l *timeline) {
			l.policy.Budget = &Terms{Ratio: 0.2, Reserve: 100}
			l.admitted()
			l.succeed(100, sec)
		}, 10},
		"a minute forgets": {func(l *timeline) { l.admitted(); l.succeed(0, time.Minute) }, 50},
		"a larger reserve is no refill": {func(l *timeline) {
			l.admitted()
			l.policy.Budget = &Terms{Ratio: 0.1, Reserve: 1000}
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			l := newTimeline()
			c.before(l)
			assert.Equal(t, c.want, l.admitted())
		})
	}
}

func TestCreditLastsUntilACallIsLost(t *testing.T) {
	l := newTimeline()
	fail := func(c Call) (Verdict, Call) {
		v, c := Decide(&l.policy, c, &Failure{Ended: t0, Retryable: true}, l.target, t0)
		c.Attempts++
		return v, c
	}
	var c Call
	for range 1000 {
		_, c = fail(Call{Attempts: 1})
		v, twice := fail(c)
		require.Equal(t, Retry, v.Action)
		c = twice
	}
	v, _ := fail(c)
	require.Equal(t, stop(ErrMaxAttempts), v)
	v, _ = fail(Call{Attempts: 1})
	assert.Equal(t, stop(ErrBudgetExhausted), v)
}

func TestHedge(t *testing.T) {
	for name, change := range map[string]func(*inputs){
		"":             func(*inputs) {},
		"interrupted":  func(in *inputs) { in.Interrupted = context.Canceled },
		"at the limit": func(in *inputs) { in.Attempts = 3 },
		"told to stop": func(in *inputs) { in.ServerSaidStop = true },
		"told to wait": func(in *inputs) { in.NotBefore = t0.Add(ms) },
		"empty budget": emptyBudget,
	} {
		in := inputs{Policy: defaults(), Call: Call{Attempts: 1}}
		change(&in)
		assert.Equal(t, name == "", Hedge(&in.Policy, &in.Call, in.Interrupted, Target{Budget: new(Budget)}, new(Allowance), 1, t0), name)
	}

	var a Allowance
	spendAll := func(calls int64, at time.Duration) (n int) {
		for a.spend(calls, t0.Add(at)) {
			n++
		}
		return n
	}
	assert.Equal(t, []int{10, 5, 10}, []int{spendAll(0, 0), spendAll(50, sec), spendAll(5000, time.Hour)})
}

func TestTotalOfAnEndlessSchedule(t *testing.T) {
	b := defaults().Backoff
	assert.Equal(t, 1400*ms, b.total(1, 3))
	assert.Equal(t, forever-1, b.total(0, math.MaxInt))
	assert.Zero(t, Backoff{Multiplier: 2}.total(0, math.MaxInt))
}
