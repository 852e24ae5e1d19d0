// Package memo keeps a value per name in bounded memory, since a proxy's method
// names and a crawler's hosts are chosen by others.
package memo

import (
	"hash/maphash"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// Limit is the most names that a Map keeps. Those not asked for lately make room.
	Limit = buckets * bucketSize
	// MaxName is how many bytes of a name count. Longer names share by prefix.
	MaxName = 512

	buckets, bucketSize = 64, 64
)

// Map is safe for concurrent use, and finding a name takes no lock. The zero value
// is ready. Unlike a sync.Map, it can evict, and it is quick enough for every call.
type Map[V any] struct {
	mu    sync.Mutex // for adding
	table atomic.Pointer[[buckets]bucket[V]]
}

// A bucket lists its entries from the oldest. The list is replaced, never changed.
type bucket[V any] struct{ atomic.Pointer[[]*entry[V]] }

type entry[V any] struct {
	name  string
	value *V
	used  atomic.Bool // since it was added, or last spared
}

var seed = maphash.MakeSeed()

func (b *bucket[V]) entries() []*entry[V] {
	if list := b.Load(); list != nil {
		return *list
	}
	return nil
}

// Find returns the value for name, or nil.
func (m *Map[V]) Find(name string) *V {
	table := m.table.Load()
	if table == nil {
		return nil
	}
	name = name[:min(len(name), MaxName)]
	for _, e := range table[maphash.String(seed, name)%buckets].entries() {
		if e.name == name {
			if !e.used.Load() {
				e.used.Store(true)
			}
			return e.value
		}
	}
	return nil
}

// Get returns the value for name, calling create if there is none.
func (m *Map[V]) Get(name string, create func() *V) *V {
	if value := m.Find(name); value != nil {
		return value
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if value := m.Find(name); value != nil {
		return value
	}
	if m.table.Load() == nil {
		m.table.Store(new([buckets]bucket[V]))
	}
	// A clone, since name may be a slice of something far larger.
	added := &entry[V]{name: strings.Clone(name[:min(len(name), MaxName)]), value: create()}
	b := &m.table.Load()[maphash.String(seed, added.name)%buckets]
	list := slices.Clone(b.entries())
	if len(list) == bucketSize {
		// The oldest goes, but one that has been used moves to the back instead.
		spared := max(0, slices.IndexFunc(list, func(e *entry[V]) bool { return !e.used.Swap(false) }))
		list = append(list[spared+1:], list[:spared]...)
	}
	b.Store(new(append(list, added)))
	return added.value
}
