package decision

import "time"

const (
	minLookPause, maxLookPause = 100 * time.Millisecond, 5 * time.Second
	// A look comes at most maxLookRate times in each doubling of an outage's age. Behind
	// a proxy it comes once for every callsPerLook that wait.
	maxLookRate, callsPerLook = 5, 4
	// For doubtTime after a window has run out, a proxy's outages are not waited for.
	doubtTime = time.Minute
)

// An Outage is a time with no server to answer, during which calls wait for one.
//
// An outage has one window, which opens at its start, and no call waits for longer
// than one window in all. The waiting calls take turns to make a look, which is an attempt
// to see whether the server is back, so it gets few attempts however many they are.
// Whoever gets through ends the outage, and each waiting call then makes one more attempt.
// None of these attempts counts towards a call's limit, and the budget refuses none.
type Outage struct {
	Kind    OutageKind
	Startup bool // the target has never worked
	Start   time.Time
	LastMet time.Time // when an attempt last failed because of it
	Over    bool
	Waiting int // calls

	lastLook  time.Time
	lookIsOut bool          // no attempt has failed since the latest look began
	replyTime time.Duration // how long the proxy last took to say that it has no backend
}

// A Doubt holds one method's reasons not to believe a proxy that says it has no backend.
// A 503 can also mean an overload or one bad request, and no wait would cure those.
type Doubt struct {
	outage   *Outage // the latest that the method has met
	strained bool    // its budget was refusing retries, or nearly so, when it first did

	ranOutAt     time.Time // when one of its calls last waited out a whole window
	ranOutWindow time.Duration
}

// OutageKind says how an outage shows itself.
type OutageKind int

// The kinds of outage.
const (
	Reconnecting OutageKind = iota // a gRPC connection is down, and redials by itself
	Unreachable                    // an HTTP host takes no connections
	NoBackend                      // a proxy answers in the server's place, so attempts may have run
)

// noteOutage records what a new failure says about outages. It needs the budget as
// it was before that failure.
func (q *question) noteOutage() {
	c, f, o := &q.call, q.failure, q.outage
	if q.budget != nil && c.firstOutage != nil { // with no budget, shared state is not ours to change
		c.firstOutage.lookIsOut = false
	}
	switch {
	case o == nil:
	case o.Kind == NoBackend:
		if d := q.doubt; d.outage != o {
			d.outage = o
			d.strained = q.budget.isStrained(q.policy.Budget)
		}
		if c.firstOutage == nil && !o.Over { // else the attempt is older than that outage's end
			c.firstOutage = o
		}
		o.lookIsOut = false
		o.replyTime = f.Ended.Sub(f.Started)
	case !f.OthersRunning:
		c.waited += f.Ended.Sub(f.Started) // a dial that hung
	}
}

// awaitConnection holds a call that could not be sent. It need not use its ordinary
// attempts first, since it put no load on anything.
func (q *question) awaitConnection() (Verdict, bool) {
	c, o := &q.call, q.outage
	if o == nil || o.Kind == NoBackend || q.failure.OthersRunning || c.ServerSaidStop || q.now.Before(c.NotBefore) {
		return Verdict{}, false
	}
	return q.awaitServer(Resend, ByConnection)
}

// awaitBackend holds a call whose ordinary attempts have all met the same outage
// behind a proxy. Any before the first that met it may have been cut by its start.
func (q *question) awaitBackend() (Verdict, bool) {
	c, o := &q.call, q.outage
	switch {
	case o == nil || o != c.firstOutage:
		return Verdict{}, false
	case q.doubtsOutage() && !c.hasWorked: // a stream that has worked is no bad request
		return Verdict{}, false
	case q.policy.MaxAttempts == 1 || q.failure.OthersRunning || c.ServerSaidStop || q.askedWait() > q.policy.MaxPushback:
		return Verdict{}, false
	}
	v, ok := q.awaitServer(Retry, ByProxy)
	if v.Action == Retry {
		c.free++
	}
	return v, ok
}

func (q *question) doubtsOutage() bool {
	d := q.doubt
	waitedInVain := q.outage.Start.Sub(d.ranOutAt) < doubtTime && q.window() <= d.ranOutWindow
	return waitedInVain || d.strained && q.hasBudget()
}

// awaitServer is the wait for every kind of outage. It returns false once the window
// is over. attempt is the action that sends the call.
func (q *question) awaitServer(attempt Action, cause Cause) (Verdict, bool) {
	o := q.outage
	left := q.windowLeft(o.Start)
	if left <= 0 && q.failure.heldBy != cause {
		return Verdict{}, false
	}
	due := max(q.untilNextLook(), q.askedWait())
	// A proxy with no backend says so at once. So a look that takes much longer has found
	// one, though a slow call or a quiet stream has yet to be answered.
	if o.lookIsOut {
		due = max(max(minLookPause, 3*o.replyTime)-q.now.Sub(o.lastLook), q.askedWait())
	}

	switch {
	case o.Over || o.lookIsOut && due <= 0:
		wait := max(q.releaseDelay(), q.askedWait())
		if q.call.releases > 0 { // other calls' successes keep ending outages that this one meets again
			wait = max(wait, minLookPause)
		}
		q.call.releases++
		return Verdict{Action: attempt, Wait: wait, Cause: cause}, true
	case left <= 0 && (o.lookIsOut || o.Kind != NoBackend): // the server may be back, or a try costs it nothing
		return Verdict{Action: attempt, Wait: q.askedWait(), Cause: cause}, true
	case left <= 0:
		q.doubt.ranOutAt, q.doubt.ranOutWindow = q.now, q.window()
		return Verdict{}, false
	case due <= 0:
		o.lastLook = q.now
		o.lookIsOut = o.Kind == NoBackend
		return Verdict{Action: attempt, Cause: cause}, true
	}
	return Verdict{Action: Hold, Wait: min(due, left), Cause: cause}, true
}

// untilNextLook returns how soon a waiting call should try the server. Behind a proxy
// that is when the outage has doubled in age since its latest attempt. It is sooner
// for a crowd, which has more to lose by waiting, and for a dial, which loads no server.
func (q *question) untilNextLook() time.Duration {
	o := q.outage
	if o.Kind == Reconnecting {
		return forever
	}
	latest := max(o.LastMet.Sub(o.Start), o.lastLook.Sub(o.Start))
	pause := latest / maxLookRate
	if o.Kind == NoBackend {
		pause = latest / time.Duration(min(max(1, o.Waiting/callsPerLook), maxLookRate))
	}
	next := latest + min(max(pause, minLookPause), maxLookPause)

	// A call's last look comes just before its window or its deadline ends.
	age := q.now.Sub(o.Start)
	end := age + min(q.window()-age, q.timeLeft())
	margin := end / 20
	if last := end - margin; latest < last-margin {
		next = min(next, last)
	}
	return next - age
}

// releaseDelay spreads the calls that an outage held over half its length, so the
// server that has just started gets about three times its usual load.
func (q *question) releaseDelay() time.Duration {
	o := q.outage
	if o.Waiting <= 1 {
		return 0
	}
	end := q.now
	if o.Kind == NoBackend { // whose backend may have been back for long before a call looked
		end = o.LastMet
	}
	width := end.Sub(o.Start) / 2
	width -= width / time.Duration(o.Waiting) // a few calls are no crowd
	return spread(min(width, q.windowLeft(q.now)), q.timeLeft())
}

func (q *question) window() time.Duration {
	if q.outage.Startup {
		return q.policy.StartupWait
	}
	return q.policy.ReconnectWait
}

// windowLeft is how much longer the call may wait in an outage that began at start.
func (q *question) windowLeft(start time.Time) time.Duration {
	return q.window() - max(q.now.Sub(start), q.call.waited+q.now.Sub(q.failure.Ended))
}
