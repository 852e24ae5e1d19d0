package steer_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func TestHealthyReplicasAreTakenInTurn(t *testing.T) {
	runInSynctest(t, "three", func(t *testing.T) {
		s := serve(t, 3, healthy, grpcretry.DialOptions()...)
		for lap := 1; lap <= 20; lap++ {
			for i := range 3 {
				require.NoError(t, s.unary(t.Context(), i))
			}
			require.Equal(t, []int{lap, lap, lap}, s.Counts())
		}
	})
}

// obey does what the request says: it waits After milliseconds, and ends with the code Last.
func obey(int, attempt) step {
	return step{Handle: func(stream testserver.Stream) error {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := testserver.Sleep(stream.Context(), time.Duration(req.GetAfter())*time.Millisecond); err != nil {
			return err
		}
		if req.GetLast() != 0 {
			return testserver.Fail(codes.Code(req.GetLast())).Err
		}
		return stream.Send(&testpb.Response{})
	}}
}

// An order is one call to obey.
type order struct {
	method  string
	takes   time.Duration
	code    codes.Code
	timeout time.Duration
}

func (o order) send(ctx context.Context, s *service) error {
	if o.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.timeout)
		defer cancel()
	}
	req := &testpb.Request{After: o.takes.Milliseconds(), Last: int64(o.code)}
	if o.method != testpb.TestService_ServerStream_FullMethodName {
		return s.conn.Invoke(ctx, o.method, req, new(testpb.Response))
	}
	stream, err := s.ServerStream(ctx, req)
	for err == nil {
		_, err = stream.Recv()
	}
	return err
}

func TestHealthyTrafficTriggersNothing(t *testing.T) {
	const (
		unary  = testpb.TestService_Unary_FullMethodName
		get    = testpb.TestService_Get_FullMethodName
		stream = testpb.TestService_ServerStream_FullMethodName
		ms     = time.Millisecond
	)
	quick := order{method: unary, takes: 2 * ms}
	// Every third call is the pattern that always meets the same one of three replicas.
	everyThird := func(o order) func(int) order {
		return func(i int) order { return []order{o, quick, quick}[i%3] }
	}
	sometimes := func(share float64, o order) func(int) order {
		return func(i int) order {
			if replicas.Draw(0, attempt{Number: i}) < share {
				return o
			}
			return quick
		}
	}
	after := func(n int, first, then order) func(int) order {
		return func(i int) order {
			if i < n {
				return first
			}
			return then
		}
	}
	hedging := grpcretry.DialOptions(grpcretry.WithHedging(5 * ms))
	for _, traffic := range []struct {
		name  string
		order func(i int) order
		opts  []grpc.DialOption
		// Slow and quick calls share a method, so equal loads need not mean equal counts.
		mixed bool
		// Many unary calls go unanswered, as in a hang. That may cost connections, but nothing else.
		silent bool
	}{
		{name: "a slow method among quick ones", order: everyThird(order{method: get, takes: 3 * time.Second})},
		{name: "a slow method alone", order: after(20, quick, order{method: get, takes: 8 * time.Second}), silent: true},
		{name: "slow calls of a quick method", order: everyThird(order{method: unary, takes: 500 * ms}), mixed: true},
		{name: "long polls that are sometimes quick", order: sometimes(0.5, order{method: unary, takes: 8 * time.Second}), mixed: true},
		{name: "long polls that time out", order: after(20, quick, order{method: get, takes: time.Hour}), silent: true},
		{name: "quiet streams among calls", order: everyThird(order{method: stream, takes: time.Hour})},
		{name: "quiet streams alone", order: after(0, quick, order{method: stream, takes: time.Hour})},
		{name: "quiet streams after short ones", order: after(20, order{method: stream, takes: 2 * ms}, order{method: stream, takes: time.Hour})},
		{name: "streams that a proxy cuts", order: after(0, quick, order{method: stream, takes: 6 * time.Second, code: codes.Internal})},
		{name: "NotFound", order: everyThird(order{method: unary, takes: 2 * ms, code: codes.NotFound})},
		{name: "slow calls after quick refusals", order: after(20, order{method: unary, takes: 2 * ms, code: codes.Unauthenticated}, order{method: unary, takes: 8 * time.Second}), silent: true},
		{name: "InvalidArgument alone", order: after(20, quick, order{method: unary, takes: 2 * ms, code: codes.InvalidArgument})},
		{name: "Unknown for bad requests", order: everyThird(order{method: unary, takes: 2 * ms, code: codes.Unknown})},
		{name: "a spent quota", order: after(20, quick, order{method: unary, takes: 2 * ms, code: codes.ResourceExhausted})},
		{name: "a deadline that is too short", order: after(20, quick, order{method: unary, takes: 2 * ms, timeout: ms}), silent: true},
		{name: "hedges that lose", order: after(0, quick, order{method: unary, takes: 8 * ms}), opts: hedging},
		{name: "hedges of stalled calls", order: sometimes(0.05, order{method: unary, takes: 500 * ms}), opts: hedging, mixed: true},
	} {
		for _, pace := range []struct {
			name string
			rate int
			d    time.Duration
		}{{"quiet", 5, time.Minute}, {"busy", 200, 5 * time.Second}} {
			if pace.rate > 5 && os.Getenv("CI_SLOW") == "" {
				pace.d = time.Second
			}
			play := func(t *testing.T, s *service) []int {
				dials := len(s.Dials())
				_, counts := s.load(pace.rate, pace.d, func(ctx context.Context, i int) error { return traffic.order(i).send(ctx, s) })
				assert.GreaterOrEqual(t, sum(counts), pace.rate*int(pace.d.Seconds()))
				if traffic.silent {
					assert.NotContains(t, strings.Join(s.log.lines(), "\n"), "Avoiding")
					assert.LessOrEqual(t, len(s.Dials()), dials+5, "the pauses allow five replacements in a run")
				} else {
					assert.Empty(t, s.log.lines())
					assert.Len(t, s.Dials(), dials)
				}
				return counts
			}
			runInSynctest(t, traffic.name+"/"+pace.name+"/three addresses", func(t *testing.T) {
				counts := play(t, serve(t, 3, obey, traffic.opts...))
				if !traffic.mixed {
					assertEven(t, counts, 0.1)
				}
			})
			runInSynctest(t, traffic.name+"/"+pace.name+"/one address", func(t *testing.T) {
				play(t, servePinned(t, obey, traffic.opts...))
			})
		}
	}
}

func TestAReplicaThatAloneGivesTheCallersErrorsIsNotSick(t *testing.T) {
	for _, code := range []codes.Code{codes.NotFound, codes.InvalidArgument, codes.PermissionDenied, codes.FailedPrecondition} {
		runInSynctest(t, code.String(), func(t *testing.T) {
			s := serve(t, 3, sickBetween(0, time.Hour, testserver.Fail(code)), grpcretry.DialOptions()...)
			failed, counts := s.load(3, 30*time.Second, s.unary) // slowly enough for each error to fade
			assert.Equal(t, 30, failed)
			assert.Equal(t, []int{30, 30, 30}, counts)
			assert.Empty(t, s.log.lines())
		})
	}
}

func TestBadRequestsInStepWithTheRotationAvoidNoReplica(t *testing.T) {
	good := order{method: testpb.TestService_Unary_FullMethodName, takes: 30 * time.Millisecond}
	for _, code := range []codes.Code{codes.Internal, codes.ResourceExhausted} {
		bad := order{method: good.method, takes: good.takes, code: code}
		for _, c := range []struct{ replicas, every int }{{2, 2}, {4, 2}, {6, 2}, {6, 3}, {8, 4}, {9, 3}} {
			for rate, d := range map[int]time.Duration{2: time.Minute, 200: 3 * time.Second} {
				runInSynctest(t, fmt.Sprintf("%v, one in %d on %d at %d a second", code, c.every, c.replicas, rate), func(t *testing.T) {
					s := serve(t, c.replicas, obey)
					_, counts := s.load(rate, d, func(ctx context.Context, i int) error {
						if i%c.every == c.every-1 {
							return bad.send(ctx, s)
						}
						return good.send(ctx, s)
					})
					assert.Empty(t, s.log.lines())
					assertEven(t, counts, 0.3) // errors and skipped turns move some calls
				})
			}
		}
	}
}

func TestABatchOfBadRequestsReplacesNoConnection(t *testing.T) {
	for _, code := range []codes.Code{codes.Internal, codes.DataLoss} {
		runInSynctest(t, code.String(), func(t *testing.T) {
			s := servePinned(t, obey)
			failed, counts := s.load(50, 10*time.Second, func(ctx context.Context, i int) error {
				o := order{method: testpb.TestService_Unary_FullMethodName, takes: 2 * time.Millisecond, code: code}
				if i%50 == 0 {
					o.code = codes.OK // another caller's
				}
				return o.send(ctx, s)
			})
			assert.Equal(t, 490, failed)
			assert.Equal(t, []int{500, 0, 0}, counts)
		})
	}
}

func TestRequestsThatCannotBeSentReplaceNoConnection(t *testing.T) {
	runInSynctest(t, "not a message", func(t *testing.T) {
		s := servePinned(t, healthy)
		failed, _ := s.load(50, 5*time.Second, func(ctx context.Context, _ int) error {
			return s.conn.Invoke(ctx, testpb.TestService_Unary_FullMethodName, "text", new(testpb.Response))
		})
		assert.Equal(t, 250, failed)
		assert.Len(t, s.Dials(), 1)
	})
}

func TestOneCutCountsOnceHoweverManyCallsItCatches(t *testing.T) {
	runInSynctest(t, "100 calls", func(t *testing.T) {
		s := serve(t, 3, func(int, attempt) step { return step{Delay: time.Second} })
		time.AfterFunc(900*time.Millisecond, s.Servers[0].Cut)
		failed, counts := s.load(400, 750*time.Millisecond, s.unary)
		assert.Equal(t, 100, failed)
		assert.Equal(t, []int{100, 100, 100}, counts)
		assert.Empty(t, s.log.lines())
	})
}
