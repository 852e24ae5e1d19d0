package route

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func try(c *Call, replica uint32) (before []uint32) {
	c.Try(func(tried []uint32) uint32 {
		before = slices.Clone(tried)
		return replica
	})
	return before
}

func TestTriedReplicasAreListedOnceWithTheLatestLast(t *testing.T) {
	c := new(Call)
	assert.Empty(t, try(c, 1))
	for _, replica := range []uint32{2, 3, 1} {
		try(c, replica)
	}
	assert.Equal(t, []uint32{2, 3, 1}, try(c, 4))
}

func TestACallThatLivesLongStaysSmall(t *testing.T) {
	c := new(Call)
	for replica := range uint32(1000) {
		try(c, replica)
		c.Report(Change{})
	}
	tried := try(c, 0)
	assert.Len(t, tried, maxTried)
	assert.EqualValues(t, 999, tried[maxTried-1])
	assert.Len(t, c.TakeChanges(), maxChanges)
	assert.Empty(t, c.TakeChanges())
}

func TestAFirstTryDoesNotAllocate(t *testing.T) {
	c := new(Call)
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		*c = Call{Context: context.Background()}
		FromContext(c).Try(func([]uint32) uint32 { return 1 })
	}))
}
