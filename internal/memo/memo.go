// Package memo keeps a value per name in bounded memory, since a proxy's method
// names and a crawler's hosts are chosen by others.
package memo

import (
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// Limit is how many names a Map keeps. Those not asked for lately make room.
	Limit = 4096
	// MaxName is how many bytes of a name count. Longer names share by prefix.
	MaxName = 512
)

// Map is safe for concurrent use, and finding a name takes no lock. The zero
// value is ready.
type Map[V any] struct {
	// When recent is full it becomes older, and what older held is dropped.
	recent, older atomic.Pointer[sync.Map] // string to *V

	mu     sync.Mutex
	stored int
}

func load[V any](names *sync.Map, name string) *V {
	if names != nil {
		if found, ok := names.Load(name[:min(len(name), MaxName)]); ok {
			return found.(*V)
		}
	}
	return nil
}

// Find returns the value for name, or nil.
func (m *Map[V]) Find(name string) *V {
	if value := load[V](m.recent.Load(), name); value != nil {
		return value
	}
	return load[V](m.older.Load(), name)
}

// Get returns the value for name, calling create if there is none.
func (m *Map[V]) Get(name string, create func() *V) *V {
	if value := load[V](m.recent.Load(), name); value != nil {
		return value
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	value := m.Find(name)
	if value == nil {
		value = create()
	}
	if m.stored%(Limit/2) == 0 {
		m.older.Store(m.recent.Load())
		m.recent.Store(new(sync.Map))
	}
	// A clone, since name may be a slice of something far larger.
	m.recent.Load().Store(strings.Clone(name[:min(len(name), MaxName)]), value)
	m.stored++
	return value
}
