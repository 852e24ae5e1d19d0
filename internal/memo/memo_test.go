package memo

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAFloodOfNamesEvictsOnlyTheIdle(t *testing.T) {
	var m Map[int]
	create := func() *int { return new(int) }
	busy := m.Get("busy", create)
	for i := range 10 * Limit {
		m.Get(strconv.Itoa(i), create)
		assert.Same(t, busy, m.Get("busy", create))
	}
	kept := 0
	for i := range 10 * Limit {
		if m.Find(strconv.Itoa(i)) != nil {
			kept++
		}
	}
	assert.Equal(t, Limit-1, kept)
}

func TestOnlyTheStartOfALongNameIsKept(t *testing.T) {
	var m Map[int]
	long := strings.Repeat("x", 1<<20)
	assert.Same(t, m.Get(long, func() *int { return new(int) }), m.Find(long[:MaxName]))
	assert.Nil(t, m.Find(long[:MaxName-1]))
}
