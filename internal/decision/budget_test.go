package decision

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// A timeline tells one budget how calls end.
type timeline struct {
	Budget
	answered int64
	now      time.Time
}

func (l *timeline) wait(d time.Duration) *timeline {
	l.now = l.now.Add(d)
	l.update(DefaultTerms, l.answered, l.now)
	return l
}

func (l *timeline) answer(calls int64) *timeline {
	l.answered += calls
	return l
}

func (l *timeline) fail(calls, retries int) *timeline {
	l.wait(0)
	for range calls {
		l.noteFailedAttempt(l.now)
		l.countFailedCall(retries)
	}
	return l
}

// fill takes the score to its highest.
func (l *timeline) fill() *timeline {
	for range 4 {
		l.fail(1, 2).wait(batchTime)
	}
	return l
}

func TestTheScore(t *testing.T) {
	for name, c := range map[string]struct {
		play     func(*timeline)
		score    float64
		refusing bool
	}{
		"a call with two retries":      {func(l *timeline) { l.fail(1, 2) }, 2, false},
		"with nine":                    {func(l *timeline) { l.fail(1, 9) }, 2, false},
		"with one":                     {func(l *timeline) { l.fail(1, 1) }, 1, false},
		"with none":                    {func(l *timeline) { l.fail(1, 0) }, 0.5, false},
		"two apart":                    {func(l *timeline) { l.fail(1, 2).wait(sec).fail(1, 2) }, 4, true},
		"a thousand together":          {func(l *timeline) { l.fail(1000, 2) }, 2, false},
		"among as many answers":        {func(l *timeline) { l.fail(10, 2).answer(10).wait(0) }, 0.75, false},
		"one among three answers":      {func(l *timeline) { l.fail(1, 2).answer(3).wait(0) }, 0.5, false},
		"no higher than 6":             {func(l *timeline) { l.fill() }, 6, true},
		"no lower than 0":              {func(l *timeline) { l.answer(100).wait(time.Minute).fail(1, 2) }, 2, false},
		"20 s take 1 off":              {func(l *timeline) { l.fill().wait(20 * sec) }, 5, true},
		"two answers are too few":      {func(l *timeline) { l.fill().wait(ms).answer(2).wait(sec) }, 5, true},
		"three in a row are enough":    {func(l *timeline) { l.fill().answer(3).wait(sec) }, 4.5, false},
		"until an attempt fails":       {func(l *timeline) { l.fill().answer(3).wait(sec).noteFailedAttempt(l.now) }, 4.5, true},
		"but not one from before them": {func(l *timeline) { l.fill().answer(3).wait(sec).noteFailedAttempt(t0) }, 4.5, false},
		"a second of 29 answers":       {func(l *timeline) { l.fill().answer(29).wait(sec) }, 3.5, false},
		"a run of 30":                  {func(l *timeline) { l.fill().answer(30) }, 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			l := (&timeline{now: t0}).wait(0)
			c.play(l)
			l.wait(batchTime)
			assert.InDelta(t, c.score, l.score, 0.1)
			assert.Equal(t, c.refusing, l.isRefusing(DefaultTerms))
		})
	}
}

func TestOneCallIsAdmittedWhenNoAttemptHasFailed(t *testing.T) {
	l := (&timeline{now: t0}).fill()
	assert.False(t, l.wait(4*sec).admit(DefaultTerms))
	assert.True(t, l.wait(sec).admit(DefaultTerms))
	assert.False(t, l.admit(DefaultTerms), "and only one")
	assert.True(t, l.answer(1).wait(ms).admit(DefaultTerms), "until it is answered")
}
