package scenario

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/grpcretry/grpcretry/internal/testserver"
)

// The scenarios. Answers take 2 ms unless one says otherwise.
var (
	Flaky     = FlakyAt(0.3)
	Blip      = Scenario{Name: "Everything fails for 140 ms", To: 2 * time.Second, serve: failFor(140 * time.Millisecond)}
	Outage    = Scenario{Name: "Unavailable for 60 s", To: time.Minute, serve: failFor(time.Hour)}
	Overload  = OverloadBy(2, codes.ResourceExhausted)
	Quota     = Scenario{Name: "Quota closed for 1 s, with RetryInfo", To: 3 * time.Second, serve: quota(retryInfo)}
	Pushback  = Scenario{Name: "Quota closed for 1 s, with a trailer", To: 3 * time.Second, serve: quota(trailer)}
	Restart   = Scenario{Name: "Server stopped for 1.5 s", To: 10 * time.Second, serve: failFor(0), down: 1500 * time.Millisecond}
	Gone      = Scenario{Name: "Server gone for good", From: 10 * time.Second, To: 20 * time.Second, serve: failFor(0), down: time.Hour}
	ThreeHops = Scenario{Name: "Three hops, the last down for 30 s", To: 30 * time.Second, serve: failFor(time.Hour), hops: 2}

	Neighbour   = Scenario{Name: "10% fail, and another method is down", To: 30 * time.Second, serve: FlakyAt(0.1).serve, neighbour: true}
	BackendGone = Scenario{Name: "Backend gone for 60 s behind a proxy", To: time.Minute, serve: failFor(0), down: time.Hour, proxied: true}

	// SlowTail answers in 5 to 10 ms, but stalls 3% of attempts for 500 ms.
	SlowTail = Scenario{Name: "3% of attempts stall", To: 30 * time.Second, serve: random(slowTail)}
	// Slowdown is SlowTail until every answer takes 200 ms.
	Slowdown = Scenario{Name: "Every answer slows to 200 ms", To: 10 * time.Second, serve: random(func(r *rand.Rand, since time.Duration) testserver.Step {
		if since >= 0 {
			return testserver.Step{Delay: 200 * time.Millisecond}
		}
		return slowTail(r, since)
	})}
)

// FlakyAt fails a share of attempts, at random.
func FlakyAt(share float64) Scenario {
	return Scenario{Name: fmt.Sprintf("%.0f%% of attempts fail", 100*share), To: 30 * time.Second, serve: random(func(r *rand.Rand, since time.Duration) testserver.Step {
		if since >= 0 && r.Float64() < share {
			return unavailable
		}
		return answer
	})}
}

// After returns the scenario with d of Unavailable before its fault, which is not measured.
func (s Scenario) After(d time.Duration) Scenario {
	then := s.serve
	s.Name, s.From, s.To = fmt.Sprintf("%s, after %v down", s.Name, d), s.From+d, s.To+d
	s.serve = func(t Traffic) behaviour {
		down, then := failFor(d)(t), then(t)
		return func(since time.Duration) testserver.Step {
			if since < d {
				return down(since)
			}
			return then(since - d)
		}
	}
	return s
}

// FailFor answers Unavailable for d.
func FailFor(d time.Duration) Scenario {
	return Scenario{Name: fmt.Sprint("Unavailable for ", d), To: d + 2*time.Second, serve: failFor(d)}
}

// BackendAway stops the server behind a proxy for d.
func BackendAway(d time.Duration) Scenario {
	return Scenario{Name: fmt.Sprintf("Backend away for %v s behind a proxy", d.Seconds()), To: d + 2*time.Second, serve: failFor(0), down: d, proxied: true}
}

// OverloadBy has capacity for one call in so many, and refuses the rest with the code.
func OverloadBy(times float64, code codes.Code) Scenario {
	return Scenario{Name: fmt.Sprintf("Load is %v times capacity", times), To: 30 * time.Second, serve: overload(times, testserver.Fail(code))}
}

// ShedByProxy is [OverloadBy] with the refusal of a proxy that seems to have no backend.
func ShedByProxy(times float64) Scenario {
	s := OverloadBy(times, codes.Unavailable).AsProxy()
	s.Name = fmt.Sprintf("A proxy sheds load at %v times capacity", times)
	return s
}

// Gaps answers Unavailable for gap, then serves for pause, and so on: for 30 s, and at least twice.
func Gaps(gap, pause time.Duration) Scenario {
	period := gap + pause
	end := max(2*period, (30*time.Second + period - 1).Truncate(period))
	return Scenario{Name: fmt.Sprint("Gaps of ", gap), To: end, serve: func(Traffic) behaviour {
		return func(since time.Duration) testserver.Step {
			if since >= 0 && since < end && since%period < gap {
				return unavailable
			}
			return answer
		}
	}}
}

// QuotaOf answers a share of the usual calls in each second, and refuses the rest.
// It may state the delay until the next second, in a RetryInfo.
func QuotaOf(share float64, statesDelay bool) Scenario {
	return Scenario{Name: fmt.Sprintf("A quota of %.0f%%", 100*share), To: 30 * time.Second, serve: func(t Traffic) behaviour {
		used := map[time.Duration]float64{}
		return func(since time.Duration) testserver.Step {
			second := since.Truncate(time.Second)
			switch {
			case since < 0:
				return answer
			case used[second] < share*float64(t.Rate):
				used[second]++
				return answer
			case statesDelay:
				return retryInfo(second + time.Second - since)
			}
			return testserver.Fail(codes.ResourceExhausted)
		}
	}}
}

// BadRequests always fails one request in so many.
func BadRequests(every int) Scenario {
	return Scenario{Name: fmt.Sprintf("One request in %d always fails", every), To: 30 * time.Second, serve: failFor(0), badEvery: every}
}

var (
	answer      = testserver.Step{Delay: answerTime}
	unavailable = testserver.Step{Delay: answerTime, Err: testserver.Fail(codes.Unavailable).Err}
	noBackend   = testserver.Step{Delay: answerTime, Err: status.Error(codes.Unavailable, "no healthy upstream")}
)

func isProxys(step testserver.Step) bool { return errors.Is(step.Err, noBackend.Err) }

type behaviour = func(since time.Duration) testserver.Step

func random(step func(*rand.Rand, time.Duration) testserver.Step) func(Traffic) behaviour {
	return func(Traffic) behaviour {
		r := rand.New(rand.NewPCG(1, 2))
		return func(since time.Duration) testserver.Step { return step(r, since) }
	}
}

func failFor(d time.Duration) func(Traffic) behaviour {
	return func(Traffic) behaviour {
		return func(since time.Duration) testserver.Step {
			if since >= 0 && since < d {
				return unavailable
			}
			return answer
		}
	}
}

func quota(refuse func(wait time.Duration) testserver.Step) func(Traffic) behaviour {
	return func(Traffic) behaviour {
		return func(since time.Duration) testserver.Step {
			if since < 0 || since >= time.Second {
				return answer
			}
			return refuse(time.Second - since)
		}
	}
}

func retryInfo(wait time.Duration) testserver.Step {
	return testserver.Fail(codes.ResourceExhausted, &errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})
}

func trailer(wait time.Duration) testserver.Step {
	step := testserver.Fail(codes.ResourceExhausted)
	step.Trailer = metadata.Pairs("grpc-retry-pushback-ms", strconv.FormatInt(wait.Milliseconds()+1, 10))
	return step
}

// overload charges a quarter of an answer for a refusal. It can save up, or run
// behind by, 50 ms of work, and at least one answer or one burst.
func overload(times float64, refusal testserver.Step) func(Traffic) behaviour {
	return func(t Traffic) behaviour {
		capacity := float64(t.Rate) / times
		slack := max(capacity/20, 1.25, float64(t.Burst))
		spare, last := 0.0, time.Duration(0)
		return func(since time.Duration) testserver.Step {
			if since < 0 {
				return answer
			}
			spare, last = min(spare+capacity*(since-last).Seconds(), slack), since
			if spare >= 1 {
				spare--
				return answer
			}
			spare = max(spare-0.25, -slack)
			return refusal
		}
	}
}

func slowTail(r *rand.Rand, _ time.Duration) testserver.Step {
	if r.Float64() < 0.03 {
		return testserver.Step{Delay: 500 * time.Millisecond}
	}
	return testserver.Step{Delay: 5*time.Millisecond + time.Duration(r.Int64N(int64(5*time.Millisecond)))}
}
