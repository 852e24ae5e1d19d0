package main

import (
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachSceneEndsAsItsTitleSays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		require.NoError(t, run(&out))
		outcomes := regexp.MustCompile(`=> .*`).FindAllString(out.String(), -1)
		require.Len(t, outcomes, len(scenes))
		for i, want := range []string{
			`OK .*: 3\)`, `InvalidArgument .*: 1\)`, `OK .*: 2\)`, `Unavailable .*: 2\)`, `\[1 2 3 4 5\] .*: 2\)`,
			`OK .*: 2\)`, `1000 calls were cut short.*: 1[23]\d\d\)`, `Unavailable .*: [345]\d\)`, `Unavailable .*: 12\)`,
			`\[1 2 3 4 5 6 7 8\] .*: 3\)`, `OK .*: 2\)`,
			`=> 0 of 150 calls failed.*: [12]\d\)`,
		} {
			assert.Regexp(t, want, outcomes[i], scenes[i].title)
		}
		assert.Regexp(t, `(?s)first call [a-z ]+ 27 times.*first call [a-z ]+ 9 times.*second call [a-z ]+ 3 times`, out.String())
	})
}
