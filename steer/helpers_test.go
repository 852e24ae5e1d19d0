package steer_test

import (
	"context"
	"errors"
	"io"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/resolver/manual"

	"github.com/grpcretry/grpcretry/internal/testrig/replicas"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
	"github.com/grpcretry/grpcretry/steer"
)

type (
	step    = testserver.Step
	attempt = testserver.Attempt
	script  = func(replica int, a attempt) step
)

var roundRobin = grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`)

func runInSynctest(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

func skipUnlessSlow(t *testing.T) {
	t.Helper()
	if os.Getenv("CI_SLOW") == "" {
		t.Skip("set CI_SLOW to run it")
	}
}

// beginLoadScenario skips the test under -short. Otherwise it spends memory to
// save processor time, which changes no figure, since time is virtual.
func beginLoadScenario(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("a load scenario")
	}
	usual := debug.SetGCPercent(400)
	t.Cleanup(func() { debug.SetGCPercent(usual) })
}

// A service is a fleet, and a client that has connected to it through steer.
type service struct {
	*replicas.Fleet
	testpb.TestServiceClient
	conn     *grpc.ClientConn
	resolver *manual.Resolver
	log      *logRecord
}

// serve gives the client the addresses of n replicas.
func serve(t *testing.T, n int, s script, opts ...grpc.DialOption) *service {
	t.Helper()
	fleet := startFleet(t, n, s)
	return connect(t, fleet, fleet.Addresses(), opts...)
}

// servePinned gives the client one address, which leads first to replica 0 of 3.
func servePinned(t *testing.T, s script, opts ...grpc.DialOption) *service {
	t.Helper()
	return connect(t, startFleet(t, 3, s), []string{replicas.Virtual}, opts...)
}

func startFleet(t *testing.T, n int, s script, opts ...grpc.ServerOption) *replicas.Fleet {
	t.Helper()
	fleet := replicas.Start(n, s, opts...)
	t.Cleanup(fleet.Stop)
	return fleet
}

func connect(t *testing.T, fleet *replicas.Fleet, addresses []string, opts ...grpc.DialOption) *service {
	t.Helper()
	conn, resolver, err := fleet.Dial(addresses, append([]grpc.DialOption{steer.DialOption()}, opts...)...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() }) // the test may have closed it
	conn.Connect()
	synctest.Wait()
	steerLog.clear()
	return &service{fleet, testpb.NewTestServiceClient(conn), conn, resolver, steerLog}
}

func (s *service) unary(ctx context.Context, i int) error {
	_, err := s.Unary(ctx, &testpb.Request{Id: int64(i)})
	return err
}

// list reads a stream of three messages to its end.
func (s *service) list(ctx context.Context, _ int) error {
	stream, err := s.ServerStream(ctx, &testpb.Request{Last: 3})
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// load returns how many of its calls failed, and the attempts that each replica saw meanwhile.
func (s *service) load(rate int, d time.Duration, call func(context.Context, int) error) (failed int, counts []int) {
	counts = s.attemptsDuring(func() { failed, _ = replicas.Load(rate, d, call).Failed() })
	return failed, counts
}

// attemptsDuring returns how many attempts each replica saw while run ran.
func (s *service) attemptsDuring(run func()) []int {
	before := s.Counts()
	run()
	counts := s.Counts()
	for i := range counts {
		counts[i] -= before[i]
	}
	return counts
}

// within gives each call a shorter deadline, so that a hang becomes a strike sooner.
func within(timeout time.Duration, call func(context.Context, int) error) func(context.Context, int) error {
	return func(ctx context.Context, i int) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return call(ctx, i)
	}
}

// credentials hold up an attempt between its pick and its sending.
type credentials struct {
	takes time.Duration
	err   error
}

func (c credentials) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	time.Sleep(c.takes)
	return nil, c.err
}

func (credentials) RequireTransportSecurity() bool { return false }

func healthy(int, attempt) step { return replicas.Answer }

// sickBetween gives replica 0 a fault for a span, timed from now.
func sickBetween(from, to time.Duration, fault step) script {
	start := time.Now()
	return func(replica int, a attempt) step {
		if since := a.At.Sub(start); replica == 0 && since >= from && since < to {
			return fault
		}
		return replicas.Answer
	}
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

func assertEven(t *testing.T, counts []int, tolerance float64) {
	t.Helper()
	for _, count := range counts {
		assert.InEpsilon(t, float64(sum(counts))/float64(len(counts)), count, tolerance, "attempts by replica: %v", counts)
	}
}

// A logRecord keeps what the balancer has said through grpclog.
type logRecord struct {
	mu   sync.Mutex
	text []string
}

func (l *logRecord) lines() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.text)
}

func (l *logRecord) clear() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = nil
}

func (l *logRecord) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, text, ok := strings.Cut(string(line), "["+steer.Name+"] "); ok {
		l.text = append(l.text, strings.TrimSpace(text))
	}
	return len(line), nil
}

var steerLog = new(logRecord)

func init() { grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, steerLog, io.Discard)) }
