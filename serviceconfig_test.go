package grpcretry_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func parse(t *testing.T, json string) grpcretry.Option {
	t.Helper()
	opt, err := grpcretry.ParseServiceConfig([]byte(json))
	require.NoError(t, err)
	return opt
}

// forAll makes a config of one default entry.
func forAll(fields string) string { return `{"methodConfig": [{"name": [{}], ` + fields + `}]}` }

const layeredConfig = `{
  "loadBalancingConfig": [{"round_robin": {}}], "someFutureField": {"timeout": 1},
  "methodConfig": [
    {"name": [{"service": "a.A"}, {"service": "a.A"}], "waitForReady": true,
     "retryPolicy": {"maxAttempts": 7, "retryableStatusCodes": ["unavailable"]}},
    {"name": [{"service": "a.A", "method": "Inherits"}], "retry_policy": {"retryable_status_codes": [14, "CANCELLED"]}},
    {"name": [{"service": "a.A", "method": "Inherits"}], "retryPolicy": {"retryableStatusCodes": ["Canceled", "UNAVAILABLE"]}},
    {"name": [{"service": "a.A", "method": "NoPolicy"}], "timeout": "0s", "retryPolicy": null},
    {"name": [{"service": "a.A", "method": "NoCodes"}], "retryPolicy": {"maxAttempts": 5, "retryableStatusCodes": []}},
    {"name": [{"service": " a.A", "method": "Spaced "}], "retryPolicy": {"maxAttempts": 2, "retryableStatusCodes": [14]}},
    {"name": [], "retryPolicy": {"maxAttempts": 6, "retryableStatusCodes": [14]}},
    {"name": [{"service": "grpcretry.test.v1.TestService", "method": "FromAMixin"}]}
  ]
}`

func TestServiceConfigNamesMatchAsInGRPC(t *testing.T) {
	four := grpcretry.WithMaxAttempts(4)
	config, fromWindows := parse(t, layeredConfig), parse(t, "\ufeff"+strings.ReplaceAll(layeredConfig, "\n", "\r\n"))
	for name, opts := range map[string]options{"first": {config, four}, "last": {four, config}, "from Windows": {four, fromWindows}} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, always(down), opts...)
			for method, want := range map[string]int{"/a.A/Any": 7, "/a.A/Inherits": 4, "/a.A/NoPolicy": 1, "/a.A/NoCodes": 1, "/a.A/Spaced": 2, "/b.B/Any": 1} {
				assert.Equal(t, want, r.attemptsOf(method), method)
			}
		})
	}
	runInSynctest(t, "with other scopes", func(t *testing.T) {
		r := newRig(t, always(down), grpcretry.ForMethod("/b.B/", four), grpcretry.ForIdempotent(four), config)
		assert.Equal(t, 4, r.attemptsOf("/b.B/Any"))
		assert.Equal(t, 4, r.attemptsOf(service+"Get"))
		assert.Equal(t, 4, r.attemptsOf("/a.A/NoPolicy", four))

		r = newRig(t, always(down), grpcretry.ForMethod("/a.A/Any", config))
		assert.Equal(t, 7, r.attemptsOf("/a.A/Any"))
		assert.Equal(t, 3, r.attemptsOf("/a.A/NoPolicy"))
		assert.Equal(t, 1, r.attemptsOf("/a.A/NoPolicy", config))
	})
}

func TestServiceConfigFields(t *testing.T) {
	runInSynctest(t, "timeout covers the whole call", func(t *testing.T) {
		r := newRig(t, always(after(400*ms, down)), noJitter, parse(t, forAll(`"timeout": "0.700s", "retryPolicy": {"retryableStatusCodes": [14]}`)))
		assert.ErrorContains(t, r.call(), "deadline exceeded")
		assert.Equal(t, 700*ms, r.elapsed())
		r.saw(2)
	})
	runInSynctest(t, "perAttemptRecvTimeout", func(t *testing.T) {
		r := newRig(t, steps(stall), noJitter, parse(t, forAll(`"retryPolicy": {"perAttemptRecvTimeout": "2s", "retryableStatusCodes": [14]}`)))
		require.NoError(t, r.call())
		r.sawAt(0, 2100*ms)
	})
	runInSynctest(t, "a negative timeout is none", func(t *testing.T) {
		r := newRig(t, always(after(time.Hour, step{})), parse(t, forAll(`"timeout": "-1s"`)))
		require.NoError(t, r.call())
		r.saw(1)
	})
	runInSynctest(t, "hedgingPolicy", func(t *testing.T) {
		r := newRig(t, steps(fail(codes.Aborted), stall, stall, down), parse(t, forAll(
			`"hedgingPolicy": {"maxAttempts": 4, "hedgingDelay": ".5s", "nonFatalStatusCodes": ["ABORTED"]}`)))
		assertUntouched(t, r.call(), codes.Unavailable)
		r.sawAt(0, 0, 500*ms, time.Second)
	})
	runInSynctest(t, "hedgingPolicy with no delay", func(t *testing.T) {
		r := newRig(t, always(after(ms, step{})), parse(t, forAll(`"hedgingPolicy": {}`)))
		require.NoError(t, r.call())
		r.saw(3)
	})
	runInSynctest(t, "retryThrottling", func(t *testing.T) {
		r := newRig(t, always(down), noBackoff, parse(t, `{"retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},
			"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 99, "retryableStatusCodes": [14]}}]}`))
		require.ErrorIs(t, r.call(), grpcretry.ErrBudgetExhausted)
		r.saw(5) // as in grpc-go, which stops at the fifth failure
	})
}

func TestServiceConfigAgreesWithBuiltInRetry(t *testing.T) {
	config := forAll(`"retryPolicy": {"maxAttempts": 5, "initialBackoff": "0.2s", "maxBackoff": "1s",
		"backoffMultiplier": 3, "retryableStatusCodes": ["UNAVAILABLE", "ABORTED"]}`)
	late := func(s step) step { return after(ms, s) } // so that the request is always sent first
	for name, c := range map[string]struct {
		script []step
		waits  []time.Duration
	}{
		"exhausted": {[]step{down, down, down, down, down}, []time.Duration{200 * ms, 600 * ms, time.Second, time.Second}},
		"recovers":  {[]step{fail(codes.Aborted), {}}, []time.Duration{200 * ms}},
		"unlisted":  {[]step{fail(codes.ResourceExhausted)}, nil},
		"pushback":  {[]step{down, pushback("700"), down, pushback("-1")}, []time.Duration{200 * ms, 700 * ms, 200 * ms}},
	} {
		t.Run(name, func(t *testing.T) {
			eachShape(t, func(t *testing.T, call shape) {
				var outcomes []bool
				for _, dial := range [][]grpc.DialOption{{grpc.WithDefaultServiceConfig(config)}, interceptors(parse(t, config))} {
					r := dialRig(t, testserver.Start(func(a testserver.Attempt) step { return late(steps(c.script...)(a)) }), dial...)
					outcomes = append(outcomes, call(t.Context(), r) == nil)
					r.saw(len(c.waits) + 1)
					for i, wait := range c.waits {
						assertBetween(t, r.Attempts()[i+1].At.Sub(r.Attempts()[i].At)-ms, wait*8/10, wait*12/10)
					}
				}
				assert.Equal(t, outcomes[0], outcomes[1])
			})
		})
	}
}

const entry = "$.methodConfig[0]"

var configMistakes = map[string]string{
	``:                                "got empty input",
	`{`:                               "$: want valid JSON",
	`{"methodConfig": [],}`:           "line 1:21",
	`{} {}`:                           "line 1:4: invalid character '{' after top-level value",
	`{"other": 1, "other": 2}`:        "$.other: duplicate key",
	"\xff\xfe{\x00}\x00":              "want JSON saved as UTF-8",
	`[]`:                              "$: got a list, want an object",
	"{\n  'a'":                        "line 2:3",
	`{"retryPolicy": {}}`:             "$.retryPolicy: misplaced, want it in a methodConfig entry",
	`{"methodConfigs": []}`:           "$.methodConfigs: unknown key, want one of methodConfig,",
	`{"methodConfig": {}}`:            "$.methodConfig: got an object, want a list",
	`{"methodConfig": [7]}`:           entry + ": got 7, want an object",
	`{"retryThrottling": {"a\n": 1}}`: `$.retryThrottling.a\n: unknown key`,
	`{"retryThrottling": {}}`:         "$.retryThrottling.maxTokens: got nothing, want a number above 0",
	forAll(`"retryThrottling": {}`):   entry + ".retryThrottling: misplaced, want it at the top level",
	forAll(`"maxAttempts": 3`):        entry + ".maxAttempts: misplaced",
	forAll(`"timeuot": "1s"`):         entry + ".timeuot: unknown key",
	forAll(`"retryPolicies": {}`):     entry + ".retryPolicies: unknown key",
	forAll(`"timeout": "100ms"`):      entry + `.timeout: got "100ms", want a duration in seconds`,
	forAll(`"timeout": true`):         entry + ".timeout: got true, want a duration",
	forAll(`"timeout": 1e999`):        entry + ".timeout: got 1e999, want a duration",
	forAll(`"timeout": 5`):            entry + ".timeout: got 5, want a duration",
	forAll(`"name": [{}]`):            entry + ".name: duplicate key",
	forAll(`"Name": []`):              "repeats name",

	forAll(`"retryPolicy": {}, "hedgingPolicy": {}`):                      entry + ": got both",
	forAll(`"retryPolicy": {"maxAtempts": 3}`):                            entry + ".retryPolicy.maxAtempts: unknown key, want one of maxAttempts,",
	forAll(`"retryPolicy": {"maxAttempts": 2.5}`):                         entry + ".retryPolicy.maxAttempts: got 2.5, want a whole number",
	forAll(`"retryPolicy": {"maxAttempts": "many"}`):                      entry + ".retryPolicy.maxAttempts: got \"many\"",
	forAll(`"retryPolicy": {"maxBackoff": "-1s"}`):                        entry + `.retryPolicy.maxBackoff: got "-1s"`,
	forAll(`"retryPolicy": {"perAttemptRecvTimeout": 1}`):                 entry + ".retryPolicy.perAttemptRecvTimeout: got 1",
	`{"methodConfig": [{"name": [{"service": "a", "method": " "}]}]}`:     entry + `.name[0].method: got " "`,
	`{"methodConfig": [{"name": [{"service": " "}]}]}`:                    entry + `.name[0].service: got " "`,
	forAll(`"retryPolicy": {"backoffMultiplier": 0}`):                     entry + ".retryPolicy.backoffMultiplier: got 0",
	forAll(`"retryPolicy": {"retryableStatusCodes": [14, "BUSY"]}`):       entry + `.retryPolicy.retryableStatusCodes[1]: got "BUSY", want a status code`,
	forAll(`"hedgingPolicy": {"nonFatalStatusCodes": [17]}`):              entry + ".hedgingPolicy.nonFatalStatusCodes[0]: got 17",
	`{"methodConfig": [{"retryPolicy": {}}]}`:                             entry + ".name: names no method",
	`{"methodConfig": [{"name": [{"method": "Get"}]}]}`:                   entry + ".name[0].service: got nothing",
	`{"methodConfig": [{"name": [{"servce": "a.B"}]}]}`:                   entry + ".name[0].servce: unknown key",
	`{"methodConfig": [{"name": [{"service": "a", "method": "*"}]}]}`:     entry + `.name[0].method: got "*"`,
	`{"methodConfig": [{"name": [{}]}, {"name": [{}], "timeout": "1s"}]}`: "$.methodConfig[1].name[0]: duplicate of " + entry + ".name[0]",
}

func TestServiceConfigMistakesAreNamed(t *testing.T) {
	for json, want := range configMistakes {
		opt, err := grpcretry.ParseServiceConfig([]byte(json))
		assert.ErrorContains(t, err, want, json)
		assert.Nil(t, opt)
	}
}

func TestServiceConfigLimits(t *testing.T) {
	parse(t, "{"+strings.Repeat(" ", 1<<20-2)+"}")
	_, err := grpcretry.ParseServiceConfig(make([]byte, 1<<20+1))
	assert.ErrorContains(t, err, "at most 1 MiB")

	_, err = grpcretry.ParseServiceConfig([]byte(strings.Repeat("[", 1<<19) + strings.Repeat("]", 1<<19)))
	assert.ErrorContains(t, err, "exceeded max depth")
}

func FuzzParseServiceConfig(f *testing.F) {
	f.Add([]byte(layeredConfig))
	f.Add([]byte(forAll(`"timeout": "1s", "hedgingPolicy": {"maxAttempts": "2", "hedgingDelay": "1s", "nonFatalStatusCodes": [1]}`)))
	for json := range configMistakes {
		f.Add([]byte(json))
	}
	f.Fuzz(func(t *testing.T, json []byte) {
		opt, err := grpcretry.ParseServiceConfig(json)
		if err != nil {
			require.Regexp(t, `^grpcretry: service config: (\$|got )`, err.Error())
			return
		}
		require.NoError(t, grpcretry.Validate(opt))
		require.NoError(t, grpcretry.Do(t.Context(), func(context.Context) error { return nil }, opt, grpcretry.WithCallTimeout(0)))
	})
}
