package grpcretry

import (
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/roundtrip"
	"github.com/grpcretry/grpcretry/internal/target"
)

// watchTime is how long the default budget takes to forget the worst of failures.
const watchTime = 2 * time.Minute

// A host is what all requests to one scheme, name and port share.
//
// Following a request through net/http would be most of the cost of a success, and
// matters little while all is well. So a host is watched only for a time after it has
// failed. Each attempt is then traced, and has a context of its own.
type host struct {
	target.Target
	name string // with the port, unless that is the scheme's default

	failed     atomic.Pointer[time.Time] // when it last had a retryable failure
	baseTraces atomic.Bool               // a base has reported on an attempt through httptrace
}

func (h *host) noteFailure(now time.Time) { h.failed.Store(&now) }

func (h *host) isWatched(now time.Time) bool {
	failed := h.failed.Load()
	return failed != nil && now.Sub(*failed) < watchTime
}

// noteProgress takes what a trace saw, and reports whether the attempt reached the host.
// It did not if a cache in the base answered it. A base that has never traced is trusted.
func (h *host) noteProgress(p roundtrip.Progress) (reached bool) {
	if !p.Connecting && !p.Connected {
		return !h.baseTraces.Load()
	}
	if !h.baseTraces.Load() { // spares the cache line a write on every request
		h.baseTraces.Store(true)
	}
	return !p.Connecting
}

// hosts are those of one Retrier.
type hosts struct {
	first         atomic.Pointer[spelledHost] // most clients have only one, so it is found without a hash
	https, others memo.Map[host]              // two maps, so that the usual schemes need no key to be built
}

// A spelledHost is a host as a URL wrote it.
type spelledHost struct {
	scheme, name string
	host         *host
}

func (hs *hosts) of(u *url.URL) *host {
	first := hs.first.Load()
	if first != nil && first.name == u.Host && first.scheme == u.Scheme {
		return first.host
	}
	h := hs.lookUp(u)
	if first == nil {
		hs.first.Store(&spelledHost{strings.Clone(u.Scheme), strings.Clone(u.Host), h})
	}
	return h
}

func (hs *hosts) lookUp(u *url.URL) *host {
	name := strings.ToLower(u.Host)
	create := func() *host { return &host{name: strings.Clone(name)} }
	switch u.Scheme {
	case "https":
		name = strings.TrimSuffix(name, ":443")
		return hs.https.Get(name, create)
	case "http":
		name = strings.TrimSuffix(name, ":80")
		return hs.others.Get(name, create)
	}
	return hs.others.Get(u.Scheme+"://"+name, create)
}
