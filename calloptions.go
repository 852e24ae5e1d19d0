package grpcretry

import (
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
)

// callOptions are the caller's. The slice may be shared, so it is only read.
type callOptions []grpc.CallOption

// arePlain reports whether there is nothing but what generated code passes.
func (opts callOptions) arePlain() bool {
	return len(opts) == 0 || len(opts) == 1 && isStaticMethod(opts[0])
}

func isStaticMethod(opt grpc.CallOption) bool {
	_, ok := opt.(grpc.StaticMethodCallOption)
	return ok
}

// rules returns the settings among the options that apply to the method.
func (opts callOptions) rules(rules []*rule, method string) []*rule {
	for _, opt := range opts {
		switch o := opt.(type) {
		case nil:
			rules = matching(rules, nilOption.rules(), method)
		case Option:
			rules = matching(rules, o.rules(), method)
		}
	}
	return refuseBudget(rules)
}

func (opts callOptions) haveStaticMethod() bool {
	return slices.ContainsFunc(opts, isStaticMethod)
}

// outputs says which of grpc's outputs an attempt captures.
type outputs struct{ header, trailer, peer bool }

var noBuiltInRetry = grpc.MaxRetryRPCBufferSize(0)

// forAttempt appends the options of one attempt to out. The caller's outputs, and
// those wanted, go to c. Settings of this package stay, so that a second
// interceptor below obeys them too.
func (opts callOptions) forAttempt(out []grpc.CallOption, p *policy, c *capture, want outputs, onFinish func(error)) []grpc.CallOption {
	for _, opt := range opts {
		switch byValue(opt).(type) {
		case grpc.HeaderCallOption:
			want.header = true
		case grpc.TrailerCallOption:
			want.trailer = true
		case grpc.PeerCallOption:
			want.peer = true
		case grpc.OnFinishCallOption:
		default:
			out = append(out, opt)
		}
	}
	if p.AtMostOnce {
		out = append(out, noBuiltInRetry)
	}
	if want.header {
		out = append(out, grpc.Header(&c.header))
	}
	if want.trailer {
		out = append(out, grpc.Trailer(&c.trailer))
	}
	c.peer.LocalAddr = unwritten{}
	if want.peer {
		out = append(out, grpc.Peer(&c.peer))
	}
	return append(out, grpc.OnFinish(onFinish))
}

// publish fills the caller's outputs from the attempt that decided the call.
func (opts callOptions) publish(c *capture) {
	for _, opt := range opts {
		switch o := byValue(opt).(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr = c.header
		case grpc.TrailerCallOption:
			*o.TrailerAddr = c.trailer
		case grpc.PeerCallOption:
			if isWritten(&c.peer) {
				*o.PeerAddr = c.peer
			} else if isWritten(o.PeerAddr) { // else the caller is a retry interceptor too
				*o.PeerAddr = peer.Peer{}
			}
		}
	}
}

// finish calls the caller's OnFinish functions.
func (opts callOptions) finish(err error) {
	for _, opt := range opts {
		if o, ok := opt.(grpc.OnFinishCallOption); ok {
			o.OnFinish(err)
		}
	}
}

// byValue unwraps the pointer forms that grpc also honours.
func byValue(opt grpc.CallOption) grpc.CallOption {
	switch o := opt.(type) {
	case *grpc.HeaderCallOption:
		return *o
	case *grpc.TrailerCallOption:
		return *o
	case *grpc.PeerCallOption:
		return *o
	}
	return opt
}
