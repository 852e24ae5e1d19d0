package grpcretry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"time"
)

const (
	// longFailing is short enough that, by default, an endless call warns within 10 s.
	longFailing = 5 * time.Second
	// longWait is more than the default backoff adds up to.
	longWait = time.Second
)

// These events go only to loggers.
const (
	eventWaited EventKind = -1 - iota
	eventRetriesStopped
	eventRetriesStarted
)

// WithLogger logs what happens to calls. These records are above Debug:
//
//   - Warn: a call was given up on, unless the caller cancelled or disabled it.
//   - Warn: a call waited for over a second, with the cause.
//   - Warn: a call is retried again after failing for 5 s or more.
//   - Warn: the budget has stopped a method's retries. Info: they have started again.
//   - Warn: a replica is avoided. Info: it is taken back.
//
// Every other [Event] is logged at Debug. So that an outage cannot flood the log, like
// records about one target come at most once in 10 s, and all of them at most 100 times.
// The rest go to Debug, and the next record counts them. That holds too if each call is
// given a logger of its own, such as one made by [slog.Logger.With].
//
// Records have no payloads and no metadata. They have the error's text, but not the URL in
// a *url.Error. A server's status message is logged as it was sent.
func WithLogger(logger *slog.Logger) Option {
	if logger == nil {
		return invalid("WithLogger(nil): want a logger")
	}
	var site [1]uintptr
	runtime.Callers(2, site[:])
	sink := logSink{logger, site[0]}
	return setting(func(p *policy) { p.loggers = append(slices.Clip(p.loggers), sink) })
}

type logSink struct {
	logger *slog.Logger
	site   uintptr // of the call to WithLogger, which stays the same when the logger does not
}

// loggerLimits has a limit for each logger, which many connections may share.
var loggerLimits weakMap[slog.Logger, logLimit]

func newLogLimit(*slog.Logger) *logLimit { return new(logLimit) }

// log gives e to each of the policy's loggers.
func (p *policy) log(ctx context.Context, e Event) {
	for i, sink := range p.loggers {
		level, text, about := headline(e)
		suppressed := 0
		if level > slog.LevelDebug && sink.logger.Enabled(ctx, level) {
			subject := fmt.Sprintln(text, about, e.Target)
			var due bool
			suppressed, due = p.logLimit.pass(fmt.Sprintln(i, sink.site, subject), 0)
			if due {
				suppressed, due = loggerLimits.get(sink.logger, newLogLimit).pass(subject, suppressed)
			}
			if !due {
				level = slog.LevelDebug
			}
		}
		if !sink.logger.Enabled(ctx, level) {
			continue
		}
		attrs := appendFailure(eventAttrs(e), e)
		if suppressed > 0 {
			attrs = append(attrs, slog.Int("suppressed", suppressed))
		}
		sink.logger.LogAttrs(ctx, level, "grpcretry: "+text, attrs...)
	}
}

// headline returns a record's level and message, and what sets it apart from others with that message.
func headline(e Event) (level slog.Level, text, about string) {
	switch {
	case isCallersOwnDoing(e.Reason):
		return slog.LevelDebug, "gave up", ""
	case e.Reason != nil:
		return slog.LevelWarn, "gave up", e.Reason.Error()
	case e.Failing >= longFailing:
		return slog.LevelWarn, "still retrying", ""
	case e.Kind == eventWaited:
		return slog.LevelWarn, "call waited", e.Cause.String()
	case e.Kind == eventRetriesStopped:
		return slog.LevelWarn, "retries stopped", e.Attempt.Method
	case e.Kind == eventRetriesStarted:
		return slog.LevelInfo, "retries started again", e.Attempt.Method
	case e.Kind == EventAvoid:
		return slog.LevelWarn, "replica avoided", e.Replica
	case e.Kind == EventRestore:
		return slog.LevelInfo, "replica restored", e.Replica
	}
	return slog.LevelDebug, e.Kind.String(), ""
}

func isCallersOwnDoing(reason error) bool {
	return errors.Is(reason, context.Canceled) || errors.Is(reason, ErrDisabled)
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
	case eventWaited:
		attrs = append(attrs, slog.Int("attempts", e.Attempts), slog.Duration("waited", e.Waited))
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
