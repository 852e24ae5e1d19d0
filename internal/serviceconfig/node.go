package serviceconfig

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// A document is valid JSON text, and the first mistake found in it.
type document struct {
	text string
	err  error
}

// A node is one value of a document. It is read in place, because a decoded tree
// of small values takes hundreds of times the memory of its text.
//
// Reading a wrong value records the mistake and returns a zero value, so callers
// check for an error only once, at the end.
type node struct {
	doc    *document
	offset int    // of raw in the document
	raw    string // empty for a field that is missing

	missingKey string // if so; offset is then that of the object
}

const jsonSpace = " \t\r\n"

// parseJSON checks the syntax and returns the top-level value.
func parseJSON(data []byte) (node, error) {
	var value json.RawMessage
	err := json.Unmarshal(data, &value)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		read := string(data[:syntax.Offset])
		line, column := 1+strings.Count(read, "\n"), len(read)-1-strings.LastIndexByte(read, '\n')
		err = fmt.Errorf("line %d:%d: %w", line, column, err)
	}
	if err != nil {
		return node{}, fmt.Errorf("$: want valid JSON: %w", err)
	}
	return (&document{text: string(value)}).root(), nil
}

func (d *document) root() node { return node{doc: d, raw: d.text} }

func (n node) isAbsent() bool { return n.raw == "" || n.raw == "null" }
func (n node) isObject() bool { return strings.HasPrefix(n.raw, "{") }
func (n node) isList() bool   { return strings.HasPrefix(n.raw, "[") }
func (n node) isString() bool { return strings.HasPrefix(n.raw, `"`) }

// children yields the items of a list, or the keys and values of an object in
// turn. It stops once the document has a mistake.
func (n node) children(yield func(node) bool) {
	if !n.isObject() && !n.isList() {
		return
	}
	for rest := n.raw[1:]; rest != "" && n.doc.err == nil; {
		rest = strings.TrimLeft(rest, jsonSpace)
		end := endOfValue(rest)
		child := node{doc: n.doc, offset: n.offset + len(n.raw) - len(rest), raw: strings.TrimRight(rest[:end], jsonSpace)}
		if child.raw == "" || !yield(child) {
			return
		}
		rest = rest[end+1:]
	}
}

// endOfValue returns the index of the comma, colon or bracket after the value
// that text starts with.
func endOfValue(text string) int {
	depth, inString := 0, false
	for i := 0; ; i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case depth == 0 && strings.IndexByte(",:]}", c) >= 0:
			return i
		case c == '[' || c == '{':
			depth++
		case c == ']' || c == '}':
			depth--
		}
	}
}

// members yields each key of an object with its value.
func (n node) members(yield func(string, node) bool) {
	var key node
	for child := range n.children {
		if key.raw == "" {
			key = child
			continue
		}
		if !yield(key.unquoted(), child) {
			return
		}
		key = node{}
	}
}

// unquoted returns the text of a string, and "" for any other value.
func (n node) unquoted() string {
	if !n.isString() {
		return ""
	}
	if !strings.Contains(n.raw, `\`) {
		return n.raw[1 : len(n.raw)-1]
	}
	var text string
	_ = json.Unmarshal([]byte(n.raw), &text) // the syntax has been checked
	return text
}

// path finds the node again from the top, since only a mistake needs a path.
func (n node) path() string {
	path := "$"
	for at := n.doc.root(); at.offset != n.offset; {
		var step string
		at, step = at.childAround(n.offset)
		path += step
	}
	if n.missingKey != "" {
		path += "." + n.missingKey
	}
	return path
}

// childAround returns the child that holds the offset, and its part of a path.
func (n node) childAround(offset int) (child node, step string) {
	var previous node
	index := 0
	for child = range n.children {
		if offset < child.offset+len(child.raw) {
			break
		}
		previous = child
		index++
	}
	if n.isList() {
		return child, "[" + strconv.Itoa(index) + "]"
	}
	return child, "." + strings.Trim(fmt.Sprintf("%.80q", previous.unquoted()), `"`)
}

// fail records a mistake at the node, unless there was an earlier one.
func (n node) fail(problem string) {
	if n.doc.err == nil {
		n.doc.err = fmt.Errorf("%s: %s", n.path(), problem)
	}
}
