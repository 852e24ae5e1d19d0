package serviceconfig

import (
	"slices"
	"strings"

	"github.com/grpcretry/grpcretry/internal/spelling"
)

// A schema lists the keys that this package reads in one kind of object.
type schema struct {
	place string // where the object is, in the words of an error message
	keys  []string

	// sharedWithGRPC is true if gRPC reads other keys in the object. Later
	// versions may add more, so an unknown key there need not be a mistake.
	sharedWithGRPC bool
}

var (
	topSchema        = schema{"at the top level", []string{"methodConfig", "retryThrottling"}, true}
	entrySchema      = schema{"in a methodConfig entry", []string{"name", "timeout", "retryPolicy", "hedgingPolicy"}, true}
	nameSchema       = schema{"in an item of name", []string{"service", "method"}, false}
	hedgingSchema    = schema{"in a hedgingPolicy", []string{"maxAttempts", "hedgingDelay", "nonFatalStatusCodes"}, false}
	throttlingSchema = schema{"in retryThrottling", []string{"maxTokens", "tokenRatio"}, false}
	retrySchema      = schema{"in a retryPolicy", []string{
		"maxAttempts", "initialBackoff", "maxBackoff", "backoffMultiplier", "retryableStatusCodes", "perAttemptRecvTimeout",
	}, false}

	schemas = []schema{topSchema, entrySchema, nameSchema, retrySchema, hedgingSchema, throttlingSchema}
)

// normalize makes maxAttempts, MaxAttempts and max_attempts one name, since
// gRPC's parsers between them accept all three.
func normalize(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

// find returns the schema's own spelling of a normalized key.
func (s schema) find(key string) (known string, ok bool) {
	for _, known := range s.keys {
		if strings.EqualFold(known, key) {
			return known, true
		}
	}
	return "", false
}

// An object holds a node's values under the schema's spelling of their keys.
type object struct {
	node   *node
	values map[string]*node
}

// get returns an absent node for a missing key, so that an error can give its path.
func (o object) get(key string) *node {
	if value, ok := o.values[key]; ok {
		return value
	}
	return &node{parent: o.node, key: key, mistake: o.node.mistake}
}

// object checks the node's keys against the schema. It reads null as an empty
// object, as grpc-go does.
func (n *node) object(s schema) object {
	if !n.isAbsent() && !n.isObject() {
		n.failWanting("an object")
		return object{node: n}
	}
	values := map[string]*node{}
	for _, value := range n.children {
		key, isKnown := s.find(normalize(value.key))
		if !isKnown {
			key = value.key
		}
		switch _, repeated := values[key]; {
		case repeated && isKnown:
			value.fail("duplicate key: repeats " + key + ", want it once")
		case repeated:
			value.fail("duplicate key, want it once")
		case !isKnown:
			s.checkUnknownKey(value)
		}
		values[key] = value
	}
	return object{node: n, values: values}
}

// checkUnknownKey records a mistake unless the value's key may be one that gRPC reads.
func (s schema) checkUnknownKey(value *node) {
	key := normalize(value.key)
	var places []string
	for _, other := range schemas {
		if _, ok := other.find(key); ok {
			places = append(places, other.place)
		}
	}
	switch {
	case len(places) > 0:
		value.fail("misplaced, want it " + strings.Join(places, " or "))
	case !s.sharedWithGRPC || s.looksMisspelt(key):
		value.fail("unknown key, want one of " + strings.Join(s.keys, ", "))
	}
}

// looksMisspelt reports whether a normalized key is about retries or hedging, or
// is close to one of the schema's keys. A short key must be closer.
func (s schema) looksMisspelt(key string) bool {
	if strings.HasPrefix(key, "retr") || strings.HasPrefix(key, "hedg") {
		return true
	}
	return slices.ContainsFunc(s.keys, func(known string) bool {
		return spelling.Near(key, normalize(known), min(2, len(known)/3))
	})
}
