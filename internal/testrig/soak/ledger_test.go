//go:build soak

package soak

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxCalls  = 1 << 21
	maxWrongs = 20
)

// An entry outlasts its call, since a second run or OnFinish could come late.
type entry struct {
	runs       atomic.Int32 // attempts that reached a handler
	finishes   atomic.Int32
	atMostOnce atomic.Bool
}

// A ledger is what both ends record. Its size is fixed, so that it is no part of
// the heap's growth.
type ledger struct {
	entries []entry // by call id
	calls   atomic.Int64

	mu          sync.Mutex
	counts      map[string]int
	longest     time.Duration
	longestKind string
	wrongs      []string
}

func newLedger() *ledger {
	return &ledger{entries: make([]entry, maxCalls), counts: map[string]int{}}
}

// nextID returns false once running has ended or the ledger is full.
func (l *ledger) nextID(running context.Context) (id int64, ok bool) {
	if running.Err() != nil {
		return 0, false
	}
	id = l.calls.Add(1) - 1
	return id, id < maxCalls
}

func (l *ledger) count(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.counts[name]++
}

func (l *ledger) ended(kind string, o outcome, took time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.counts[kind+": "+string(o)]++
	l.counts["all: "+string(o)]++
	l.counts["all: calls"]++
	if took > l.longest {
		l.longest, l.longestKind = took, kind
	}
}

func (l *ledger) resetCounts() {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.counts)
	l.longest = 0
}

func (l *ledger) wrong(id int64, format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.counts["all: wrong results"]++
	if len(l.wrongs) < maxWrongs {
		l.wrongs = append(l.wrongs, fmt.Sprintf("call %d: ", id)+fmt.Sprintf(format, args...))
	}
}

// audit returns the first wrong results. Nothing may still be running.
func (l *ledger) audit() []string {
	for id := range min(l.calls.Load(), maxCalls) {
		e := &l.entries[id]
		if n := e.finishes.Load(); n != 1 {
			l.wrong(id, "OnFinish ran %d times", n)
		}
		if n := e.runs.Load(); n > 1 && e.atMostOnce.Load() {
			l.wrong(id, "at most once, but ran %d times", n)
		}
	}
	return l.wrongs
}

func (l *ledger) summary() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var table strings.Builder
	for _, name := range slices.Sorted(maps.Keys(l.counts)) {
		fmt.Fprintf(&table, "%8d  %s\n", l.counts[name], name)
	}
	fmt.Fprintf(&table, "longest call %v (%s)", l.longest.Round(time.Millisecond), l.longestKind)
	return table.String()
}
