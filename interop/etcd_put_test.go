package interop

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
)

const downtime = time.Second

// putThroughRestart puts a new key with each call, while etcd is killed and started again.
func putThroughRestart(t *testing.T, e *etcd, c *client, kill func()) []outcome {
	t.Helper()
	return callThroughOutage(t, c, func(ctx context.Context, key int64) error { return put(ctx, c, key, 16) }, func() {
		kill()
		time.Sleep(downtime)
		e.restart()
	})
}

func TestEtcdRestartFailsNoCall(t *testing.T) {
	for name, opts := range map[string][]grpc.DialOption{
		"interceptors": interceptors(),
		"DialOptions":  grpcretry.DialOptions(),
	} {
		t.Run(name, func(t *testing.T) {
			e := startEtcd(t)
			c := e.client(opts...)
			outcomes := putThroughRestart(t, e, c, e.kill)

			assert.Empty(t, errorsOf(outcomes))
			assert.Len(t, e.contents(), len(outcomes))
			assert.Less(t, c.attempts(), 2*len(outcomes), "calls wait for the connection, and do not poll it")
		})
	}

	t.Run("unlike three attempts alone", func(t *testing.T) {
		e := startEtcd(t)
		c := e.client(interceptors(grpcretry.WithReconnectWait(0), grpcretry.WithoutBudget())...)
		assert.NotEmpty(t, errorsOf(putThroughRestart(t, e, c, e.kill)))
	})
}

func TestEtcdAtMostOnce(t *testing.T) {
	// run kills etcd when it has applied Puts whose answers never arrive.
	run := func(t *testing.T, opts ...grpcretry.Option) (outcomes []outcome, versions map[int64]int64, repeated int) {
		e := startEtcd(t)
		c := e.client(interceptors(opts...)...)
		outcomes = putThroughRestart(t, e, c, func() {
			c.link.deaf.Store(true)
			enough := len(e.contents()) + 10
			waitFor(t, "unanswered Puts", func() bool { return len(e.contents()) >= enough })
			e.kill()
			c.link.deaf.Store(false)
		})
		versions = e.contents()
		for _, version := range versions {
			if version > 1 {
				repeated++
			}
		}
		t.Logf("%d Puts applied more than once", repeated)
		return outcomes, versions, repeated
	}

	t.Run("applies no Put twice", func(t *testing.T) {
		outcomes, versions, repeated := run(t, grpcretry.AtMostOnce(true))
		assert.Zero(t, repeated)

		var appliedUnanswered, waitedOut int
		for key, o := range outcomes {
			applied := versions[int64(key)] > 0
			if o.err != nil {
				assert.ErrorIs(t, o.err, grpcretry.ErrMaybeSent)
			} else {
				assert.True(t, applied, "key %d", key)
			}
			switch {
			case o.err != nil && applied:
				appliedUnanswered++
			case o.err == nil && o.took > downtime/2:
				waitedOut++
			}
		}
		assert.Positive(t, appliedUnanswered)
		assert.Positive(t, waitedOut, "an unsent Put is still retried")
	})

	t.Run("unlike the default", func(t *testing.T) {
		outcomes, _, repeated := run(t)
		assert.Positive(t, repeated)
		assert.Empty(t, errorsOf(outcomes))
	})
}

func TestEtcdOversizedPutIsAttemptedOnce(t *testing.T) {
	c := startEtcd(t).client(interceptors()...)
	err := put(bounded(t), c, 1, 3*mebibyte)

	assertStatus(t, err, codes.ResourceExhausted, "message larger than max")
	assertOnlyAttempt(t, c, err)
}

func TestEtcdFullBackendIsStillRecognised(t *testing.T) {
	e := startEtcd(t, "--quota-backend-bytes", "65536")
	// One Put that cannot fit raises the alarm, and etcd then refuses every other.
	require.ErrorIs(t, put(bounded(t), e.admin, 1, mebibyte), rpctypes.ErrGRPCNoSpace)

	c := e.client(interceptors()...)
	err := put(bounded(t), c, 2, 16)

	assert.ErrorIs(t, err, grpcretry.ErrMaxAttempts)
	assert.Equal(t, 3, c.attempts())
	assert.ErrorIs(t, rpctypes.Error(err), rpctypes.ErrNoSpace)
}
