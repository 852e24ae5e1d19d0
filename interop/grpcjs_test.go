package interop

import (
	"context"
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// findGrpcJS returns the path of node, once it has checked for the package.
func findGrpcJS(t *testing.T) string {
	t.Helper()
	node := findProgram(t, "node", "nodejs npm")
	if _, err := os.Stat("grpcjs/node_modules/@grpc/grpc-js"); err != nil {
		missing(t, "grpc-js", "npm ci --prefix interop/grpcjs")
	}
	return node
}

// dialGrpcJS returns a client of a new grpcjs/server.js, which says what it does.
func dialGrpcJS(t *testing.T) *client {
	t.Helper()
	node := findGrpcJS(t)
	addr := freeAddrs(t, 1)[0]
	startProcess(t, addr, node, "grpcjs/server.js", addr)
	return dial(t, addr, interceptors()...)
}

// An arrival is the server's record of an attempt.
type arrival struct {
	AtMs     float64
	Previous string // every value of grpc-previous-rpc-attempts
}

func arrivals(t *testing.T, resp *testpb.Response, want int) (record []arrival) {
	t.Helper()
	require.NoError(t, json.Unmarshal(resp.GetPayload(), &record))
	require.Len(t, record, want, "attempts at the server")
	return record
}

func askingForPushback(t *testing.T, value string) context.Context {
	t.Helper()
	return metadata.AppendToOutgoingContext(bounded(t), "x-pushback", value)
}

func TestGrpcJSPushbackReplacesBackoff(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		// This backoff would outlast the deadline, so only pushback leads to a retry.
		resp, err := call(askingForPushback(t, "400"), dialGrpcJS(t), &testpb.Request{Id: 1},
			grpcretry.WithBackoff(2*patience, 2*patience))
		require.NoError(t, err)

		record := arrivals(t, resp, 2)
		gap := record[1].AtMs - record[0].AtMs
		assert.GreaterOrEqual(t, gap, 400.0)
		t.Logf("asked for 400 ms, retried after %.0f ms", gap)
	})
}

func TestGrpcJSPushbackEndsCall(t *testing.T) {
	for name, value := range map[string]string{"negative": "-1", "malformed": "soon", "too long": "61000"} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				c := dialGrpcJS(t)
				_, err := call(askingForPushback(t, value), c, &testpb.Request{Id: 1})

				assert.ErrorIs(t, err, grpcretry.ErrPushback)
				assertStatus(t, err, codes.ResourceExhausted, "over quota")
				assert.Equal(t, 1, c.attempts())
			})
		})
	}
}

func TestGrpcJSSizeLimitIsAttemptedOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		size int
		opts []grpc.CallOption
		text string
	}{
		"request":            {size: 8192, text: "Received message larger than max"},
		"compressed request": {size: 8192, opts: []grpc.CallOption{grpc.UseCompressor(gzip.Name)}, text: "decompresses to a size larger than"},
		"response":           {size: 2048, text: "Sent message larger than max"},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				c := dialGrpcJS(t)
				_, err := call(bounded(t), c, &testpb.Request{Payload: make([]byte, tc.size)}, tc.opts...)

				assertStatus(t, err, codes.ResourceExhausted, tc.text)
				assertOnlyAttempt(t, c, err)
			})
		})
	}
}

func TestGrpcJSSeesAttemptHeader(t *testing.T) {
	eachShape(t, func(t *testing.T, call shape) {
		resp, err := call(bounded(t), dialGrpcJS(t), &testpb.Request{Id: 2})
		require.NoError(t, err)

		for i, a := range arrivals(t, resp, 3) {
			assert.Equal(t, []string{"", "1", "2"}[i], a.Previous)
		}
	})
}
