package steer

import (
	"sync/atomic"

	"google.golang.org/grpc/balancer"
)

// A link is one connection to a replica: a pickfirst, and the ClientConn that it reports to.
//
// A link that has been replaced stays open until every attempt picked on it has
// ended. grpc would drain the attempts that are running, but one that still waits
// for stream quota or credentials would hang until the last of them had ended.
type link struct {
	balancer.ClientConn
	connector *connector
	pickfirst balancer.Balancer
	state     balancer.State // guarded by connector.stateMu
	outage    outage

	attempts atomic.Int64
	retired  atomic.Bool
}

func (l *link) UpdateState(state balancer.State) { l.connector.linkChanged(l, state) }

// hold keeps the link open for an attempt, until release. It reports false if the link is retired.
func (l *link) hold() bool {
	l.attempts.Add(1)
	if l.retired.Load() {
		l.release()
		return false
	}
	return true
}

func (l *link) release() {
	if l.attempts.Add(-1) == 0 && l.retired.Load() {
		go l.connector.closeRetired(l) // grpc may hold a lock while it reports an attempt's end
	}
}

// retire stops new attempts, and has the link closed once it has none.
func (l *link) retire() {
	l.attempts.Add(1) // so that the release below closes an idle link
	l.retired.Store(true)
	l.release()
}
