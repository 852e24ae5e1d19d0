package grpcretry_test

// These tests build random chains of services, and count how often each write runs.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/httpserver"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// A plannedService is a handler's plan. It makes its calls, and then answers.
type plannedService struct {
	Calls     []*plannedCall
	FansOut   bool   // makes its calls at once, where others stop at the first failure
	Shrugs    bool   // ignores its calls' failures
	Handling  string // of a call's error
	Forwards  bool   // copies its calls' trailers
	Failure   string // its own, if the calls give it none
	OwnDelay  bool   // sets pushback of its own
	Shape     string
	Protected bool // has the server interceptors
	Recovers  bool // its own failure happens only on its first attempt
}

// A plannedCall goes to another service, or else is an HTTP request.
type plannedCall struct {
	Service *plannedService
	Answer  string // of the HTTP server
	Limit   string
	IsWrite bool // AtMostOnce or a POST
	InDo    bool
}

var (
	ownFailures = map[string]error{
		"none": nil, "none either": nil,
		"Unavailable": down.Err, "Internal": fail(codes.Internal).Err, "NotFound": fail(codes.NotFound).Err,
		"RetryInfo": retryInfo(5 * ms).Err, "long RetryInfo": retryInfo(time.Hour).Err,
		"ErrRateLimited": grpcretry.ErrRateLimited, "UpstreamError": &grpcretry.UpstreamError{Code: 429, RetryAfter: 5 * ms},
		"truncated JSON": errTruncatedJSON, "plain": errors.New("no such row"),
	}
	httpAnswers = map[string]http.HandlerFunc{
		"200": reply200, "404": reply(404, ""), "500": reply500, "429": reply(429, ""), "429 for an hour": reply(429, "", "Retry-After", "3600"),
		"hang-up": hangUp, "broken body": brokenBody, "timeout": neverAnswers,
	}
	attemptLimits = map[string]grpcretry.Option{
		"three": grpcretry.WithMaxAttempts(3), "two": grpcretry.WithMaxAttempts(2), "one": grpcretry.WithMaxAttempts(1), "off": grpcretry.Disable(),
	}
	// briskly keeps a whole chain well within the 10 s for which a failure is remembered.
	briskly = options{noJitter, grpcretry.WithBackoff(2*ms, 2*ms), grpcretry.WithReconnectWait(0)}
)

func anyKey[V any](dice *rand.Rand, m map[string]V) string {
	return slices.Sorted(maps.Keys(m))[dice.IntN(len(m))]
}

// planService returns a random service, followed by all those below it.
func planService(dice *rand.Rand, depth int) []*plannedService {
	oneIn := func(n int) bool { return dice.IntN(n) == 0 }
	s := &plannedService{
		FansOut: oneIn(2), Shrugs: oneIn(5), Handling: anyKey(dice, handlings), Forwards: oneIn(3), Failure: anyKey(dice, ownFailures),
		OwnDelay: oneIn(6), Shape: []string{"unary", "server stream"}[dice.IntN(2)], Protected: oneIn(2), Recovers: oneIn(4),
	}
	all := []*plannedService{s}
	for range min(depth, 1+dice.IntN(2)) {
		c := &plannedCall{Limit: anyKey(dice, attemptLimits), InDo: oneIn(4)}
		if oneIn(3) {
			c.Answer, c.IsWrite = anyKey(dice, httpAnswers), !oneIn(4)
		} else {
			below := planService(dice, depth-1)
			c.Service, c.IsWrite = below[0], oneIn(max(1, 2*depth-2))
			all = append(all, below...)
		}
		s.Calls = append(s.Calls, c)
	}
	return all
}

// A chainRun is one call to the first service of a plan, and what came of it.
type chainRun struct {
	t *testing.T

	mu   sync.Mutex
	runs map[*plannedCall]int // of each write
	// A write is hidden once a service has answered for it with a success or a code that blames
	// the request. Neither carries pushback, so only a caller that used AtMostOnce knows of it.
	hidden map[*plannedCall]bool
	// These services returned an error that asks for a retry, and made no write that would forbid one.
	askedForRetry map[*plannedService]bool
}

func runChain(t *testing.T, first *plannedService, dial []grpc.DialOption) *chainRun {
	t.Helper()
	r := &chainRun{runs: map[*plannedCall]int{}, hidden: map[*plannedCall]bool{}, askedForRetry: map[*plannedService]bool{}}
	synctest.Test(t, func(t *testing.T) {
		r.t = t
		_ = shapes[first.Shape](t.Context(), r.serve(&plannedCall{Service: first}, true, dial))
	})
	return r
}

func (r *chainRun) count(c *plannedCall) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.IsWrite {
		r.runs[c]++
	}
}

// writesBelowLocked returns the writes that have run in s or further down.
func (r *chainRun) writesBelowLocked(s *plannedService) (writes []*plannedCall) {
	for _, c := range s.Calls {
		if r.runs[c] > 0 {
			writes = append(writes, c)
		}
		if c.Service != nil {
			writes = append(writes, r.writesBelowLocked(c.Service)...)
		}
	}
	return writes
}

func (r *chainRun) noteReply(c *plannedCall, isFirst bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if (err == nil || status.Code(err) == codes.NotFound) && !c.IsWrite && !isFirst {
		for _, write := range r.writesBelowLocked(c.Service) {
			r.hidden[write] = true
		}
	}
	wrote := slices.ContainsFunc(c.Service.Calls, func(call *plannedCall) bool { return r.runs[call] > 0 })
	asks := errors.Is(err, grpcretry.ErrRateLimited) || errors.As(err, new(*grpcretry.UpstreamError)) || errors.As(err, new(*grpcretry.Error))
	if _, hasStatus := status.FromError(err); asks && !hasStatus && !wrote {
		r.askedForRetry[c.Service] = true
	}
}

// serve starts the service that c calls, and returns a client of it.
func (r *chainRun) serve(c *plannedCall, isFirst bool, dial []grpc.DialOption) *rig {
	s := c.Service
	var calls []func(context.Context) error
	for _, next := range s.Calls {
		calls = append(calls, r.caller(s, next))
	}
	m := new(middle)
	m.work = func(ctx context.Context) error {
		r.count(c)
		err := s.makeCalls(ctx, calls)
		if err == nil && (!s.Recovers || m.calls.Load() == 1) {
			err = ownFailures[s.Failure]
		}
		if s.OwnDelay {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "3"))
		}
		r.noteReply(c, isFirst, err)
		return err
	}
	var server []grpc.ServerOption
	if s.Protected {
		server = serverInterceptors
	}
	return dialRig(r.t, testserver.Start(steps()), append(slices.Clip(dial), m.serve(r.t, server...))...)
}

func (s *plannedService) makeCalls(ctx context.Context, calls []func(context.Context) error) error {
	errs := make([]error, len(calls))
	var running sync.WaitGroup
	for i, call := range calls {
		running.Go(func() { errs[i] = call(ctx) })
		if !s.FansOut {
			running.Wait()
			if errs[i] != nil && !s.Shrugs {
				break
			}
		}
	}
	running.Wait()
	if err := errors.Join(errs...); err != nil && !s.Shrugs {
		return handlings[s.Handling](err)
	}
	return nil
}

// caller returns the function with which s makes c.
func (r *chainRun) caller(s *plannedService, c *plannedCall) func(context.Context) error {
	opts := append(slices.Clip(briskly), attemptLimits[c.Limit])
	var call func(context.Context) error
	if c.Service == nil {
		call = r.requester(c, opts)
	} else {
		next := r.serve(c, false, interceptors(append(opts, grpcretry.AtMostOnce(c.IsWrite))...))
		call = func(ctx context.Context) error {
			var trailer metadata.MD
			err := shapes[c.Service.Shape](ctx, next, grpc.Trailer(&trailer))
			if s.Forwards {
				_ = grpc.SetTrailer(ctx, trailer)
			}
			return err
		}
	}
	if c.InDo {
		return func(ctx context.Context) error { return grpcretry.Do(ctx, call, briskly...) }
	}
	return call
}

func (r *chainRun) requester(c *plannedCall, opts options) func(context.Context) error {
	server := httpserver.Start(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !strings.HasPrefix(c.Answer, "429") { // which says that the request was not processed
			r.count(c)
		}
		httpAnswers[c.Answer](w, req)
	}))
	r.t.Cleanup(server.Stop)
	client := &http.Client{Transport: mustNew(r.t, opts...).Transport(server.Transport()), Timeout: 20 * ms}
	return func(ctx context.Context) error {
		req := newRequest(ctx, http.MethodGet, nil)
		req.URL.Scheme = "http"
		if c.IsWrite {
			req.Method = http.MethodPost
		}
		return errorOf(fetch(client, req))
	}
}

// eachRandomChain gives test the services of each chain, first to last, and a way to call the first.
func eachRandomChain(t *testing.T, chains uint64, test func(services []*plannedService, run func() *chainRun, describe func() string)) {
	t.Helper()
	if isSlowRun() {
		chains *= 10
	}
	for seed := range chains {
		services := planService(rand.New(rand.NewPCG(seed, 0)), 3)
		dial := interceptors(briskly...)
		if seed%4 == 0 {
			dial = []grpc.DialOption{builtInRetry}
		}
		test(services, func() *chainRun { return runChain(t, services[0], dial) }, func() string {
			plan, _ := json.Marshal(services[0])
			return fmt.Sprintf("seed %d: %s", seed, plan)
		})
	}
}

func TestNoWriteRunsTwiceWithTheInterceptorsAtEveryHop(t *testing.T) {
	checked, hidden := 0, 0
	eachRandomChain(t, 300, func(services []*plannedService, run func() *chainRun, describe func() string) {
		for _, s := range services {
			s.Protected = true
		}
		r := run()
		for write, runs := range r.runs {
			if r.hidden[write] {
				hidden++
				continue
			}
			checked++
			assert.Equal(t, 1, runs, describe())
		}
	})
	assert.Greater(t, checked, 4*hidden, "the exception must stay rare")
}

func TestAddingTheInterceptorsNeverRepeatsAWriteMoreOften(t *testing.T) {
	checked, excused, spared := 0, 0, 0
	eachRandomChain(t, 100, func(services []*plannedService, run func() *chainRun, describe func() string) {
		for _, s := range services {
			s.Recovers = false // or the two runs would meet different faults
		}
		before := run()
		for i, s := range services {
			if s.Protected {
				continue
			}
			s.Protected = true
			after := run()
			s.Protected = false
			// Such an error is meant to be retried, and a service further up may repeat its writes for it.
			if after.askedForRetry[s] {
				excused++
				continue
			}
			checked++
			for write, runs := range after.runs {
				assert.LessOrEqual(t, runs, max(1, before.runs[write]), "added to service %d, %s", i, describe())
				if runs < before.runs[write] {
					spared++
				}
			}
		}
	})
	assert.Greater(t, checked, 4*excused, "the exception must stay rare")
	assert.Positive(t, spared, "some chains must repeat a write without the interceptors")
}
