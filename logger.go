package grpcretry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/weakmap"
)

const (
	// longFailing is short enough that, by default, an endless call warns within 10 s.
	longFailing = 5 * time.Second
	// In each logPeriod, a logger gets one record above Debug on each subject. It gets
	// maxPerPeriod in all, since a crawler that loses its network has no end of subjects.
	logPeriod    = 10 * time.Second
	maxPerPeriod = 100
)

// WithLogger logs each [Event] at Debug, except for these:
//
//   - Warn: a call was given up on, unless the caller cancelled or disabled it.
//   - Warn: a call is retried again after failing for 5 s or more.
//   - Warn: a replica is avoided.
//   - Info: a replica is taken back.
//
// So that an outage cannot flood the log, each of those comes at most once in 10 s
// for a target and reason or replica, and a logger gets at most 100 in that time.
// The rest go to Debug, and the next record counts them.
//
// Records have no payloads and no metadata. They have the error's text, which under
// [Retrier.Transport] never quotes the URL.
func WithLogger(logger *slog.Logger) Option {
	if logger == nil {
		return invalid("WithLogger(nil): want a logger")
	}
	return WithObserver(func(ctx context.Context, e Event) { logEvent(ctx, logger, e) })
}

func logEvent(ctx context.Context, logger *slog.Logger, e Event) {
	level, text := headline(e)
	suppressed := 0
	if level > slog.LevelDebug && logger.Enabled(ctx, level) {
		subject := fmt.Sprintln(text, e.Reason, e.Replica, e.Target)
		var due bool
		if suppressed, due = logLimits.Get(logger, newLogLimit).pass(subject); !due {
			level = slog.LevelDebug
		}
	}
	if !logger.Enabled(ctx, level) {
		return
	}
	attrs := appendFailure(eventAttrs(e), e)
	if suppressed > 0 {
		attrs = append(attrs, slog.Int("suppressed", suppressed))
	}
	logger.LogAttrs(ctx, level, "grpcretry: "+text, attrs...)
}

func headline(e Event) (slog.Level, string) {
	switch {
	case errors.Is(e.Reason, context.Canceled), errors.Is(e.Reason, ErrDisabled):
		return slog.LevelDebug, "gave up"
	case e.Reason != nil:
		return slog.LevelWarn, "gave up"
	case e.Failing >= longFailing:
		return slog.LevelWarn, "still retrying"
	case e.Kind == EventAvoid:
		return slog.LevelWarn, "replica avoided"
	case e.Kind == EventRestore:
		return slog.LevelInfo, "replica restored"
	}
	return slog.LevelDebug, e.Kind.String()
}

func eventAttrs(e Event) []slog.Attr {
	attrs := make([]slog.Attr, 0, 10)
	if e.Attempt.Method != "" {
		attrs = append(attrs, slog.String("method", e.Attempt.Method), slog.String("target", e.Target))
	}
	switch e.Kind {
	case EventRetry, EventResume, EventHedge:
		attrs = append(attrs, slog.Int("attempt", e.Attempt.Number), slog.Duration("delay", e.Delay))
	case EventEnd:
		attrs = append(attrs, slog.Int("attempts", e.Attempts), slog.Int("hedges", e.Hedges), slog.Duration("waited", e.Waited))
	case EventAvoid:
		attrs = append(attrs, slog.String("replica", e.Replica), slog.String("symptom", e.Symptom))
	case EventRestore:
		attrs = append(attrs, slog.String("replica", e.Replica))
	}
	if e.Cause != CauseNone {
		attrs = append(attrs, slog.String("cause", e.Cause.String()))
	}
	if e.Failing > 0 {
		attrs = append(attrs, slog.Duration("failing", e.Failing))
	}
	if e.Reason != nil {
		attrs = append(attrs, slog.String("reason", e.Reason.Error()))
	}
	return attrs
}

func appendFailure(attrs []slog.Attr, e Event) []slog.Attr {
	err := e.Attempt.Err
	if e.Kind == EventEnd {
		err = e.Err
	}
	if st := statusOf(err); st != nil {
		return append(attrs, slog.String("code", st.Code().String()), slog.String("error", st.Message()))
	}
	if err != nil {
		return append(attrs, slog.String("error", err.Error()))
	}
	return attrs
}

// logLimits go by logger, because Do and per-call options make a new Option each time.
var logLimits weakmap.Map[slog.Logger, logLimit]

type logLimit struct {
	mu        sync.Mutex
	subjects  memo.Map[logSubject]
	periodEnd time.Time
	passed    int // in this period
}

type logSubject struct {
	next       time.Time
	suppressed int
}

func newLogLimit(*slog.Logger) *logLimit { return new(logLimit) }

// pass reports whether a record on the subject is due and, if so, how many were held back.
func (l *logLimit) pass(subject string) (suppressed int, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if !now.Before(l.periodEnd) {
		l.periodEnd, l.passed = now.Add(logPeriod), 0
	}
	s := l.subjects.Get(subject, func() *logSubject { return new(logSubject) })
	if now.Before(s.next) || l.passed == maxPerPeriod {
		s.suppressed++
		return 0, false
	}
	l.passed++
	suppressed = s.suppressed
	*s = logSubject{next: now.Add(logPeriod)}
	return suppressed, true
}
