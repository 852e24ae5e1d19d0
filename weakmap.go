package grpcretry

import (
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"
)

// A weakMap attaches state to objects that have no room for it, without keeping them
// alive. A value must not refer to its key. The zero value is ready, and finding a key
// takes no lock.
type weakMap[K, V any] struct {
	// Entries go by address because making a weak pointer takes a runtime lock.
	entries sync.Map // uintptr to *weakEntry[K, V]
}

type weakEntry[K, V any] struct {
	key   weak.Pointer[K] // tells the key from a later object at its address
	value *V
}

// A weakShortcut remembers one entry, for an owner who nearly always asks for the same.
// The zero value is ready.
type weakShortcut[K, V any] struct {
	entry atomic.Pointer[weakEntry[K, V]]
}

// get is m.get. It keeps to its first key while that lives, so other keys cost no write.
func (s *weakShortcut[K, V]) get(m *weakMap[K, V], key *K, create func(*K) *V) *V {
	var known *K
	if e := s.entry.Load(); e != nil {
		known = e.key.Value()
		if known == key {
			return e.value
		}
	}
	e := m.entry(key, create)
	if known == nil {
		s.entry.Store(e)
	}
	return e.value
}

// get returns the value for a non-nil key, calling create if there is none.
func (m *weakMap[K, V]) get(key *K, create func(*K) *V) *V { return m.entry(key, create).value }

func (m *weakMap[K, V]) entry(key *K, create func(*K) *V) *weakEntry[K, V] {
	address := reflect.ValueOf(key).Pointer()
	for {
		if found, ok := m.entries.Load(address); ok {
			if e := found.(*weakEntry[K, V]); e.key.Value() == key {
				return e
			}
			m.entries.CompareAndDelete(address, found)
		}
		e := &weakEntry[K, V]{key: weak.Make(key), value: create(key)}
		if _, raced := m.entries.LoadOrStore(address, e); !raced {
			runtime.AddCleanup(key, func(address uintptr) { m.entries.CompareAndDelete(address, e) }, address)
			return e
		}
	}
}
