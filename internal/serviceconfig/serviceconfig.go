// Package serviceconfig reads the retry parts of a gRPC service config.
package serviceconfig

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry/internal/protoinfo"
)

const maxSize = 4 << 20

// Config is a parsed file. Here and below, nil means that the file gave no value.
type Config struct {
	Methods    map[string]Method // by "/pkg.Service/Method", "/pkg.Service/" or ""
	Throttling *Throttling
}

// Method is one methodConfig entry.
type Method struct {
	Timeout *time.Duration
	Policy  *Policy
}

// Policy is a retryPolicy or, if it has a HedgingDelay, a hedgingPolicy.
type Policy struct {
	MaxAttempts                *int
	Codes                      []codes.Code // sorted
	InitialBackoff, MaxBackoff *time.Duration
	Multiplier                 *float64
	AttemptTimeout             *time.Duration // perAttemptRecvTimeout
	HedgingDelay               *time.Duration
}

// Throttling is retryThrottling.
type Throttling struct{ MaxTokens, TokenRatio float64 }

// Parse returns an error with the JSON path of the first mistake.
func Parse(data []byte) (*Config, error) {
	if len(data) > maxSize {
		return nil, fmt.Errorf("got %d bytes, want at most 4 MiB", len(data))
	}
	if !utf8.Valid(data) {
		return nil, errors.New("got another encoding, such as UTF-16, want JSON saved as UTF-8")
	}
	if data = bytes.TrimPrefix(data, []byte("\ufeff")); len(bytes.TrimSpace(data)) == 0 {
		return nil, errors.New("got empty input, want a JSON object")
	}
	root, err := parseJSON(data)
	if err != nil {
		return nil, err
	}
	top := root.object(&topSchema)
	config := &Config{
		Methods:    readMethods(top.get("methodConfig")),
		Throttling: optional(top.get("retryThrottling"), readThrottling),
	}
	if root.doc.err != nil {
		return nil, root.doc.err
	}
	return config, nil
}

func readMethods(entries node) map[string]Method {
	methods := map[string]Method{}
	for entry := range entries.items {
		method, names := readEntry(entry)
		for item := range names.items {
			name := readName(item)
			// The test with != spares an entry's own repeats the cost of DeepEqual.
			if earlier, ok := methods[name]; ok && earlier != method && !reflect.DeepEqual(earlier, method) {
				item.fail("duplicate of " + firstPathOf(entries, name) + " with other settings, want one entry for a name")
			}
			methods[name] = method
		}
	}
	return methods
}

// firstPathOf returns the path of the first item that gives the name.
func firstPathOf(entries node, name string) string {
	for entry := range entries.items {
		f := entry.object(&entrySchema)
		for item := range f.get("name").items {
			if readName(item) == name {
				return item.path()
			}
		}
	}
	return ""
}

func readEntry(n node) (method Method, names node) {
	f := n.object(&entrySchema)
	// grpc-go ignores a negative timeout.
	if timeout := optional(f.get("timeout"), node.signedDuration); timeout != nil && *timeout >= 0 {
		method.Timeout = timeout
	}
	retry, hedging := optional(f.get("retryPolicy"), readRetryPolicy), optional(f.get("hedgingPolicy"), readHedgingPolicy)
	if retry != nil && hedging != nil {
		n.fail("got both retryPolicy and hedgingPolicy, want one")
	}
	method.Policy = cmp.Or(retry, hedging)

	// An empty list is a way to switch an entry off. No list at all is an oversight.
	if names = f.get("name"); names.isAbsent() && method != (Method{}) {
		names.fail("names no method, want at least one item; [{}] means every method")
	}
	return method, names
}

func readName(n node) string {
	f := n.object(&nameSchema)
	service, method := readNamePart(f.get("service")), readNamePart(f.get("method"))
	if service == "" && method == "" {
		return ""
	}
	name := "/" + service + "/" + method
	switch {
	case !protoinfo.WellFormed(strings.TrimSuffix(name, method)):
		f.get("service").failWanting(`a name such as "pkg.Service"`)
	case !protoinfo.WellFormed(name):
		f.get("method").failWanting(`a name such as "Get", or none for the whole service`)
	}
	return name
}

// readNamePart trims stray spaces. It leaves a part that is all spaces to be
// refused, since an empty one would widen the entry to every method.
func readNamePart(n node) string {
	text := n.text()
	return cmp.Or(strings.TrimSpace(text), text)
}

func readRetryPolicy(n node) Policy {
	f := n.object(&retrySchema)
	return Policy{
		MaxAttempts:    optional(f.get("maxAttempts"), node.positiveInt),
		InitialBackoff: optional(f.get("initialBackoff"), node.duration),
		MaxBackoff:     optional(f.get("maxBackoff"), node.duration),
		Multiplier:     optional(f.get("backoffMultiplier"), node.positiveNumber),
		AttemptTimeout: optional(f.get("perAttemptRecvTimeout"), node.duration),
		Codes:          readCodes(f.get("retryableStatusCodes")),
	}
}

func readHedgingPolicy(n node) Policy {
	f := n.object(&hedgingSchema)
	return Policy{
		MaxAttempts:  optional(f.get("maxAttempts"), node.positiveInt),
		HedgingDelay: cmp.Or(optional(f.get("hedgingDelay"), node.duration), new(time.Duration)),
		Codes:        readCodes(f.get("nonFatalStatusCodes")),
	}
}

func readThrottling(n node) Throttling {
	f := n.object(&throttlingSchema)
	return Throttling{MaxTokens: f.get("maxTokens").positiveNumber(), TokenRatio: f.get("tokenRatio").positiveNumber()}
}

func readCodes(n node) []codes.Code {
	var list []codes.Code
	for item := range n.items {
		if code := readCode(item); code != codes.OK && !slices.Contains(list, code) {
			list = append(list, code)
		}
	}
	slices.Sort(list)
	return list
}

// readCode reads null as OK, as grpc-go does.
func readCode(n node) codes.Code {
	if n.isAbsent() {
		return codes.OK
	}
	name, number := normalize(n.unquoted()), n.number()
	for code := range codes.Unauthenticated + 1 {
		if number == float64(code) || strings.EqualFold(name, code.String()) || code == codes.Canceled && name == "cancelled" {
			return code
		}
	}
	n.failWanting(`a status code, such as "UNAVAILABLE" or 14`)
	return codes.OK
}
