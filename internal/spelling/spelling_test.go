package spelling

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNear(t *testing.T) {
	for word, edits := range map[string]int{
		"orders": 0, "order": 1, "borders": 1, "orderz": 1, "ordres": 1, "Orders": 1,
		"offers": 2, "rodres": 2, "ord": 3, "": 6,
	} {
		for _, pair := range [][2]string{{word, "orders"}, {"orders", word}} {
			assert.True(t, Near(pair[0], pair[1], edits), "%q in %d edits", pair, edits)
			assert.False(t, Near(pair[0], pair[1], edits-1), "%q in %d edits", pair, edits-1)
		}
	}
}
