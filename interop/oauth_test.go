package interop

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/httpserver"
)

type retryingTokens struct {
	retrier *grpcretry.Retrier
	source  oauth2.TokenSource
}

func (r retryingTokens) Token() (token *oauth2.Token, err error) {
	err = r.retrier.Do(context.Background(), func(context.Context) error {
		token, err = r.source.Token()
		if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
			return &grpcretry.UpstreamError{Code: refusal.Response.StatusCode, Err: err}
		}
		return err
	})
	return token, err
}

func withOAuth(retrier *grpcretry.Retrier, source oauth2.TokenSource, base http.RoundTripper) *http.Client {
	client := &http.Client{Transport: &oauth2.Transport{
		Source: retryingTokens{retrier, source},
		Base:   retrier.Transport(base),
	}}
	return client
}

// This runs in virtual time, since it needs a minute of load.
func TestATokenEndpointThatFails(t *testing.T) {
	const calls, rate = 1200, 20
	for name, c := range map[string]struct {
		fault      http.HandlerFunc
		lasts      time.Duration
		failed     int
		maxFetches int
		slowest    time.Duration
	}{
		"503 for a moment":        {respond(503, ""), 200 * time.Millisecond, 0, 10, 400 * time.Millisecond},
		"a lost reply":            {loseReply, 200 * time.Millisecond, 0, 10, 400 * time.Millisecond},
		"503 for good":            {respond(503, ""), time.Hour, calls, calls * 105 / 100, 400 * time.Millisecond},
		"a secret that's refused": {respond(401, ""), time.Hour, calls, calls, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var fetches, orders, failed atomic.Int64
				back := time.Now().Add(c.lasts)
				server := httpserver.Start(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
					if req.URL.Path != "/token" {
						assert.Equal(t, "Bearer t", req.Header.Get("Authorization"))
						orders.Add(1)
						return
					}
					fetches.Add(1)
					if time.Now().Before(back) {
						c.fault(w, req)
						return
					}
					respond(200, `{"access_token":"t"}`, "Content-Type", "application/json")(w, req)
				}))
				defer server.Stop()
				config := clientcredentials.Config{TokenURL: "http://example.com/token", AuthStyle: oauth2.AuthStyleInHeader}
				source := config.TokenSource(context.WithValue(t.Context(), oauth2.HTTPClient, &http.Client{Transport: server.Transport()}))
				client := withOAuth(newRetrier(t), source, server.Transport())

				var running sync.WaitGroup
				for range calls {
					running.Go(func() {
						start := time.Now()
						if _, _, err := fetch(t, client, "POST", "http://example.com/orders", strings.NewReader("order")); err != nil {
							failed.Add(1)
						}
						assert.LessOrEqual(t, time.Since(start), c.slowest)
					})
					time.Sleep(time.Second / rate)
				}
				running.Wait()
				t.Logf("%d fetches of a token", fetches.Load())
				assert.EqualValues(t, c.failed, failed.Load())
				assert.EqualValues(t, calls-c.failed, orders.Load())
				assert.LessOrEqual(t, int(fetches.Load()), c.maxFetches)
			})
		})
	}
}
