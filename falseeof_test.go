package grpcretry_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var builtInRetry = grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 2,
	"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`)

// slowStart lets the server fail an attempt before grpc has sent its request.
type slowStart struct{}

func (slowStart) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (slowStart) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (slowStart) HandleConn(context.Context, stats.ConnStats)                       {}

func (slowStart) HandleRPC(_ context.Context, s stats.RPCStats) {
	if _, ok := s.(*stats.OutHeader); ok {
		time.Sleep(ms)
	}
}

// When an attempt dies inside grpc-go's own retry, grpc-go reports io.EOF.
func TestGRPCsFalseEOFIsNeverSuccess(t *testing.T) {
	dial := []grpc.DialOption{builtInRetry, grpc.WithStatsHandler(slowStart{})}
	for name, script := range map[string][]step{
		"bare, while replaying":   {swallowThenFail(1), fail(codes.ResourceExhausted)},
		"wrapped, when exhausted": {down, down},
	} {
		runInSynctest(t, name+": grpc-go alone", func(t *testing.T) {
			r := dialRig(t, testserver.Start(steps(script...)), dial...)
			err := r.call()
			require.Error(t, err)
			r.saw(2)
			skipIfFixed(t, errors.Is(err, io.EOF))
		})
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				r := dialRig(t, testserver.Start(steps(append(script, script...)...)), append(interceptors(), dial...)...)
				finishes, option := onFinish()
				err := call(t.Context(), r, grpcretry.WithMaxAttempts(1), option)
				require.ErrorIs(t, err, grpcretry.ErrMaxAttempts)
				assert.NotErrorIs(t, err, io.EOF)
				assert.Equal(t, []error{err}, finishes.all())
				r.saw(2)

				require.NoError(t, call(t.Context(), r))
				r.saw(5)
			})
		})
	}
	runInSynctest(t, "a committed upload that is never read still finishes", func(t *testing.T) {
		r := dialRig(t, testserver.Start(always(after(2*time.Minute, down))), append(interceptors(), builtInRetry)...)
		finishes, option := onFinish()
		require.ErrorIs(t, sendAll(r.open(uploadMethod, option), 99, 1, 7*time.Second), io.EOF)
		require.Len(t, finishes.all(), 1)
		assert.ErrorIs(t, finishes.all()[0], down.Err)
		r.saw(2)
	})
	runInSynctest(t, "a stream that is truly empty", func(t *testing.T) {
		r := newRig(t, steps())
		_, err := r.list(0).Recv()
		assert.Equal(t, io.EOF, err)
		r.saw(1)
	})
	runInSynctest(t, "two responses to a unary call", func(t *testing.T) {
		r := newRig(t, always(step{Handle: func(s testserver.Stream) error {
			_ = s.Send(&testpb.Response{})
			return s.Send(&testpb.Response{})
		}}), grpcretry.AtMostOnce(true), grpcretry.WithRetryCodes(codes.Internal))
		for _, name := range []string{"unary", "client stream"} {
			finishes, option := onFinish()
			assertGaveUp(t, shapes[name](t.Context(), r, option), grpcretry.ErrMaybeSent, 1, codes.Internal)
			assert.Len(t, finishes.all(), 1)
		}
		r.saw(2)
	})
}
