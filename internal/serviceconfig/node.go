package serviceconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

// A node is one JSON value and its place in the file. The file is decoded into
// nodes because structs and maps would hide repeated keys, and would lose the
// path that an error needs.
//
// Reading a node as the wrong kind of value records a mistake and lets the caller
// go on. Only the first mistake is kept, and [Parse] checks for it at the end.
type node struct {
	token    json.Token // the value or its opening bracket, or nil if null or missing
	children []*node    // the values in a list or an object

	parent *node
	key    string // as written, if the parent is an object
	index  int    // the position among the parent's children

	mistake *error // shared by all the nodes of a file
}

// parseJSON returns the top-level value.
func parseJSON(data []byte) (*node, error) {
	if err := checkSyntax(data); err != nil {
		return nil, fmt.Errorf("$: want valid JSON: %w", err)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	root := &node{mistake: new(error)}
	return root, root.decode(decoder)
}

// checkSyntax also refuses trailing text and very deep nesting, both of which
// Decoder.Token allows. The limit on nesting bounds the recursion in decode.
func checkSyntax(data []byte) error {
	err := json.Unmarshal(data, new(json.RawMessage))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		read := string(data[:syntax.Offset])
		line := 1 + strings.Count(read, "\n")
		column := len(read) - 1 - strings.LastIndexByte(read, '\n')
		return fmt.Errorf("line %d:%d: %w", line, column, err)
	}
	return err
}

// decode fills the node with the decoder's next value.
func (n *node) decode(decoder *json.Decoder) (err error) {
	n.token, err = decoder.Token()
	if err != nil || !n.isObject() && !n.isList() {
		return err
	}
	for decoder.More() {
		child := &node{parent: n, index: len(n.children), mistake: n.mistake}
		if n.isObject() {
			key, err := decoder.Token()
			if err != nil {
				return err
			}
			child.key, _ = key.(string)
		}
		if err := child.decode(decoder); err != nil {
			return err
		}
		n.children = append(n.children, child)
	}
	_, err = decoder.Token() // the closing bracket
	return err
}

func (n *node) isAbsent() bool { return n.token == nil }
func (n *node) isObject() bool { return n.token == json.Delim('{') }
func (n *node) isList() bool   { return n.token == json.Delim('[') }

// path returns the node's place, such as $.methodConfig[0].timeout.
func (n *node) path() string {
	switch {
	case n.parent == nil:
		return "$"
	case n.parent.isList():
		return fmt.Sprintf("%s[%d]", n.parent.path(), n.index)
	default:
		return n.parent.path() + "." + strings.Trim(fmt.Sprintf("%.80q", n.key), `"`)
	}
}

// fail records a mistake at the node, unless there was an earlier one.
func (n *node) fail(problem string) {
	if *n.mistake == nil {
		*n.mistake = fmt.Errorf("%s: %s", n.path(), problem)
	}
}

// failWanting records that the node is not the value described.
func (n *node) failWanting(description string) {
	got := fmt.Sprintf("%.80v", n.token)
	switch text, isString := n.token.(string); {
	case n.isAbsent():
		got = "nothing"
	case n.isObject():
		got = "an object"
	case n.isList():
		got = "a list"
	case isString:
		got = fmt.Sprintf("%.80q", text)
	}
	n.fail("got " + got + ", want " + description)
}
