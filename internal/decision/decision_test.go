package decision

import (
	"context"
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
		Budget:        DefaultTerms,
	}
}

// inputs begin as a first retryable failure, at t0, under the defaults.
type inputs struct {
	Policy
	Call
	Failure
	outage *Outage
	doubt  Doubt
}

func emptyBudget(in *inputs) { in.Budget = Terms{} }

func TestDecide(t *testing.T) {
	outage := func(kind OutageKind) func(age time.Duration) *Outage {
		return func(age time.Duration) *Outage { return &Outage{Kind: kind, Start: t0.Add(-age), LastMet: t0} }
	}
	down, unreachable, proxied := outage(Reconnecting), outage(Unreachable), outage(NoBackend)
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
		"deadline too near":     {func(in *inputs) { in.Deadline = t0.Add(100 * ms) }, stop(ErrDeadlineTooNear)},
		"empty budget":          {emptyBudget, hold(100*ms, ByBudget)},
		"no budget":             {func(in *inputs) { emptyBudget(in); in.NoBudget = true }, backoff},
		"a skip counts":         {func(in *inputs) { in.Attempts, in.skipped = 2, 1 }, stop(ErrMaxAttempts)},
		"a look does not":       {func(in *inputs) { in.Attempts, in.free = 3, 1 }, backoff},
		"beside other hedges":   {func(in *inputs) { emptyBudget(in); in.OthersRunning = true }, Verdict{Action: Retry, Cause: ByBackoff}},

		"told to stop":          {func(in *inputs) { in.Pushback.Kind = DoNotRetry }, stop(ErrPushback)},
		"exact delay":           {func(in *inputs) { in.Pushback = Pushback{Kind: Exactly, Delay: ms} }, asked(ms)},
		"least wait, short":     {func(in *inputs) { in.Pushback = Pushback{Kind: AtLeast, Delay: ms} }, backoff},
		"least wait, long":      {func(in *inputs) { in.Pushback = Pushback{Kind: AtLeast, Delay: sec} }, asked(sec)},
		"an earlier hedge's":    {func(in *inputs) { in.NotBefore, in.Pushback = t0.Add(sec), Pushback{Kind: Exactly, Delay: ms} }, asked(sec)},
		"delay too long":        {func(in *inputs) { in.Pushback = Pushback{Kind: Exactly, Delay: time.Hour} }, stop(ErrPushback)},
		"delay passes deadline": {func(in *inputs) { in.Pushback, in.Deadline = Pushback{Kind: AtLeast, Delay: sec}, t0.Add(sec) }, stop(ErrDeadlineTooNear)},

		"connection down":       {func(in *inputs) { emptyBudget(in); in.Attempts, in.outage = 3, down(2*sec) }, hold(5*sec, ByConnection)},
		"down, window over":     {func(in *inputs) { in.outage = down(7 * sec) }, backoff},
		"down, call has waited": {func(in *inputs) { in.waited, in.outage = 6*sec, down(0) }, hold(sec, ByConnection)},
		"down, dial hung":       {func(in *inputs) { in.Started, in.outage = t0.Add(-4*sec), down(0) }, hold(3*sec, ByConnection)},
		"down, hedges running":  {func(in *inputs) { in.OthersRunning, in.outage = true, down(0) }, Verdict{Action: Retry, Cause: ByBackoff}},
		"down, told to stop":    {func(in *inputs) { in.ServerSaidStop, in.outage = true, down(0) }, stop(ErrPushback)},
		"down, told to wait":    {func(in *inputs) { in.NotBefore, in.outage = t0.Add(sec), down(0) }, asked(sec)},
		"down at start-up":      {func(in *inputs) { in.StartupWait, in.outage = time.Minute, &Outage{Start: t0, Startup: true} }, hold(time.Minute, ByConnection)},

		"host unreachable":      {func(in *inputs) { in.outage = unreachable(2 * sec) }, hold(400*ms, ByConnection)},
		"unreachable, at first": {func(in *inputs) { in.outage = unreachable(0) }, hold(100*ms, ByConnection)},

		"no backend, attempts to spare": {func(in *inputs) { in.outage = proxied(0) }, backoff},
		"no backend, attempts spent":    {func(in *inputs) { in.Attempts, in.outage = 3, proxied(sec) }, hold(sec, ByProxy)},
		"no backend, a crowd":           {func(in *inputs) { in.Attempts, in.outage = 3, proxied(sec); in.outage.Waiting = 100 }, hold(200*ms, ByProxy)},
		"no backend, last look":         {func(in *inputs) { in.Attempts, in.outage = 3, proxied(5*sec) }, hold(1650*ms, ByProxy)},
		"no backend, window over":       {func(in *inputs) { in.Attempts, in.outage = 3, proxied(7*sec) }, stop(ErrMaxAttempts)},
		"no backend, one attempt":       {func(in *inputs) { in.MaxAttempts, in.outage = 1, proxied(0) }, stop(ErrMaxAttempts)},
		"no backend, a second outage":   {func(in *inputs) { in.Attempts, in.outage, in.firstOutage = 3, proxied(0), proxied(sec) }, stop(ErrMaxAttempts)},
		"no backend, while refusing":    {func(in *inputs) { emptyBudget(in); in.Attempts, in.outage = 3, proxied(0) }, stop(ErrMaxAttempts)},
		"but a stream that has worked":  {func(in *inputs) { emptyBudget(in); in.StartOver(); in.Attempts, in.outage = 3, proxied(sec) }, hold(sec, ByProxy)},
		"no backend, after a lost wait": {func(in *inputs) {
			in.Attempts, in.outage = 3, proxied(0)
			in.doubt = Doubt{ranOutAt: t0.Add(-59 * sec), ranOutWindow: 7 * sec}
		}, stop(ErrMaxAttempts)},

		"already retried":              {func(in *inputs) { in.Pushback.AlreadyRetried = true }, backoff},
		"already retried, and a delay": {func(in *inputs) { in.Pushback = Pushback{AtLeast, sec, true} }, asked(sec)},
		"already retried, twice":       {func(in *inputs) { in.Attempts, in.AlreadyRetried, in.lastChance = 2, true, 2 }, stop(ErrAlreadyRetried)},
	} {
		t.Run(name, func(t *testing.T) {
			in := inputs{Policy: defaults(), Call: Call{Attempts: 1}, Failure: Failure{Started: t0, Ended: t0, Retryable: true}}
			c.change(&in)
			got, _ := Decide(&in.Policy, in.Call, &in.Failure, Shared{Budget: new(Budget), Doubt: &in.doubt, Outage: in.outage}, t0)
			assert.Equal(t, c.want, got)
		})
	}
}

func TestAfterAHold(t *testing.T) {
	for name, c := range map[string]struct {
		kind  OutageKind
		after time.Duration
		over  bool
		want  Verdict
	}{
		"the connection is back":    {Reconnecting, 3 * sec, true, Verdict{Action: Resend, Cause: ByConnection}},
		"it is not":                 {Reconnecting, 7 * sec, false, Verdict{Action: Resend, Cause: ByConnection}},
		"a dial is due":             {Unreachable, 100 * ms, false, Verdict{Action: Resend, Cause: ByConnection}},
		"another call gets through": {NoBackend, 50 * ms, true, Verdict{Action: Retry, Cause: ByProxy}},
		"a look is due":             {NoBackend, 100 * ms, false, Verdict{Action: Retry, Cause: ByProxy}},
		"the window ends":           {NoBackend, 7 * sec, false, stop(ErrMaxAttempts)},
	} {
		t.Run(name, func(t *testing.T) {
			p, f := defaults(), Failure{Started: t0, Ended: t0, Retryable: true}
			shared := Shared{Budget: new(Budget), Doubt: new(Doubt), Outage: &Outage{Kind: c.kind, Start: t0, LastMet: t0, Waiting: 1}}
			v, call := Decide(&p, Call{Attempts: 3}, &f, shared, t0)
			require.Equal(t, Hold, v.Action)
			shared.Outage.Over = c.over
			v, call = Decide(&p, call, &f, shared, t0.Add(c.after))
			assert.Equal(t, c.want, v)
			assert.Equal(t, c.after, call.waited)
		})
	}
}

func TestHedge(t *testing.T) {
	for name, change := range map[string]func(*inputs){
		"":                func(*inputs) {},
		"already retried": func(in *inputs) { in.AlreadyRetried = true },
		"at the limit":    func(in *inputs) { in.Attempts = 3 },
		"told to stop":    func(in *inputs) { in.ServerSaidStop = true },
		"told to wait":    func(in *inputs) { in.NotBefore = t0.Add(ms) },
		"empty budget":    emptyBudget,
	} {
		in := inputs{Policy: defaults(), Call: Call{Attempts: 1}}
		change(&in)
		assert.Equal(t, name == "", Hedge(&in.Policy, &in.Call, Shared{Budget: new(Budget)}, new(Allowance), 1, t0), name)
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
