package grpcretry_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

var seeds = flag.Int("seeds", repeats(300), "how many seeds the property test tries for each kind of call")

// callGoroutine matches a goroutine in a bubble that has a frame of the package, or is
// grpc's watcher of an open stream. The garbage collector's cleanups run outside bubbles.
var callGoroutine = regexp.MustCompile(`synctest bubble.*\n(.+\n)*.*(grpcretry\.|grpc\.newClientStream)`)

// A trial is one random call against one random server.
type trial struct {
	*rig
	dice  *rand.Rand
	ctx   context.Context
	opts  []grpc.CallOption
	count int // messages
	size  int
	pace  time.Duration
}

func pick[T any](dice *rand.Rand, choices ...T) T { return choices[dice.IntN(len(choices))] }

func randomStep(dice *rand.Rand) step {
	s := pick(dice, step{}, down, down, down, pushback("30"), pushback("-1"), tagged(down, "x"), fail(codes.NotFound))
	s.After, s.Delay = pick(dice, 0, 0, 1, 2, 5, 99), pick(dice, 0, 0, ms, 20*ms, 300*ms)
	return s
}

func TestRandomCallsKeepTheirPromises(t *testing.T) {
	for name, kind := range map[string]struct {
		call func(*trial) error
		opt  grpcretry.Option
	}{
		"unary":                 {(*trial).unary, noJitter},
		"hedged":                {(*trial).unary, grpcretry.WithHedging(5 * ms)},
		"server stream":         {(*trial).download, noJitter},
		"client stream":         {(*trial).send, noJitter},
		"bidi":                  {(*trial).chat, noJitter},
		"resumed server stream": {(*trial).download, resume},
		"resumed subscription":  {(*trial).watch, resume},
	} {
		for seed := range *seeds {
			runInSynctest(t, fmt.Sprint(name, " ", seed), func(t *testing.T) {
				runTrial(t, rand.New(rand.NewPCG(uint64(seed), 0)), kind.call, kind.opt)
			})
		}
	}
}

func runTrial(t *testing.T, dice *rand.Rand, call func(*trial) error, opt grpcretry.Option) {
	t.Helper()
	script := make([]step, dice.IntN(7))
	for i := range script {
		script[i] = randomStep(dice)
	}
	limit := 1 + dice.IntN(5)
	r := newRig(t, steps(script...), opt, grpcretry.WithMaxAttempts(limit), grpcretry.WithBackoff(10*ms, 50*ms),
		grpcretry.WithReplayLimit(pick(dice, 0, 1<<10, 256<<10, 256<<10)),
		pick(dice, noJitter, noJitter, grpcretry.WithAttemptTimeout(20*ms), grpcretry.WithFirstResponseTimeout(20*ms)))

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	mishap := pick(dice, nil, nil, nil, cancel, r.Cut, r.Restart, func() { _ = r.conn.Close() })
	if mishap != nil {
		defer time.AfterFunc(time.Duration(dice.IntN(40))*ms, mishap).Stop()
	}
	finishes, option := onFinish()
	err := call(&trial{
		rig: r, dice: dice, ctx: ctx, opts: []grpc.CallOption{option},
		count: 1 + dice.IntN(12), size: pick(dice, 0, 10, 5<<10, 100<<10), pace: pick(dice, 0, 0, ms, 10*ms),
	})

	require.Len(t, finishes.all(), 1)
	time.Sleep(2 * time.Minute) // for the watch on any outage to end
	// The bubble would miss a goroutine that ends only with the context or the connection.
	stacks := make([]byte, 1<<18)
	assert.NotRegexp(t, callGoroutine, string(stacks[:runtime.Stack(stacks, true)]))
	if mishap == nil { // else OnFinish may have heard of it before the last response was read
		assert.Equal(t, err, finishes.all()[0])
	}
	if opt == resume {
		assertEachRunWithin(t, r.Attempts(), limit)
	} else {
		assert.LessOrEqual(t, r.Count(), limit)
	}
	for _, a := range r.Attempts() {
		assert.Equal(t, upTo(len(a.Requests)), idsOf(a.Requests), "requests of attempt %d", a.Number)
	}
}

// assertEachRunWithin checks the attempts that ask for the same place in a stream.
func assertEachRunWithin(t *testing.T, attempts []testserver.Attempt, limit int) {
	t.Helper()
	runs := map[int64]int{}
	for _, a := range attempts {
		if len(a.Requests) > 0 {
			runs[a.Requests[0].GetAfter()]++
			assert.LessOrEqual(t, runs[a.Requests[0].GetAfter()], limit)
		}
	}
}

func (x *trial) request() *testpb.Request {
	return &testpb.Request{Id: 1, Last: int64(x.count), Payload: make([]byte, x.size)}
}

func (x *trial) unary() error {
	req, reply := &testpb.Request{Id: 1, Payload: make([]byte, x.size)}, &testpb.Response{}
	err := x.conn.Invoke(x.ctx, unaryMethod, req, reply, x.opts...)
	if err == nil {
		assert.EqualValues(x.t, 1, reply.GetId())
		assert.Len(x.t, reply.GetPayload(), x.size)
	} else {
		assert.Zero(x.t, reply.GetId())
	}
	req.Reset() // for the race detector
	reply.Reset()
	return err
}

// meddle uses the rest of the stream's methods, from another goroutine.
func (x *trial) meddle(stream grpc.ClientStream) (wait func()) {
	var meddler sync.WaitGroup
	pause, act := pick(x.dice, 0, ms, 15*ms), pick(x.dice,
		func() {}, func() {}, func() { _, _ = stream.Header() }, func() { stream.Context().Value(x) })
	meddler.Go(func() {
		time.Sleep(pause)
		act()
	})
	return meddler.Wait
}

// receive checks that the ids are a prefix of those due, and all of them on success.
func (x *trial) receive(stream receiver) error {
	time.Sleep(pick(x.dice, 0, 0, 30*ms))
	ids, err := drain(stream)
	assert.Equal(x.t, upTo(len(ids)), ids)
	if err == nil {
		assert.Len(x.t, ids, x.count)
	}
	return err
}

func (x *trial) download() error {
	stream, err := x.ServerStream(x.ctx, x.request(), x.opts...)
	if err != nil {
		return err
	}
	defer x.meddle(stream)()
	return x.receive(stream)
}

func (x *trial) watch() error {
	stream, err := x.Bidi(x.ctx, x.opts...)
	if err != nil {
		return err
	}
	defer x.meddle(stream)()
	_ = stream.Send(x.request()) // Recv has the outcome
	return x.receive(stream)
}

func (x *trial) send() error {
	stream, err := x.ClientStream(x.ctx, x.opts...)
	if err != nil {
		return err
	}
	defer x.meddle(stream)()
	sendErr := sendAll(stream, x.count, x.size, x.pace)
	resp, err := stream.CloseAndRecv()
	if err == nil {
		assert.NoError(x.t, sendErr)
		assert.Equal(x.t, upTo(x.count), resp.GetIds())
	}
	return err
}

func (x *trial) chat() error {
	stream, err := x.Bidi(x.ctx, x.opts...)
	if err != nil {
		return err
	}
	defer x.meddle(stream)()
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		_ = sendAll(stream, x.count, x.size, x.pace) // Recv has the outcome
		_ = stream.CloseSend()
	})
	return x.receive(stream)
}
