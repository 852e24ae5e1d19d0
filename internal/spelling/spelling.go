// Package spelling tells a typing mistake from a different word.
package spelling

// Near reports whether a can be turned into b within the given number of edits.
// An edit adds, drops or changes a byte, or swaps two neighbours. The time grows
// fourfold with each edit allowed, so allow few.
func Near(a, b string, edits int) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	if a == "" || b == "" {
		return len(a)+len(b) <= edits
	}
	if edits <= 0 {
		return false
	}
	swapped := len(a) > 1 && len(b) > 1 && a[0] == b[1] && a[1] == b[0]
	return swapped && Near(a[2:], b[2:], edits-1) ||
		Near(a[1:], b, edits-1) || Near(a, b[1:], edits-1) || Near(a[1:], b[1:], edits-1)
}
