package weakmap

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type key struct {
	id int
	_  *int // keeps it out of the allocator's shared blocks
}

func TestAReusedAddressGetsANewValue(t *testing.T) {
	var m Map[key, int]
	create := func(k *key) *int { return new(k.id) }
	kept := &key{id: -1}
	value := m.Get(kept, create)
	for id := range 5000 {
		require.Equal(t, id, *m.Get(&key{id: id}, create))
		if id%100 == 0 {
			runtime.GC()
		}
	}
	for i := 0; i < 100 && m.Len() > 1; i++ {
		runtime.GC()
	}
	assert.Equal(t, 1, m.Len())
	assert.Same(t, value, m.Get(kept, create))
}

func TestAShortcutGivesEachKeyItsOwnValue(t *testing.T) {
	var m Map[[64]byte, int]
	var s Shortcut[[64]byte, int]
	create := func(*[64]byte) *int { return new(int) }
	for range 10 { // each round's keys may have the addresses of the last's
		first, second := new([64]byte), new([64]byte)
		for want := 1; want <= 2; want++ {
			for _, key := range []*[64]byte{first, second} {
				*s.Get(&m, key, create)++
				assert.Equal(t, want, *m.Get(key, create))
			}
		}
		runtime.GC()
	}
}
