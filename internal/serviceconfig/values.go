package serviceconfig

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"time"
)

// failWanting records that the node is not the value described.
func (n node) failWanting(description string) {
	got := fmt.Sprintf("%.80s", n.raw)
	switch {
	case n.isAbsent():
		got = "nothing"
	case n.isObject():
		got = "an object"
	case n.isList():
		got = "a list"
	case n.isString():
		got = fmt.Sprintf("%.80q", n.unquoted())
	}
	n.fail("got " + got + ", want " + description)
}

// optional returns nil for an absent value.
func optional[T any](n node, read func(node) T) *T {
	if n.isAbsent() {
		return nil
	}
	return new(read(n))
}

func (n node) items(yield func(node) bool) {
	if !n.isAbsent() && !n.isList() {
		n.failWanting("a list")
	}
	n.children(yield)
}

func (n node) text() string {
	if !n.isAbsent() && !n.isString() {
		n.failWanting("a string")
	}
	return n.unquoted()
}

// number also reads a quoted one, as protobuf's JSON does. Anything else is NaN.
func (n node) number() float64 {
	text := n.raw
	if n.isString() {
		text = n.unquoted()
	}
	if f, err := strconv.ParseFloat(text, 64); err == nil && !math.IsInf(f, 0) {
		return f
	}
	return math.NaN()
}

func (n node) positiveNumber() float64 {
	f := n.number()
	if math.IsNaN(f) || f <= 0 {
		n.failWanting("a number above 0")
	}
	return f
}

func (n node) positiveInt() int {
	f := n.number()
	if f < 1 || f != math.Trunc(f) {
		n.failWanting("a whole number, at least 1")
	}
	return int(min(f, math.MaxInt32))
}

const wantedDuration = `a duration in seconds, such as "0.1s"`

// seconds is looser than protobuf's JSON, as grpc-go is: it matches "01s".
var seconds = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)s$`)

func (n node) signedDuration() time.Duration {
	text := n.unquoted()
	if !seconds.MatchString(text) {
		n.failWanting(wantedDuration)
		return 0
	}
	d, err := time.ParseDuration(text)
	switch {
	case err == nil:
		return d
	case text[0] == '-': // only overflow is left
		return math.MinInt64
	default:
		return math.MaxInt64
	}
}

func (n node) duration() time.Duration {
	d := n.signedDuration()
	if d < 0 {
		n.failWanting(wantedDuration)
	}
	return d
}
