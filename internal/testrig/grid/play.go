package grid

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/testrig/scenario"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A Player puts one client through a scenario at so many calls a second.
type Player func(s scenario.Scenario, rate int) (scenario.Result, error)

// Play runs the cell once, on a clock of its own.
func (c Cell) Play(t *testing.T, p Player) (result scenario.Result) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		var err error
		result, err = p(c.Fault.Under(c.Traffic), c.Traffic.Rate)
		require.NoError(t, err)
	})
	return result
}

// GRPC makes calls of one shape from a client.
func GRPC(shape scenario.Shape, client scenario.Client) Player {
	return func(s scenario.Scenario, rate int) (scenario.Result, error) { return s.Of(shape).Run(rate, client) }
}

// HTTP makes requests from a client.
func HTTP(client scenario.HTTPClient) Player {
	return func(s scenario.Scenario, rate int) (scenario.Result, error) { return s.RunHTTP(rate, client), nil }
}

// Controls are the clients that another is compared with.
type Controls struct{ plain, unretried Player }

// GRPCControls make calls of one shape on bare connections.
func GRPCControls(shape scenario.Shape) Controls {
	bare := func() []grpc.DialOption { return nil }
	plain := func(ctx context.Context, c testpb.TestServiceClient, opts ...grpc.CallOption) error {
		return scenario.RetryPlainly(ctx, func(ctx context.Context) error { return shape(ctx, c, opts...) })
	}
	return Controls{GRPC(plain, bare), GRPC(shape, bare)}
}

// HTTPControls make requests with net/http alone.
func HTTPControls() Controls {
	plain := func(base http.RoundTripper) func(context.Context) error {
		get := scenario.Get(base)
		return func(ctx context.Context) error { return scenario.RetryPlainly(ctx, get) }
	}
	return Controls{HTTP(plain), HTTP(scenario.Get)}
}

// A Baseline is how the controls fared in a cell.
type Baseline struct{ plain, unretried scenario.Result }

// Baseline plays those controls that the cell's rules need.
func (c Cell) Baseline(t *testing.T, controls Controls) (b Baseline) {
	t.Helper()
	if c.Fault.kind != lasting || c.Traffic.Workers > 0 {
		b.plain = c.Play(t, controls.plain)
	}
	if c.Fault.kind == overload {
		b.unretried = c.Play(t, controls.unretried)
	}
	return b
}
