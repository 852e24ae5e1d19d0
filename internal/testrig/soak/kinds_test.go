//go:build soak

package soak

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

// A kind is a way to call. run records any wrong result, and returns the call's error.
type kind struct {
	name       string
	run        func(*call) error
	opts       []grpc.CallOption
	atMostOnce bool
}

var kinds = []kind{
	{name: "unary", run: (*call).unary},
	{name: "unary, hedged", run: (*call).unary, opts: []grpc.CallOption{grpcretry.WithHedging(50 * time.Millisecond)}},
	{name: "unary, adaptively hedged", run: (*call).unary, opts: []grpc.CallOption{grpcretry.WithAdaptiveHedging(0.7)}},
	{name: "unary, at most once", run: (*call).unary, atMostOnce: true},
	{name: "server stream", run: (*call).list},
	{name: "server stream, resumed", run: (*call).list, opts: resuming},
	{name: "upload", run: (*call).upload},
	{name: "upload, at most once", run: (*call).upload, atMostOnce: true},
	{name: "bidi, in turns", run: (*call).echoInTurns},
	{name: "bidi, concurrent", run: (*call).echoConcurrently},
	{name: "bidi, resumed", run: (*call).subscribe, opts: resuming},
}

var resuming = []grpc.CallOption{grpcretry.WithResume(func(req *testpb.Request, got *testpb.Response) grpcretry.Progress {
	if req.After = got.GetId(); req.After == req.GetLast() {
		return grpcretry.Complete
	}
	return grpcretry.Resumable
})}

// newRequest is now and then large enough for its stream to meet flow control,
// and to pass the replay limit.
func (c *call) newRequest() *testpb.Request {
	size := 4 * stampSize
	if oneIn(25) {
		size = 32 << 10
	}
	return &testpb.Request{Id: 1, Last: c.last, Payload: stamp(make([]byte, size), c.id, 1)}
}

// send reuses req, which a replay must not notice.
func (c *call) send(stream sender[testpb.Request], req *testpb.Request, id int64) bool {
	req.Id = id
	stamp(req.GetPayload(), c.id, id)
	err := stream.Send(req)
	if err != nil && !errors.Is(err, io.EOF) {
		c.book.wrong(c.id, "Send returned %v, which is for Recv to report", err)
	}
	return err == nil
}

// sendAll stops at a failure. Its callers half-close even so, as real ones do,
// and that must never reach a server that lacks a message.
func (c *call) sendAll(stream sender[testpb.Request]) {
	req := c.newRequest()
	for id := int64(1); id <= c.last && c.send(stream, req, id); id++ {
		if oneIn(4) {
			time.Sleep(rand.N(20 * time.Millisecond)) // so that Send is first to see some failures
		}
	}
}

// receiveAll checks that the responses are 1 to last, or on failure a prefix of
// those. It calls before ahead of each Recv, and returns the first response.
func (c *call) receiveAll(stream receiver[testpb.Response], before func(id int64)) (first *testpb.Response, err error) {
	for id := int64(1); ; id++ {
		// Some callers walk away, and never read the end of the stream.
		if c.cancel != nil && oneIn(20) {
			c.cancel()
			return first, status.FromContextError(c.ctx.Err()).Err()
		}
		before(id)
		resp, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			if id != c.last+1 {
				c.book.wrong(c.id, "clean end after %d of %d responses", id-1, c.last)
			}
			return first, nil
		}
		if err != nil {
			return first, err
		}
		c.book.expect(resp, c.id, id)
		if id == 1 {
			first = resp
		}
	}
}

func nothing(int64) {}

// expectSameAttempt checks that md came with resp, if there is one.
func (c *call) expectSameAttempt(what string, md metadata.MD, resp *testpb.Response) {
	if got := md.Get(attemptKey); resp != nil && !slices.Equal(got, []string{strconv.FormatInt(resp.GetAttempt(), 10)}) {
		c.book.wrong(c.id, "%s of attempt %v with a response of attempt %d", what, got, resp.GetAttempt())
	}
}

// single checks a call that has one response.
func (c *call) single(id int64, do func(opts ...grpc.CallOption) (*testpb.Response, error)) error {
	var header, trailer metadata.MD
	resp, err := do(append(c.opts, grpc.Header(&header), grpc.Trailer(&trailer))...)
	if err == nil {
		c.book.expect(resp, c.id, id)
		c.expectSameAttempt("header", header, resp)
		c.expectSameAttempt("trailer", trailer, resp)
	}
	return err
}

func (c *call) unary() error {
	req := c.newRequest()
	defer clear(req.GetPayload()) // races with any attempt that outlives the call
	return c.single(1, func(opts ...grpc.CallOption) (*testpb.Response, error) {
		return c.Unary(c.ctx, req, opts...)
	})
}

func (c *call) upload() error {
	return c.single(c.last, func(opts ...grpc.CallOption) (*testpb.Response, error) {
		stream, err := c.ClientStream(c.ctx, opts...)
		if err != nil {
			return nil, err
		}
		c.sendAll(stream)
		return stream.CloseAndRecv()
	})
}

func (c *call) list() error {
	stream, err := c.ServerStream(c.ctx, c.newRequest(), c.opts...)
	if err == nil {
		_, err = c.receiveAll(stream, nothing)
	}
	return err
}

func (c *call) subscribe() error {
	stream, err := c.Bidi(metadata.AppendToOutgoingContext(c.ctx, subscribeKey, "true"), c.opts...)
	if err != nil {
		return err
	}
	return c.concurrently(stream, func() { c.send(stream, c.newRequest(), 1) })
}

func (c *call) echoInTurns() error {
	stream, err := c.Bidi(c.ctx, c.opts...)
	if err != nil {
		return err
	}
	req := c.newRequest()
	_, err = c.receiveAll(stream, func(id int64) {
		if id > c.last || !c.send(stream, req, id) {
			_ = stream.CloseSend() // Recv has the outcome
		}
	})
	return err
}

func (c *call) echoConcurrently() error {
	stream, err := c.Bidi(c.ctx, c.opts...)
	if err != nil {
		return err
	}
	return c.concurrently(stream, func() {
		c.sendAll(stream)
		_ = stream.CloseSend() // Recv has the outcome
	})
}

// concurrently receives while other goroutines send, ask for headers and read
// the stream's context.
func (c *call) concurrently(stream grpc.BidiStreamingClient[testpb.Request, testpb.Response], send func()) error {
	var others sync.WaitGroup
	var header metadata.MD
	others.Go(send)
	asksForHeader := oneIn(2)
	if asksForHeader {
		others.Go(func() { header, _ = stream.Header() })
	}
	if oneIn(4) {
		others.Go(func() {
			if _, ok := peer.FromContext(stream.Context()); !ok {
				c.book.wrong(c.id, "no peer in the stream's context")
			}
			<-stream.Context().Done()
		})
	}
	first, err := c.receiveAll(stream, nothing)
	others.Wait()
	// Headers commit the stream, but a resumed one may answer from a later attempt.
	if asksForHeader && !c.resumed.Load() {
		c.expectSameAttempt("header", header, first)
	}
	return err
}
