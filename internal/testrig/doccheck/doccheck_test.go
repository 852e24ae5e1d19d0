// Package doccheck_test keeps the docs' snippets compiled.
package doccheck_test

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryGoSnippetIsInAGoFile(t *testing.T) {
	repository := os.DirFS("../../..")
	squeezed := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	read := func(name string) string {
		data, err := fs.ReadFile(repository, name)
		require.NoError(t, err)
		return string(data)
	}

	var code strings.Builder
	require.NoError(t, fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if path.Ext(name) == ".go" {
			code.WriteString(squeezed(read(name)))
		}
		return err
	}))

	pages, err := fs.Glob(repository, "docs/*.md")
	require.NoError(t, err)
	snippets := 0
	for _, page := range append(pages, "README.md") {
		for _, block := range regexp.MustCompile("(?s)```go\\s(.*?)```").FindAllStringSubmatch(read(page), -1) {
			snippets++
			assert.True(t, strings.Contains(code.String(), squeezed(block[1])), "%s: no Go file has\n%s", page, block[1]) //nolint:testifylint // Contains would print all the code.
		}
	}
	assert.Positive(t, snippets)
}
