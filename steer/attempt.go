package steer

import (
	"strings"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/route"
)

// settledStream is how long a stream must stay open to have worked, even if a proxy then cuts it.
const settledStream = 5 * time.Second

// The symptoms that observers and logs are told of.
const (
	failing = "failing"
	hanging = "hanging"
)

// A fault is what was wrong with an attempt.
type fault struct {
	symptom string
	// replaceAfter is how long such faults must go on, with no answer between them,
	// for a new connection to be worth trying. It is zero if they never show that.
	replaceAfter time.Duration
}

// An attempt lasts from a pick until grpc reports how it ended. It is passed by
// value, so that a pick allocates only its Done function.
type attempt struct {
	call    *route.Call // nil without the interceptors
	method  *method
	replica *replica
	link    *link
	round   uint32 // the replica's, at the start
	start   time.Duration
}

// beginAttempt counts an attempt on a replica whose link is held for it.
func beginAttempt(r *readyReplica, m *method, call *route.Call, now time.Duration) attempt {
	r.loads.of(m).begin(m)
	r.beginProbeIfDue(m, now, call)
	if !m.streams {
		r.link.outage.beginWait(now)
	}
	if r.link.outage.stalled(now, leastJitter) { // checked first, since the pool takes a lock
		r.pool.replaceIfAllSick(r.replica, now)
	}
	return attempt{call: call, method: m, replica: r.replica, link: r.link, round: r.round.Load(), start: now}
}

func (a attempt) done(info balancer.DoneInfo) {
	now, code := a.replica.pool.now(), status.Code(info.Err)
	inError := (code != codes.OK && code != codes.Canceled) || a.failedUnreported(info)
	a.replica.loads.of(a.method).end(a.method, inError, now)
	if info.BytesSent {
		a.judge(info, now)
	}
	if !a.method.streams {
		a.link.outage.endWait()
	}
	a.link.release()
}

// failedUnreported spots a failure that SendMsg was the first to meet, for which
// grpc reports no error, even in a unary call. Such an attempt has no headers,
// so content-type is among its trailers. An empty server stream looks the same.
func (a attempt) failedUnreported(info balancer.DoneInfo) bool {
	if info.Err != nil || !info.BytesSent || a.method.onlyServerStreams {
		return false
	}
	return !info.BytesReceived || info.Trailer["content-type"] != nil
}

// judge records what the end of the attempt shows about its replica's health.
func (a attempt) judge(info balancer.DoneInfo, now time.Duration) {
	r := a.replica
	if a.failedUnreported(info) {
		r.strike(a, fault{symptom: failing}, now)
		return
	}
	switch status.Code(info.Err) {
	case codes.Canceled:
		return // the caller left, which says nothing of the replica
	case codes.DeadlineExceeded:
		r.strike(a, hang(a.method.streams || info.BytesReceived), now)
		return
	case codes.Unavailable, codes.Internal, codes.DataLoss:
		if !a.method.streams || now-a.start < settledStream {
			r.strike(a, failure(status.Convert(info.Err)), now)
			return
		}
	case codes.Unknown, codes.ResourceExhausted:
		// These may be the caller's fault, but then every replica gives them.
		a.link.outage.end(now)
		r.strike(a, fault{symptom: failing}, now)
		return
	}
	a.link.outage.end(now)
	r.succeed(a.call)
}

// hang is the fault of an attempt whose deadline expired. A stream may have had
// answers, since a balancer cannot see its messages.
func hang(mayHaveAnswered bool) fault {
	if mayHaveAnswered {
		return fault{symptom: hanging}
	}
	return fault{hanging, longOutage}
}

// failure is the fault of an attempt whose status blames the server.
func failure(st *status.Status) fault {
	switch {
	case strings.HasPrefix(st.Message(), "grpc: "): // a complaint about a message, such as bad UTF-8
		return fault{symptom: failing}
	case st.Code() == codes.Unavailable:
		return fault{failing, shortOutage}
	default: // healthy handlers also give these for bad requests
		return fault{failing, longOutage}
	}
}
