package interop

import (
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPostsThroughAGracefulHTTP2Restart(t *testing.T) {
	const workers, posts = 20, 600
	var runs [posts]atomic.Int32
	s := newSite(t, func(_ http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		if number, err := strconv.Atoi(string(body)); assert.NoError(t, err) {
			runs[number].Add(1)
		}
	})
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	s.Config.Protocols = &protocols
	s.Start()
	base, url := newBase(t), s.URL
	base.Protocols = &protocols
	client := &http.Client{Transport: newRetrier(t).Transport(base)}
	_, _, err := fetch(t, client, "POST", url, strings.NewReader("0"))
	require.NoError(t, err)

	var next atomic.Int64
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for number := next.Add(1); number < posts; number = next.Add(1) {
				_, _, err := fetch(t, client, "POST", url, strings.NewReader(strconv.FormatInt(number, 10)))
				assert.NoError(t, err)
			}
		})
	}
	waitFor(t, "some load", func() bool { return next.Load() > posts/4 })
	require.NoError(t, s.Config.Shutdown(bounded(t)))
	s.listen(s.Listener.Addr().String())
	s.Config.Protocols = &protocols
	s.Start()
	running.Wait()
	for number := range runs {
		assert.EqualValues(t, 1, runs[number].Load(), "POST %d", number)
	}
}
