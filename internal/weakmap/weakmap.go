// Package weakmap attaches state to objects that have no room for it, without
// keeping them alive.
package weakmap

import (
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"
)

// Map holds a *V for each *K until the key is collected. A value must not
// refer to its key. The zero Map is ready, and finding a key takes no lock.
type Map[K, V any] struct {
	// Entries go by address because making a weak pointer takes a runtime lock.
	entries sync.Map // uintptr to *entry[K, V]
}

type entry[K, V any] struct {
	key   weak.Pointer[K] // tells the key from a later object at its address
	value *V
}

// A Shortcut remembers one entry, for an owner who nearly always asks for the same.
// The zero value is ready.
type Shortcut[K, V any] struct{ entry atomic.Pointer[entry[K, V]] }

// Get is m.Get. It keeps to its first key while that lives, so other keys cost no write.
func (s *Shortcut[K, V]) Get(m *Map[K, V], key *K, create func(*K) *V) *V {
	var known *K
	if e := s.entry.Load(); e != nil {
		if known = e.key.Value(); known == key {
			return e.value
		}
	}
	e := m.entry(key, create)
	if known == nil {
		s.entry.Store(e)
	}
	return e.value
}

// Get returns the value for a non-nil key, calling create if there is none.
func (m *Map[K, V]) Get(key *K, create func(*K) *V) *V { return m.entry(key, create).value }

func (m *Map[K, V]) entry(key *K, create func(*K) *V) *entry[K, V] {
	address := reflect.ValueOf(key).Pointer()
	for {
		if found, ok := m.entries.Load(address); ok {
			if e := found.(*entry[K, V]); e.key.Value() == key {
				return e
			}
			m.entries.CompareAndDelete(address, found)
		}
		e := &entry[K, V]{key: weak.Make(key), value: create(key)}
		if _, raced := m.entries.LoadOrStore(address, e); !raced {
			runtime.AddCleanup(key, func(address uintptr) { m.entries.CompareAndDelete(address, e) }, address)
			return e
		}
	}
}

// Len counts the entries that have yet to be collected.
func (m *Map[K, V]) Len() (n int) {
	for range m.entries.Range {
		n++
	}
	return n
}
