package serviceconfig_test

import (
	"maps"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/serviceconfig"
)

// grpcLoads asks grpc-go's own parser. The client never connects.
func grpcLoads(json string) bool {
	conn, err := grpc.NewClient("passthrough:///unused",
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(json))
	return err == nil && conn.Close() == nil
}

// Each <slot> of the template stands for a value that the test varies.
const template = `{"future": <future>, "retryThrottling": <throttling>, "methodConfig": <entries>}`

var slots = map[string]string{
	"future":     `0`,
	"throttling": `{"maxTokens": <number>, "tokenRatio": <number>}`,
	"entries":    `[<entry>]`,
	"entry":      `{"name": <names>, "timeout": <timeout>, "waitForReady": <bool>, "future": <future>, "retryPolicy": <policy>}`,
	"names":      `[<name>]`,
	"name":       `{"service": <service>, "method": <method>}`,
	"service":    `"a.B"`,
	"method":     `"Get"`,
	"timeout":    `"1s"`,
	"bool":       `true`,
	"policy": `{"maxAttempts": <number>, "initialBackoff": <duration>, "maxBackoff": <duration>,
		"backoffMultiplier": <number>, "retryableStatusCodes": <codes>, "perAttemptRecvTimeout": "1s"}`,
	"number":   `2`,
	"duration": `"1s"`,
	"codes":    `[<code>]`,
	"code":     `14`,
}

func fillTemplate(slot, value string) string {
	json := template
	for strings.Contains(json, "<") {
		json = strings.ReplaceAll(json, "<"+slot+">", value)
		for other, usual := range slots {
			if other != slot {
				json = strings.ReplaceAll(json, "<"+other+">", usual)
			}
		}
	}
	return json
}

var oddValues = []string{
	`null`, `true`, `{}`, `[]`, `[ ]`, `[null]`, `[{}]`, `[[]]`, `{"a": 1, "a": 2}`, `{"SERVICE": "a.B"}`, `{"\u0073ervice": "a.B"}`,
	`0`, `-0`, `1`, `16`, `17`, `0.5`, `1e2`, `1000`, `1e999`, `9223372036854775807`,
	`""`, `" "`, `"Get "`, `"\tGet\n"`, `"G et"`, `"*"`, `"a/b"`, `"é"`, `"\ud800"`, `"\"]},:\\"`, `"OK"`, `"CANCELLED"`,
	`"0s"`, `"-0s"`, `"-1s"`, `"+1s"`, `"01s"`, `"1.s"`, `".5s"`, `"00.000000001s"`, `"315576000000s"`, `"-315576000000s"`,
	strings.Repeat("[", 9000) + strings.Repeat("]", 9000),
}

// The refusals that the docs list, as far as the template can reach them.
const deliberateRefusal = `unknown key|misplaced|duplicate|names no method|\.(service|method): got "( |G et|\*|a/b)"`

func TestWhatGRPCLoadsIsAccepted(t *testing.T) {
	accepted := 0
	for _, slot := range slices.Sorted(maps.Keys(slots)) {
		for _, value := range oddValues {
			json := fillTemplate(slot, value)
			if !grpcLoads(json) {
				continue
			}
			if _, err := serviceconfig.Parse([]byte(json)); err != nil {
				assert.Regexp(t, deliberateRefusal, err.Error(), "%s = %.40s", slot, value)
			} else {
				accepted++
			}
		}
	}
	assert.Greater(t, accepted, 100, "configs that both accept")

	require.True(t, grpcLoads("null"))
	_, err := serviceconfig.Parse([]byte("null"))
	assert.NoError(t, err)
}

func TestDurations(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0s": 0, "01s": time.Second, "+1.s": time.Second, ".5s": time.Second / 2, "0.000000001s": 1, "315576000000s": math.MaxInt64,
	} {
		config, err := serviceconfig.Parse([]byte(fillTemplate("timeout", strconv.Quote(text))))
		require.NoError(t, err)
		assert.Equal(t, &want, config.Methods["/a.B/Get"].Timeout, text)
	}
}

// repeated fills size bytes with a list of item, where # is a counter.
func repeated(size int, before, item, after string) []byte {
	json := []byte(before)
	for i := int64(0); len(json) < size-len(after)-len(item)-10; i++ {
		json = append(json, strings.ReplaceAll(item, "#", strconv.FormatInt(i, 36))+","...)
	}
	return append(json[:len(json)-1], after...)
}

// BenchmarkMemory parses the costliest files of 1 MiB, and fails if one takes
// 256 MiB. It counts every byte allocated, so the peak is lower still.
func BenchmarkMemory(b *testing.B) {
	const (
		entries = `{"methodConfig":[`
		names   = entries + `{"timeout":"1s","retryPolicy":{"retryableStatusCodes":[1]},"name":[`
		codes   = entries + `{"name":[{}],"retryPolicy":{"retryableStatusCodes":[`
	)
	nested := strings.Repeat("[", 9000) + strings.Repeat("]", 9000)
	for _, c := range []struct {
		name, before, item, after string
		valid                     bool
	}{
		{"bad entries", entries, `1`, `]}`, false},
		{"bad last entry", entries, `{}`, `,1]}`, false},
		{"bad syntax", entries, `{}`, `]`, false},
		{"too deep", ``, strings.Repeat("[", 10000) + "0", ``, false},
		{"deep values", `{"a":[`, nested, `]}`, true},
		{"tiny values", `{"a":[`, `0`, `]}`, true},
		{"tiny lists", `{"a":[`, `[0]`, `]}`, true},
		{"repeated keys", `{`, `"":0`, `}`, false},
		{"refused keys", `{"retryThrottling":{`, `"#":0`, `}}`, false},
		{"unknown keys", `{`, `"X_#":0`, `}`, true},
		{"empty entries", entries, `{}`, `]}`, true},
		{"escaped keys", entries, `{"\n":0}`, `]}`, true},
		{"empty keys", entries, `{"":0}`, `]}`, true},
		{"skipped entries", entries, `{"name":[],"hedgingPolicy":{}}`, `]}`, true},
		{"equal entries", entries, `{"name":[{}],"retryPolicy":{}}`, `]}`, true},
		{"good entries", entries, `{"name":[{"service":"#"}],"timeout":"1s"}`, `]}`, true},
		{"late conflict", entries, `{"\n":0}`, `,{"name":[{}]},{"name":[{}],"timeout":"1s"}]}`, false},
		{"equal names", names, `{}`, `]}]}`, true},
		{"good names", names, `{"service":"#"}`, `]}]}`, true},
		{"numbered codes", codes, `1`, `]}}]}`, true},
		{"named codes", codes, `"OK"`, `]}}]}`, true},
	} {
		b.Run(c.name, func(b *testing.B) {
			json := repeated(1<<20, c.before, c.item, c.after)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			for b.Loop() {
				_, err := grpcretry.ParseServiceConfig(json)
				require.Equal(b, c.valid, err == nil, "%v", err)
			}
			runtime.ReadMemStats(&after)
			mebibytes := float64(after.TotalAlloc-before.TotalAlloc) / float64(b.N) / (1 << 20)
			b.ReportMetric(mebibytes, "MiB/op")
			assert.Less(b, mebibytes, 256.0, "MiB allocated")
		})
	}
}

// BenchmarkOversizedFile shows that a file over the limit is refused before any parsing.
func BenchmarkOversizedFile(b *testing.B) {
	json := repeated(16<<20, `{"methodConfig":[`, `{}`, `]}`)
	for b.Loop() {
		_, err := grpcretry.ParseServiceConfig(json)
		require.ErrorContains(b, err, "at most 1 MiB")
	}
}
