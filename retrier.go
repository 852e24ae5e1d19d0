package grpcretry

import (
	"cmp"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/memo"
	"github.com/grpcretry/grpcretry/internal/target"
)

// Retrier is a set of options that can be changed and inspected while calls run,
// with the state that those calls share. The package's functions of the same names
// are short for one that never changes. It is safe for concurrent use.
type Retrier struct {
	settings atomic.Pointer[settings] // nil for the defaults

	doTarget  target.Target // what calls of Do share
	usualConn weakShortcut[grpc.ClientConn, connection]
	noConn    connection // what calls with a nil ClientConn share

	hosts hosts // what requests through Transport share
}

// New returns a Retrier, or the error of the first invalid option.
//
// Unlike [Validate], it also looks for misspelt services. It refuses a [ForMethod] name
// whose service is not linked into the program, if a linked service in the same proto
// package has that method and a name one typing mistake away.
func New(opts ...Option) (*Retrier, error) {
	r := new(Retrier)
	if err := r.Update(opts...); err != nil {
		return nil, err
	}
	return r, nil
}

// newUnchecked leaves an invalid option to fail the calls that it applies to.
func newUnchecked(opts []Option) *Retrier {
	r := new(Retrier)
	r.settings.Store(newSettings(opts))
	return r
}

// Update replaces all options, for calls that start afterwards. It checks them as
// [New] does, and changes nothing if one is invalid. Budgets keep their scores.
//
// Update(Disable()) stops all retries, but for calls that have their own [WithMaxAttempts].
func (r *Retrier) Update(opts ...Option) error {
	if err := cmp.Or(Validate(opts...), findMisspeltService(opts)); err != nil {
		return err
	}
	r.settings.Store(newSettings(opts))
	return nil
}

// settings are a Retrier's options at one time.
type settings struct {
	rules    []rule
	logLimit logLimit
	general  *policy // for every method, if no rule has a scope
	byMethod memo.Map[policy]
}

func newSettings(opts []Option) *settings {
	s := &settings{rules: flatten(opts)}
	if !slices.ContainsFunc(s.rules, func(r rule) bool { return !r.isGeneral() }) {
		s.general = s.resolve("")
	}
	return s
}

func (s *settings) resolve(method string) *policy {
	p := *resolve(s.rules, method)
	p.logLimit = &s.logLimit
	return &p
}

func (r *Retrier) policyFor(method string) *policy {
	switch s := r.settings.Load(); {
	case s == nil:
		return &defaultPolicy
	case s.general != nil:
		return s.general
	case len(method) >= memo.MaxName:
		return s.resolve(method)
	default:
		return s.byMethod.Get(method, func() *policy { return s.resolve(method) })
	}
}

func (r *Retrier) connectionOf(cc *grpc.ClientConn) *connection {
	if cc == nil {
		return &r.noConn
	}
	return r.usualConn.get(&connections, cc, newConnection)
}
