package grpcretry

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/grpc"

	"github.com/grpcretry/grpcretry/internal/protoinfo"
)

// Option is a setting for an interceptor or [Do]. It is also a [grpc.CallOption],
// so every setting but [WithBudget] works for a single call.
//
// Each setting is resolved by itself, and the narrowest scope that sets it wins, in
// whatever order the options are written. From the narrowest, the scopes are: the call
// (with grpc.WithDefaultCallOptions), a method, a service, [ForIdempotent], and the
// interceptor. Within one scope, the last option wins.
//
// An invalid option fails each call that it applies to with code Internal,
// before anything is sent. [Validate] finds it at start-up.
type Option interface {
	grpc.CallOption
	rules() []rule
}

type option struct {
	grpc.EmptyCallOption
	list []rule
}

func (o *option) rules() []rule { return o.list }

// A rule is one setting, and the methods that it is for.
type rule struct {
	set      func(*policy)
	err      error // in place of set, if invalid
	isBudget bool

	name       string // a method, a service, or empty for all
	idempotent bool
	only       func(method string) bool // a further condition, if not nil
	overriding bool                     // beats the other rules of its scope
	badName    bool                     // an invalid ForMethod name, which fails every call
}

func newOption(rules ...rule) Option { return &option{list: rules} }

func setting(set func(*policy)) Option { return newOption(rule{set: set}) }

func invalid(format string, args ...any) Option {
	return newOption(rule{err: misuse("invalid option "+format, args...)})
}

func invalidScope(format string, args ...any) Option {
	opt := invalid(format, args...)
	opt.rules()[0].badName = true
	return opt
}

var nilOption = invalid("nil: want an Option made by this package")

func flatten(opts []Option) []rule {
	rules := make([]rule, 0, len(opts))
	for _, opt := range opts {
		rules = append(rules, cmp.Or(opt, nilOption).rules()...)
	}
	return rules
}

// Validate returns the error that the first invalid option would give a call.
func Validate(opts ...Option) error {
	for _, r := range flatten(opts) {
		if r.err != nil {
			return r.err
		}
	}
	return nil
}

// ForMethod limits opts to one method, "/pkg.Service/Method", or to one service,
// "/pkg.Service/". A malformed name is invalid for every call, and so is a method
// that a service linked into the program lacks.
func ForMethod(name string, opts ...Option) Option {
	if !protoinfo.WellFormed(name) {
		return invalidScope(`ForMethod(%q): want "/pkg.Service/Method" or "/pkg.Service/"`, name)
	}
	if methods, missing := protoinfo.Alternatives(name); missing && !isService(name) {
		return invalidScope("ForMethod(%q): want one of the service's methods: %s", name, strings.Join(methods, ", "))
	}
	rules := flatten(opts)
	for i, r := range rules {
		switch {
		case r.badName:
		case covers(r.name, name):
			rules[i].name = name
		case !covers(name, r.name) && r.only == nil:
			return invalidScope("ForMethod(%q) inside ForMethod(%q): want a name within the outer one", r.name, name)
		case !covers(name, r.name):
			// A service config may well name methods outside the scope it is given.
			rules[i].only = func(string) bool { return false }
		}
	}
	return newOption(rules...)
}

func findMisspeltService(opts []Option) error {
	for _, r := range flatten(opts) {
		if r.name == "" || r.only != nil { // published service configs name all sorts
			continue
		}
		if linked, ok := protoinfo.Misspelt(r.name); ok {
			return Validate(invalid("ForMethod(%q): no such service is linked into the program: want %s", r.name, linked))
		}
	}
	return nil
}

// ForIdempotent limits opts to methods whose proto sets idempotency_level. A
// method whose proto is not linked into the program does not count as one.
func ForIdempotent(opts ...Option) Option {
	rules := flatten(opts)
	for i := range rules {
		rules[i].idempotent = !rules[i].badName
	}
	return newOption(rules...)
}

func isService(name string) bool { return strings.HasSuffix(name, "/") }

func covers(scope, name string) bool {
	return scope == "" || scope == name || isService(scope) && strings.HasPrefix(name, scope)
}

func (r *rule) isGeneral() bool { return r.name == "" && !r.idempotent && r.only == nil }

func (r *rule) appliesTo(method string) bool {
	return covers(r.name, method) && (r.only == nil || r.only(method)) && (!r.idempotent || protoinfo.Idempotent(method))
}

// rank is higher for a narrower scope.
func (r *rule) rank() int {
	rank := 0
	for _, narrower := range [...]bool{r.name != "" && !isService(r.name), r.name != "", r.idempotent, r.overriding} {
		rank *= 2
		if narrower {
			rank++
		}
	}
	return rank
}

// matching appends the rules that apply to the method.
func matching(matches []*rule, rules []rule, method string) []*rule {
	for i := range rules {
		if rules[i].appliesTo(method) {
			matches = append(matches, &rules[i])
		}
	}
	return matches
}

var budgetPerCall = invalid("WithBudget (or retryThrottling) on a call: want it on the interceptor, since calls share a budget")

// refuseBudget makes the rules of a single call invalid if they size the budget.
func refuseBudget(rules []*rule) []*rule {
	if slices.ContainsFunc(rules, func(r *rule) bool { return r.isBudget }) {
		return matching(rules, budgetPerCall.rules(), "")
	}
	return rules
}

// resolve returns the policy of a method under an interceptor's rules.
func resolve(rules []rule, method string) *policy {
	return defaultPolicy.with(matching(ruleRoom(), rules, method))
}

// with returns a policy like p, as changed by the rules.
func (p *policy) with(rules []*rule) *policy {
	if len(rules) == 0 {
		return p
	}
	return new(*p).apply(rules)
}

// apply changes p by the rules, which it reorders, and returns p.
func (p *policy) apply(rules []*rule) *policy {
	slices.SortStableFunc(rules, func(a, b *rule) int { return a.rank() - b.rank() })
	for _, r := range rules {
		p.err = cmp.Or(p.err, r.err)
		if r.err == nil {
			r.set(p)
		}
	}
	return p
}
