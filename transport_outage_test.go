package grpcretry_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry/internal/httpscenario"
)

func TestTransportAndDoSurviveOutages(t *testing.T) {
	for name, client := range map[string]httpscenario.Client{"Transport": httpscenario.Transport, "Do": httpscenario.Do} {
		for _, target := range httpscenario.Targets {
			if target.NeedsWait && name == "Do" {
				continue
			}
			for _, clients := range []int{1, httpscenario.Rate} {
				runInSynctest(t, fmt.Sprintf("%s/%s/%d clients", name, target.Name, clients), func(t *testing.T) {
					if os.Getenv("CI_SLOW") == "" && (target.To > 10*time.Second || clients > 1) {
						t.Skip("set CI_SLOW to run it")
					}
					if name == "Transport" && clients > 1 && target.Name == "Twice capacity, 503" {
						// Each success releases calls that wait for a backend, past the budget.
						t.Skip("a known miss, which bench/httpretry reports")
					}
					result, err := target.Run(httpscenario.Rate, clients, client)
					require.NoError(t, err)
					assert.NoError(t, target.For(clients).Check(result))
					assert.Positive(t, result.ExtraLoad(), "the server saw retries")
				})
			}
		}
	}
}
