package serviceconfig

import (
	"slices"
	"strings"

	"github.com/grpcretry/grpcretry/internal/spelling"
)

// A schema lists the keys that we read in one kind of object.
type schema struct {
	place string // for messages
	keys  []string

	// sharedWithGRPC objects have other keys too, and may gain more.
	sharedWithGRPC bool
}

const maxKeys = 6

var (
	topSchema        = schema{"at the top level", []string{"methodConfig", "retryThrottling"}, true}
	entrySchema      = schema{"in a methodConfig entry", []string{"name", "timeout", "retryPolicy", "hedgingPolicy"}, true}
	nameSchema       = schema{"in an item of name", []string{"service", "method"}, false}
	hedgingSchema    = schema{"in a hedgingPolicy", []string{"maxAttempts", "hedgingDelay", "nonFatalStatusCodes"}, false}
	throttlingSchema = schema{"in retryThrottling", []string{"maxTokens", "tokenRatio"}, false}
	retrySchema      = schema{"in a retryPolicy", []string{
		"maxAttempts", "initialBackoff", "maxBackoff", "backoffMultiplier", "retryableStatusCodes", "perAttemptRecvTimeout",
	}, false}

	schemas = []*schema{&topSchema, &entrySchema, &nameSchema, &retrySchema, &hedgingSchema, &throttlingSchema}
)

// normalize makes maxAttempts, MaxAttempts and max_attempts one name, since
// gRPC's parsers between them accept all three.
func normalize(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

// index returns the position of a normalized key, or -1.
func (s *schema) index(key string) int {
	return slices.IndexFunc(s.keys, func(known string) bool { return strings.EqualFold(known, key) })
}

// fields are an object's values. They are in an array so that reading an object
// allocates nothing.
type fields struct {
	schema *schema
	values [maxKeys]node
}

func (f *fields) get(key string) node { return f.values[f.schema.index(key)] }

// object reads null as an empty object, as grpc-go does.
func (n node) object(s *schema) fields {
	f := fields{schema: s}
	for i, key := range s.keys {
		f.values[i] = node{doc: n.doc, offset: n.offset, missingKey: key}
	}
	if !n.isAbsent() && !n.isObject() {
		n.failWanting("an object")
	}
	seen := map[string]bool{}
	for written, value := range n.members {
		key := normalize(written)
		switch i := s.index(key); {
		case i < 0 && seen[written]:
			value.fail("duplicate key, want it once")
		case i < 0:
			seen[written] = true
			s.checkUnknownKey(key, value)
		case f.values[i].raw != "":
			value.fail("duplicate key: repeats " + s.keys[i] + ", want it once")
		default:
			f.values[i] = value
		}
	}
	return f
}

// checkUnknownKey lets a normalized key pass only if it may be grpc's.
func (s *schema) checkUnknownKey(key string, value node) {
	var places []string
	for _, other := range schemas {
		if other.index(key) >= 0 {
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

func (s *schema) looksMisspelt(key string) bool {
	return strings.HasPrefix(key, "retr") || strings.HasPrefix(key, "hedg") ||
		slices.ContainsFunc(s.keys, func(known string) bool {
			edits := min(2, len(known)/3)
			// The test of length spares most keys the allocation in normalize.
			return len(key) >= len(known)-edits && spelling.Near(key, normalize(known), edits)
		})
}
