package interop

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/httpserver"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

type (
	connectRequest  = connect.Request[testpb.Request]
	connectResponse = connect.Response[testpb.Response]
	connectClient   = connect.Client[testpb.Request, testpb.Response]
)

var noSideEffects = connect.WithIdempotency(connect.IdempotencyNoSideEffects)

// A connectRig is a connect-go server that echoes ids, and an HTTP client of it.
type connectRig struct {
	*httpserver.Server
	http *http.Client

	arrivals  atomic.Int32
	failFirst connect.Code // zero for none
	backendAt time.Time    // until then, it answers as a proxy with no backend
}

func newConnectRig(t *testing.T, failFirst connect.Code) *connectRig {
	t.Helper()
	r, mux := &connectRig{failFirst: failFirst}, http.NewServeMux()
	fault := func() error {
		if r.failFirst != 0 && r.arrivals.Load() == 1 {
			return connect.NewError(r.failFirst, errors.New("not now"))
		}
		return nil
	}
	mux.Handle("/s/Unary", connect.NewUnaryHandler("/s/Unary", func(_ context.Context, req *connectRequest) (*connectResponse, error) {
		return connect.NewResponse(&testpb.Response{Id: req.Msg.GetId()}), fault()
	}, noSideEffects))
	mux.Handle("/s/Bidi", connect.NewBidiStreamHandler("/s/Bidi", func(_ context.Context, s *connect.BidiStream[testpb.Request, testpb.Response]) error {
		req, err := s.Receive()
		if err = errors.Join(err, fault()); err != nil {
			return err
		}
		return s.Send(&testpb.Response{Id: req.GetId()})
	}))
	r.Server = httpserver.StartTLS(true, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if r.arrivals.Add(1); time.Now().Before(r.backendAt) {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		mux.ServeHTTP(w, req)
	}))
	t.Cleanup(r.Stop)
	retrier, err := grpcretry.New(grpcretry.WithCallTimeout(5 * time.Second))
	require.NoError(t, err)
	r.http = &http.Client{Transport: retrier.Transport(r.Transport())}
	return r
}

func (r *connectRig) client(method string, opts ...connect.ClientOption) *connectClient {
	return connect.NewClient[testpb.Request, testpb.Response](r.http, "https://example.com/s/"+method, opts...)
}

func connectUnary(key string, opts ...connect.ClientOption) func(*testing.T, *connectRig) error {
	return func(t *testing.T, r *connectRig) error {
		req := connect.NewRequest(&testpb.Request{Id: 7})
		if key != "" {
			req.Header().Set("Idempotency-Key", key)
		}
		resp, err := r.client("Unary", opts...).CallUnary(t.Context(), req)
		if err == nil {
			assert.EqualValues(t, 7, resp.Msg.GetId())
		}
		return err
	}
}

func connectBidi(t *testing.T, r *connectRig) error {
	stream := r.client("Bidi").CallBidiStream(t.Context())
	_ = stream.Send(&testpb.Request{Id: 7}) // Receive has the outcome
	resp, err := stream.Receive()
	if err == nil {
		assert.EqualValues(t, 7, resp.GetId())
	}
	return errors.Join(err, stream.CloseRequest(), stream.CloseResponse())
}

func TestConnectThroughTransport(t *testing.T) {
	byStatus := []connect.Code{connect.CodeUnavailable, connect.CodeResourceExhausted, connect.CodeInternal, connect.CodeUnknown}
	for name, c := range map[string]struct {
		call            func(*testing.T, *connectRig) error
		retried         []connect.Code
		waitsForBackend bool
	}{
		"GET":             {connectUnary("", connect.WithHTTPGet(), noSideEffects), byStatus, true},
		"POST with a key": {connectUnary("k"), byStatus, true},
		"POST":            {connectUnary(""), []connect.Code{connect.CodeResourceExhausted}, false},
		"gRPC with a key": {connectUnary("k", connect.WithGRPC()), nil, true},
		"gRPC-Web":        {connectUnary("", connect.WithGRPCWeb()), nil, false},
		"bidi":            {connectBidi, nil, false},
	} {
		run := func(fault string, test func(*testing.T)) {
			t.Run(name+"/"+fault, func(t *testing.T) { synctest.Test(t, test) })
		}
		for _, code := range append(byStatus, connect.CodeNotFound) {
			run(code.String(), func(t *testing.T) {
				r := newConnectRig(t, code)
				if err := c.call(t, r); slices.Contains(c.retried, code) {
					assert.NoError(t, err)
					assert.EqualValues(t, 2, r.arrivals.Load())
				} else {
					assert.Equal(t, code, connect.CodeOf(err))
					assert.EqualValues(t, 1, r.arrivals.Load())
				}
			})
		}
		run("a restart", func(t *testing.T) {
			r := newConnectRig(t, 0)
			require.NoError(t, c.call(t, r))
			r.Stop()
			synctest.Wait()
			time.AfterFunc(1500*time.Millisecond, r.Restart)
			assert.NoError(t, c.call(t, r))
			assert.EqualValues(t, 2, r.arrivals.Load())
		})
		run("a proxy with no backend", func(t *testing.T) {
			r := newConnectRig(t, 0)
			require.NoError(t, c.call(t, r))
			r.backendAt = time.Now().Add(1500 * time.Millisecond)
			if err := c.call(t, r); c.waitsForBackend {
				assert.NoError(t, err)
				assert.EqualValues(t, 1+3+3, r.arrivals.Load(), "three ordinary attempts, then one each time the gap doubles")
			} else {
				assert.Equal(t, connect.CodeUnavailable, connect.CodeOf(err))
				assert.EqualValues(t, 1+1, r.arrivals.Load())
			}
		})
	}
}
