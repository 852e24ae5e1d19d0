package recipes

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

func TestForTests(t *testing.T) {
	for name, g := range gaps {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := g.start(t, healthy, time.Hour)
				client := connect(t, server, forTests()...)
				require.NoError(t, get(t.Context(), client))
				time.Sleep(healthy)

				const calls = 100
				for range calls {
					time.Sleep(time.Second)
					begun := time.Now()
					require.ErrorIs(t, get(t.Context(), client), grpcretry.ErrMaxAttempts)
					require.Zero(t, time.Since(begun))
				}
				if g == stopped {
					assert.Equal(t, 1, server.Count())
				} else {
					assert.Equal(t, 1+3*calls, server.Count())
				}
			})
		})
	}
}
