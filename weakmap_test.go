package grpcretry

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type weakKey struct {
	id int
	_  *int // keeps it out of the allocator's shared blocks
}

func TestAReusedAddressGetsANewValue(t *testing.T) {
	var m weakMap[weakKey, int]
	create := func(k *weakKey) *int { return new(k.id) }
	kept := &weakKey{id: -1}
	value := m.get(kept, create)
	for id := range 5000 {
		require.Equal(t, id, *m.get(&weakKey{id: id}, create))
		if id%100 == 0 {
			runtime.GC()
		}
	}
	size := func() (n int) {
		for range m.entries.Range {
			n++
		}
		return n
	}
	for i := 0; i < 100 && size() > 1; i++ {
		runtime.GC()
	}
	assert.Equal(t, 1, size())
	assert.Same(t, value, m.get(kept, create))
}

func TestAShortcutGivesEachKeyItsOwnValue(t *testing.T) {
	var m weakMap[[64]byte, int]
	var s weakShortcut[[64]byte, int]
	create := func(*[64]byte) *int { return new(int) }
	for range 10 { // each round's keys may have the addresses of the last's
		first, second := new([64]byte), new([64]byte)
		for want := 1; want <= 2; want++ {
			for _, key := range []*[64]byte{first, second} {
				*s.get(&m, key, create)++
				assert.Equal(t, want, *m.get(key, create))
			}
		}
		runtime.GC()
	}
}
