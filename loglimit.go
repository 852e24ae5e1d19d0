package grpcretry

import (
	"sync"
	"time"

	"github.com/grpcretry/grpcretry/internal/memo"
)

const (
	logPeriod    = 10 * time.Second
	maxPerPeriod = 100
)

// A logLimit keeps an outage from flooding a log. In each logPeriod it passes one record
// on each subject. It passes maxPerPeriod in all, since a crawler that loses its network
// has no end of subjects. The zero value is ready.
type logLimit struct {
	mu          sync.Mutex
	subjects    memo.Map[logSubject]
	periodStart time.Time
	passed      int // in this period
}

type logSubject struct {
	lastPassed time.Time
	suppressed int
}

// pass reports whether a record on the subject is due and, if so, how many were held
// back. The record itself stands for so many that an earlier limit held back.
func (l *logLimit) pass(subject string, standsFor int) (suppressed int, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if !isInPeriod(now, l.periodStart) {
		l.periodStart, l.passed = now, 0
	}
	s := l.subjects.Get(subject, func() *logSubject { return new(logSubject) })
	s.suppressed += standsFor
	if isInPeriod(now, s.lastPassed) || l.passed == maxPerPeriod {
		s.suppressed++
		return 0, false
	}
	l.passed++
	suppressed = s.suppressed
	*s = logSubject{lastPassed: now}
	return suppressed, true
}

// isInPeriod allows for a now before start, since each synctest bubble has its own clock.
func isInPeriod(now, start time.Time) bool { return !now.Before(start) && now.Sub(start) < logPeriod }
