package decision

import "time"

// The budget's numbers. Those per unit are multiplied by a field of [Terms].
const (
	limitPerReserve   = 0.035 // retries stop at a score of 3.5 by default
	rewardPerRatio    = 5     // an answer lowers the score by 0.5
	discountPerReward = 1.2   // and by 0.6 more until an attempt fails
	headroom          = 2.5   // how far the score can rise above its limit
	clearingRun       = 2.5   // a run of answers worth this many times the highest score clears it
	strainedShare     = 0.7   // from this share of the limit, a 503 is taken for an overload
	fadeTime          = 20 * time.Second

	batchTime = 200 * time.Millisecond // jitter spreads a burst's third attempts over 120 ms

	countedAfter     = 3   // attempts, made or skipped
	unretriedPenalty = 0.5 // for a call that fails without a retry
	maxPenalty       = countedAfter - 1

	idleTime    = 5 * time.Second // after this long with no failed attempt, a call may probe
	silenceTime = time.Second     // an answer after this long with none marks the server's return

	// FirstCalls of a connection are not refused.
	FirstCalls = 10
	// FirstCallsTime is how soon after the very first they must come.
	FirstCallsTime = 5 * time.Second
)

// Terms size a budget.
type Terms struct {
	Ratio   float64 // scales what an answer takes off the score
	Reserve float64 // scales the score at which retries stop

	// AsGRPC makes the budget stand in for gRPC's throttle. The score may then reach
	// Reserve itself, and calls that end together each count in full.
	AsGRPC bool
}

// DefaultTerms give the numbers that [Budget] describes.
var DefaultTerms = Terms{Ratio: 0.1, Reserve: 100}

// reward is what an answer takes off the score. It stays finite whatever the ratio.
func (t Terms) reward() float64 { return min(rewardPerRatio*t.Ratio, t.highest()) }

func (t Terms) limit() float64 {
	if t.AsGRPC {
		return t.Reserve - unretriedPenalty
	}
	return limitPerReserve * t.Reserve
}

func (t Terms) highest() float64 { return t.limit() + headroom }

func (t Terms) batchTime() time.Duration {
	if t.AsGRPC {
		return time.Nanosecond
	}
	return batchTime
}

// A Budget skips the retries of one method while they are not working. It is a score
// from 0 to 6 of how badly calls have gone. The zero value has a score of 0.
//
// Each call is one observation. An answer from the server counts -0.5. A call that
// fails counts the retries that it started, at most 2, or 0.5 if it started none. It
// is counted once its third attempt has failed or been skipped, or when it ends
// sooner, whatever ends it. A call that a retry saves before then is just an answer,
// so a flaky server keeps its retries.
//
// Calls that end together are one piece of evidence: the observations of each 200 ms
// are averaged, and the average is added to the score. So a burst is one failure, a
// busy client needs half a second to look bad, and a quiet one two failed calls. Such a
// batch is added up instead if only one call in it failed. Otherwise a worker that pauses
// after each failure would have its failures count singly and its answers together, and
// would never get its retries back. The score also falls by 1 every 20 seconds.
//
// A call may retry while the score is under 3.5. Answers since the last failed attempt
// make a run. Each takes a further 0.6 off while the run lasts, and a run of 30 clears
// the score, so retries return as soon as the server does. A slow failure from before
// the server's return is old news, and does not end a run.
//
// When no attempt has failed for 5 s, one call may retry whatever the score, or calls that
// are all waiting would never learn anything. If it is answered, the others may too.
//
// Answers are only counted, so that they need neither a lock nor a clock. The budget
// reads the count when it is asked, and takes them to have been evenly spaced.
type Budget struct {
	score   float64
	updated time.Time

	answers          int64 // the count at the latest update
	answersAtFailure int64 // the count when an attempt last failed
	lastFailure      time.Time
	lastProbe        time.Time // when a call was last allowed only in order to learn something
	lastAnswer       time.Time
	silenceEnded     time.Time // when answers last came again after none

	batch batch
}

// A batch holds the observations that have yet to be added to the score.
type batch struct {
	sum, size float64
	failures  int
	end       time.Time
}

func (b *batch) observe(value, count float64) {
	b.sum += value * count
	b.size += count
}

func (b *batch) value() float64 {
	if b.failures == 1 {
		return b.sum
	}
	return b.sum / max(1, b.size)
}

// update brings the score up to now, given the count of answers so far.
func (b *Budget) update(t Terms, answers int64, now time.Time) {
	if now.Before(b.updated) { // another call read the clock later, and came first
		now = b.updated
	}
	fresh, elapsed := float64(answers-b.answers), now.Sub(b.updated)
	if fresh > 0 {
		if now.Sub(b.lastAnswer) > silenceTime {
			b.silenceEnded = b.updated
		}
		b.lastAnswer = now
	}
	b.answers, b.updated = answers, now

	sinceBatch, afterBatch := now.Sub(b.batch.end), 0.0
	if sinceBatch > 0 {
		afterBatch = fresh * sinceBatch.Seconds() / elapsed.Seconds()
	}
	b.batch.observe(-t.reward(), fresh-afterBatch)
	if sinceBatch >= 0 {
		b.add(t, b.batch.value())
		b.add(t, -t.reward()*min(afterBatch, sinceBatch.Seconds()/t.batchTime().Seconds()))
		b.batch = batch{end: now.Add(t.batchTime())}
	}
	b.add(t, -elapsed.Seconds()/fadeTime.Seconds())
	if t.reward()*float64(b.run()) >= clearingRun*t.highest() {
		b.score = 0
	}
}

func (b *Budget) add(t Terms, change float64) {
	b.score = min(max(0, b.score+change), t.highest())
}

// isZero reports whether the score is 0, with the latest calls counted.
func (b *Budget) isZero() bool { return b.score+b.batch.value() <= 0 }

func (b *Budget) noteFailedAttempt(started time.Time) {
	b.lastFailure = b.updated
	isOldNews := started.Before(b.silenceEnded) && b.updated.Sub(started) > batchTime
	if !isOldNews {
		b.answersAtFailure = b.answers
	}
}

func (b *Budget) countFailedCall(retries int) {
	b.batch.failures++
	b.batch.observe(max(unretriedPenalty, float64(min(retries, maxPenalty))), 1)
}

// level is the score, less the discount for answers since the last failed attempt. Calls
// that are failing together count at once, without waiting for their batch to end.
func (b *Budget) level(t Terms) float64 {
	score := b.score
	if b.batch.failures > 1 {
		score = min(score+max(0, b.batch.value()), t.highest())
	}
	return score - discountPerReward*t.reward()*float64(b.run())
}

// run is the number of answers since the last failed attempt.
func (b *Budget) run() int64 { return b.answers - b.answersAtFailure }

func (b *Budget) isRefusing(t Terms) bool { return b.level(t) >= t.limit() }

// isStrained reports whether the budget is refusing retries, or nearly so.
func (b *Budget) isStrained(t Terms) bool { return b.level(t) >= strainedShare*t.limit() }

// admit reports whether one more call may retry.
func (b *Budget) admit(t Terms) bool {
	switch {
	case !b.isRefusing(t):
		return true
	case b.updated.Sub(b.lastFailure) < idleTime:
		return false
	case b.run() > 0:
		return true
	case b.updated.Sub(b.lastProbe) < idleTime:
		return false
	}
	b.lastProbe = b.updated
	return true
}
