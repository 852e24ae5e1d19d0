//go:build soak

package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

const (
	callKey      = "call-id"
	attemptKey   = "attempt"
	subscribeKey = "subscribe"
	stampSize    = 16
)

func oneIn(n int) bool { return rand.N(n) == 0 }

// stamp overwrites payload with bytes that only this message of this call has.
func stamp(payload []byte, call, id int64) []byte {
	binary.BigEndian.PutUint64(payload, uint64(call))
	binary.BigEndian.PutUint64(payload[8:], uint64(id))
	for n := stampSize; n < len(payload); n *= 2 {
		copy(payload[n:], payload[:n])
	}
	return payload
}

// A message is a request or a response.
type message interface {
	GetId() int64
	GetPayload() []byte
}

// expect records a wrong result unless m is that message of that call.
func (l *ledger) expect(m message, call, id int64) {
	if want := stamp(make([]byte, max(len(m.GetPayload()), stampSize)), call, id); m.GetId() != id {
		l.wrong(call, "%T %d where %d belongs", m, m.GetId(), id)
	} else if !bytes.Equal(m.GetPayload(), want) {
		l.wrong(call, "%T %d has another's payload", m, id)
	}
}

// service checks what it is sent, and fails or stalls at random. Unlike
// testserver, it keeps nothing of an attempt.
type service struct {
	testpb.UnimplementedTestServiceServer
	book *ledger
	ward *ward
}

// A run is one attempt at the server.
type run struct {
	ctx     context.Context
	book    *ledger
	call    int64
	attempt int64
}

func (s *service) begin(ctx context.Context) (*run, error) {
	call, err := strconv.ParseInt(metadata.ValueFromIncomingContext(ctx, callKey)[0], 10, 64)
	if err != nil {
		return nil, err
	}
	r := &run{ctx, s.book, call, int64(s.book.entries[call].runs.Add(1))}
	s.book.count("all: attempts at the server")
	if oneIn(20) {
		if err := testserver.Sleep(ctx, rand.N(time.Second)); err != nil {
			return nil, err
		}
	}
	if err := s.ward.check(ctx); err != nil {
		return nil, err
	}
	// A failure here has no headers, and any later one has.
	if err := r.mishap(10); err != nil {
		return nil, err
	}
	md := metadata.Pairs(attemptKey, strconv.FormatInt(r.attempt, 10))
	// These fail only on a stream that is dead, which the next step finds.
	_, _ = grpc.SetHeader(ctx, md), grpc.SetTrailer(ctx, md)
	return r, nil
}

// mishap returns a retryable failure one time in n.
func (r *run) mishap(n int) error {
	if !oneIn(n) {
		return nil
	}
	if oneIn(4) {
		_ = grpc.SetTrailer(r.ctx, metadata.Pairs("grpc-retry-pushback-ms", strconv.Itoa(rand.N(50))))
		return status.Error(codes.ResourceExhausted, "mishap")
	}
	return status.Error(codes.Unavailable, "mishap")
}

func (r *run) response(id int64) *testpb.Response {
	return &testpb.Response{Id: id, Payload: stamp(make([]byte, 4*stampSize), r.call, id), Attempt: r.attempt}
}

type (
	sender[M any]   interface{ Send(*M) error }
	receiver[M any] interface{ Recv() (*M, error) }
)

func (r *run) send(stream sender[testpb.Response], id int64) error {
	if err := r.mishap(40); err != nil {
		return err
	}
	return stream.Send(r.response(id))
}

func (r *run) list(stream sender[testpb.Response], req *testpb.Request) error {
	r.book.expect(req, r.call, 1)
	for id := req.GetAfter() + 1; id <= req.GetLast(); id++ {
		if err := r.send(stream, id); err != nil {
			return err
		}
	}
	return r.mishap(20)
}

// read passes each request to handle. Every request says how many there are, so
// a half-close that comes early shows here even if its answer is lost.
func (r *run) read(stream receiver[testpb.Request], handle func(*testpb.Request) error) error {
	for id, last := int64(1), int64(1); ; id++ {
		req, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			if id != last+1 {
				r.book.wrong(r.call, "half-closed after %d of %d requests", id-1, last)
			}
			return r.mishap(20)
		}
		if err != nil {
			return err
		}
		r.book.expect(req, r.call, id)
		last = req.GetLast()
		if err := handle(req); err != nil {
			return err
		}
	}
}

func (s *service) Unary(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	r, err := s.begin(ctx)
	if err != nil {
		return nil, err
	}
	s.book.expect(req, r.call, 1)
	return r.response(1), r.mishap(20)
}

func (s *service) ServerStream(req *testpb.Request, stream grpc.ServerStreamingServer[testpb.Response]) error {
	r, err := s.begin(stream.Context())
	if err != nil {
		return err
	}
	return r.list(stream, req)
}

// ClientStream answers with the number of requests as the id.
func (s *service) ClientStream(stream grpc.ClientStreamingServer[testpb.Request, testpb.Response]) error {
	r, err := s.begin(stream.Context())
	if err != nil {
		return err
	}
	var received int64
	err = r.read(stream, func(*testpb.Request) error {
		received++
		return r.mishap(40)
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(r.response(received))
}

// Bidi echoes, or lists for a call that has subscribeKey.
func (s *service) Bidi(stream grpc.BidiStreamingServer[testpb.Request, testpb.Response]) error {
	r, err := s.begin(stream.Context())
	if err != nil {
		return err
	}
	if metadata.ValueFromIncomingContext(r.ctx, subscribeKey) == nil {
		return r.read(stream, func(req *testpb.Request) error { return r.send(stream, req.GetId()) })
	}
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	return r.list(stream, req)
}
