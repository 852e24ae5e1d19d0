package interop

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// Stock nginx sets a backend aside for 10 s after one failure. If the other is restarted
// meanwhile, it has none for the rest of that time, which outlasts the default window.
func TestNginxRollingRestart(t *testing.T) {
	for name, c := range map[string]struct {
		serverSettings string
		opts           []grpcretry.Option
		losesCalls     bool
	}{
		"stock settings": {"", nil, true},
		"max_fails=0":    {"max_fails=0", nil, false},
		"a longer wait":  {"", []grpcretry.Option{grpcretry.WithReconnectWait(15 * time.Second)}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backends := []*process{startBackend(t), startBackend(t)}
			upstream := fmt.Sprintf("upstream backends { server %s %[3]s; server %[2]s %[3]s; }", backends[0].addr, backends[1].addr, c.serverSettings)
			client := dial(t, startNginxWith(t, upstream, "backends", ""), interceptors(c.opts...)...)

			outcomes := callThrough(t, client, func(ctx context.Context, id int64) error {
				_, err := unary(ctx, client, &testpb.Request{Id: id})
				return err
			}, func() {
				for _, backend := range backends {
					backend.kill()
					time.Sleep(300 * time.Millisecond)
					backend.start()
				}
			})
			assert.Equal(t, c.losesCalls, len(errorsOf(outcomes)) > 0)
			assert.GreaterOrEqual(t, client.attempts(), len(outcomes))
			assert.Less(t, client.attempts(), 4*len(outcomes))
		})
	}
}
