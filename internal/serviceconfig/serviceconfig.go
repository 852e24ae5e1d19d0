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

// maxSize is nine times the largest config in googleapis. It bounds the memory
// that parsing takes, which can be over a hundred times the size of the file.
const maxSize = 1 << 20

// Config is a parsed file. In it and in its parts, a nil pointer means that the
// file gave no value.
type Config struct {
	// Methods is keyed by "/pkg.Service/Method", by "/pkg.Service/" for a whole
	// service, and by "" for the default entry.
	Methods    map[string]Method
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
	Codes                      []codes.Code // sorted, without repeats or OK
	InitialBackoff, MaxBackoff *time.Duration
	Multiplier                 *float64
	AttemptTimeout             *time.Duration // perAttemptRecvTimeout
	HedgingDelay               *time.Duration
}

// Throttling is retryThrottling.
type Throttling struct{ MaxTokens, TokenRatio float64 }

// Parse reads a service config. If the config has mistakes, the error gives the
// JSON path of the first one found.
func Parse(data []byte) (*Config, error) {
	if len(data) > maxSize {
		return nil, fmt.Errorf("got %d bytes, want at most 1 MiB", len(data))
	}
	if !utf8.Valid(data) {
		return nil, errors.New("got another encoding, such as UTF-16, want JSON saved as UTF-8")
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, errors.New("got empty input, want a JSON object")
	}
	root, err := parseJSON(data)
	if err != nil {
		return nil, err
	}
	top := root.object(topSchema)
	config := &Config{
		Methods:    readMethods(top.get("methodConfig")),
		Throttling: optional(top.get("retryThrottling"), readThrottling),
	}
	if *root.mistake != nil {
		return nil, *root.mistake
	}
	return config, nil
}

func readMethods(entries *node) map[string]Method {
	methods := map[string]Method{}
	firstItems := map[string]*node{} // where each name first appears
	for entry := range entries.items {
		method, names := readEntry(entry)
		for item := range names.items {
			name := readName(item)
			if first, repeated := firstItems[name]; !repeated {
				firstItems[name] = item
				methods[name] = method
			} else if !reflect.DeepEqual(methods[name], method) {
				item.fail("duplicate of " + first.path() + " with other settings, want one entry for a name")
			}
		}
	}
	return methods
}

// readEntry returns an entry's settings, and the list of names that they are for.
func readEntry(n *node) (method Method, names *node) {
	fields := n.object(entrySchema)
	timeout := optional(fields.get("timeout"), readSignedDuration)
	if timeout != nil && *timeout >= 0 { // grpc-go ignores a negative timeout
		method.Timeout = timeout
	}
	retry := optional(fields.get("retryPolicy"), readRetryPolicy)
	hedging := optional(fields.get("hedgingPolicy"), readHedgingPolicy)
	if retry != nil && hedging != nil {
		n.fail("got both retryPolicy and hedgingPolicy, want one")
	}
	method.Policy = cmp.Or(retry, hedging)

	// An empty list is a way to switch an entry off. No list at all is an oversight.
	names = fields.get("name")
	if names.isAbsent() && method != (Method{}) {
		names.fail("names no method, want at least one item; [{}] means every method")
	}
	return method, names
}

// readName returns a key for [Config.Methods].
func readName(n *node) string {
	fields := n.object(nameSchema)
	service := readNamePart(fields.get("service"))
	method := readNamePart(fields.get("method"))
	if service == "" && method == "" {
		return ""
	}
	name := "/" + service + "/" + method
	switch {
	case !protoinfo.WellFormed(strings.TrimSuffix(name, method)):
		fields.get("service").failWanting(`a name such as "pkg.Service"`)
	case !protoinfo.WellFormed(name):
		fields.get("method").failWanting(`a name such as "Get", or none for the whole service`)
	}
	return name
}

// readNamePart trims stray spaces. It leaves a part that is all spaces to be
// refused, since an empty one would widen the entry to every method.
func readNamePart(n *node) string {
	text := readString(n)
	return cmp.Or(strings.TrimSpace(text), text)
}

func readRetryPolicy(n *node) Policy {
	fields := n.object(retrySchema)
	return Policy{
		MaxAttempts:    optional(fields.get("maxAttempts"), readPositiveInt),
		InitialBackoff: optional(fields.get("initialBackoff"), readDuration),
		MaxBackoff:     optional(fields.get("maxBackoff"), readDuration),
		Multiplier:     optional(fields.get("backoffMultiplier"), readPositiveNumber),
		AttemptTimeout: optional(fields.get("perAttemptRecvTimeout"), readDuration),
		Codes:          readCodes(fields.get("retryableStatusCodes")),
	}
}

func readHedgingPolicy(n *node) Policy {
	fields := n.object(hedgingSchema)
	return Policy{
		MaxAttempts:  optional(fields.get("maxAttempts"), readPositiveInt),
		HedgingDelay: cmp.Or(optional(fields.get("hedgingDelay"), readDuration), new(time.Duration)),
		Codes:        readCodes(fields.get("nonFatalStatusCodes")),
	}
}

func readThrottling(n *node) Throttling {
	fields := n.object(throttlingSchema)
	return Throttling{
		MaxTokens:  readPositiveNumber(fields.get("maxTokens")),
		TokenRatio: readPositiveNumber(fields.get("tokenRatio")),
	}
}

func readCodes(n *node) []codes.Code {
	var list []codes.Code
	for item := range n.items {
		if code := readCode(item); code != codes.OK && !slices.Contains(list, code) {
			list = append(list, code)
		}
	}
	slices.Sort(list)
	return list
}

// readCode takes a code's name or its number. It reads null as OK, as grpc-go does.
func readCode(n *node) codes.Code {
	if n.isAbsent() {
		return codes.OK
	}
	text, _ := n.token.(string)
	name, number := normalize(text), n.number()
	if name == "cancelled" { // gRPC's specification and grpc-go spell it differently
		return codes.Canceled
	}
	for code := range codes.Unauthenticated + 1 {
		if number == float64(code) || strings.EqualFold(name, code.String()) {
			return code
		}
	}
	n.failWanting(`a status code, such as "UNAVAILABLE" or 14`)
	return codes.OK
}
