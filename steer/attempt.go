package steer

import (
	"math"
	"strings"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/route"
)

const (
	never = time.Duration(math.MaxInt64)
	// settledStream is how long a stream must stay open to have worked, though a proxy then cuts it.
	settledStream = 5 * time.Second
)

// An attempt is one pick. Its times are on the pool's clock.
type attempt struct {
	call    *route.Call // nil without the interceptors
	method  *method
	replica *replica
	round   uint32 // the replica's, at the start
	start   time.Duration
	due     time.Duration // it is late after this
}

// A fault is what was wrong with an attempt.
type fault struct {
	symptom string
	// replaceAfter is how long such faults must go on, with no answer between them,
	// for a new connection to be worth trying. It is zero if they never show that.
	replaceAfter time.Duration
}

const (
	failing = "failing"
	hanging = "hanging"
	slow    = "slow"
)

// hang is the fault of an attempt that has not ended in time. Messages may have
// come if it is a stream, since a balancer cannot see them.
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

// done judges the attempt by how it ended.
func (a *attempt) done(info balancer.DoneInfo) {
	r, now := a.replica, a.replica.pool.now()
	r.watched.CompareAndSwap(a, nil)
	if !info.BytesSent {
		return
	}
	if info.Err == nil && !a.method.onlyServerStreams && hadNoHeaders(info) {
		// grpc reports no error for a failure that SendMsg was the first to meet, even
		// in a unary call. A server stream that is merely empty looks the same.
		r.strike(a, fault{symptom: failing}, now, a.call)
		return
	}
	st := status.Convert(info.Err)
	switch code := st.Code(); code {
	case codes.Canceled, codes.DeadlineExceeded:
		if a.waitedInVain(code, now) {
			r.strike(a, hang(a.method.streams || info.BytesReceived), now, a.call)
		}
	case codes.Unavailable, codes.Internal, codes.DataLoss:
		if a.method.streams && now-a.start >= settledStream {
			r.answered.Store(int64(now))
			r.succeed(now, a.call)
			return
		}
		r.strike(a, failure(st), now, a.call)
	case codes.Unknown, codes.ResourceExhausted:
		// These may be the caller's fault, but then every replica gives them.
		r.answered.Store(int64(now))
		r.strike(a, fault{symptom: failing}, now, a.call)
	default:
		r.answered.Store(int64(now))
		// A refusal may skip the work, and must not make real answers look slow.
		if !r.avoided.Load() && (code == codes.OK || now > a.due) {
			a.method.learn(now - a.start)
		}
		if now > a.due {
			r.strike(a, fault{symptom: slow}, now, a.call)
		} else {
			r.succeed(now, a.call)
		}
	}
}

// hadNoHeaders relies on content-type being a trailer only if there were no headers.
func hadNoHeaders(info balancer.DoneInfo) bool {
	return !info.BytesReceived || info.Trailer["content-type"] != nil
}

// waitedInVain reports whether an attempt that its caller gave up had had time enough.
func (a *attempt) waitedInVain(code codes.Code, now time.Duration) bool {
	if code == codes.Canceled {
		return now > a.due
	}
	if patience := a.method.patience(); patience > 0 {
		return now-a.start > patience // a timeout may be shorter than minLate
	}
	// There is nothing to go by, as when the replica has hung from the start.
	return a.replica.answered.Load() == 0 && now-a.start >= time.Second
}
