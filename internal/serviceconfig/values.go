package serviceconfig

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"time"
)

// optional returns nil if the node is absent, and otherwise what read makes of it.
func optional[T any](n *node, read func(*node) T) *T {
	if n.isAbsent() {
		return nil
	}
	return new(read(n))
}

// items yields the values in a list. It stops once the file has a mistake, so
// that a long list of bad values costs no more than its first.
func (n *node) items(yield func(*node) bool) {
	if !n.isAbsent() && !n.isList() {
		n.failWanting("a list")
	}
	for _, item := range n.children {
		if *n.mistake != nil || !yield(item) {
			return
		}
	}
}

// readString returns "" for an absent node.
func readString(n *node) string {
	text, ok := n.token.(string)
	if !ok && !n.isAbsent() {
		n.failWanting("a string")
	}
	return text
}

// number returns the node's value, or NaN if that is not a finite number. The
// number may be in quotes, as in protobuf's JSON.
func (n *node) number() float64 {
	f, err := strconv.ParseFloat(fmt.Sprint(n.token), 64)
	if err != nil || math.IsInf(f, 0) {
		return math.NaN()
	}
	return f
}

func readPositiveNumber(n *node) float64 {
	f := n.number()
	if math.IsNaN(f) || f <= 0 {
		n.failWanting("a number above 0")
	}
	return f
}

func readPositiveInt(n *node) int {
	f := n.number()
	if f < 1 || f != math.Trunc(f) {
		n.failWanting("a whole number, at least 1")
	}
	return int(min(f, math.MaxInt32))
}

const wantedDuration = `a duration in seconds, such as "0.1s"`

// seconds matches the durations that grpc-go accepts. They include some that
// protobuf's JSON forbids, such as "01s".
var seconds = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)s$`)

// readSignedDuration cuts a duration that is too long to the longest that Go can hold.
func readSignedDuration(n *node) time.Duration {
	text, _ := n.token.(string)
	if !seconds.MatchString(text) {
		n.failWanting(wantedDuration)
		return 0
	}
	d, err := time.ParseDuration(text) // after the match, only overflow can fail
	switch {
	case err == nil:
		return d
	case text[0] == '-':
		return math.MinInt64
	default:
		return math.MaxInt64
	}
}

func readDuration(n *node) time.Duration {
	d := readSignedDuration(n)
	if d < 0 {
		n.failWanting(wantedDuration)
	}
	return d
}
