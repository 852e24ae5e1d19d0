package grpcretry_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// A connectFault makes a client's first dials fail, and returns the number that it has failed.
type connectFault func(base *http.Transport, dials int32) (failed func() int32)

func failingDials(dial func() (net.Conn, error)) connectFault {
	return func(base *http.Transport, dials int32) func() int32 {
		var count atomic.Int32
		usual := base.DialContext
		base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if count.Load() == dials {
				return usual(ctx, network, addr)
			}
			count.Add(1)
			return dial()
		}
		return count.Load
	}
}

// refusingProxy has the first dials go to a forward proxy in memory, which runs refuse.
func refusingProxy(scheme string, refuse func(net.Conn)) connectFault {
	return func(base *http.Transport, dials int32) func() int32 {
		failed := failingDials(func() (net.Conn, error) {
			client, proxy := net.Pipe()
			go func() {
				refuse(proxy)
				_ = proxy.Close()
			}()
			return client, nil
		})(base, dials)
		base.Proxy = func(*http.Request) (proxy *url.URL, _ error) {
			if failed() < dials {
				proxy = &url.URL{Scheme: scheme, Host: "proxy.example.com"}
			}
			return proxy, nil
		}
		return failed
	}
}

func answerToConnect(status string) connectFault {
	return refusingProxy("http", func(conn net.Conn) {
		_, _ = http.ReadRequest(bufio.NewReader(conn))
		_, _ = fmt.Fprintf(conn, "HTTP/1.1 %s\r\n\r\n", status)
	})
}

func answerOfSOCKS(code byte) connectFault {
	return refusingProxy("socks5", func(conn net.Conn) {
		for _, answer := range [][]byte{{5, 0}, {5, code, 0, 1}} {
			_, _ = conn.Read(make([]byte, 512))
			_, _ = conn.Write(answer)
		}
	})
}

func TestAFailureToConnectIsRetriedInEveryPassingForm(t *testing.T) {
	_, noSocket := net.Dial("unix", filepath.Join(t.TempDir(), "s"))
	require.ErrorIs(t, noSocket, os.ErrNotExist)
	fullBacklog := &net.OpError{Op: "dial", Net: "unix", Err: os.NewSyscallError("connect", syscall.EAGAIN)}
	_, noFile := os.Open(filepath.Join(t.TempDir(), "key.pem"))
	dialError := func(err error) connectFault { return failingDials(func() (net.Conn, error) { return nil, err }) }

	for name, fault := range map[string]connectFault{
		"a Unix socket's missing file": dialError(noSocket),
		"a Unix socket's full backlog": dialError(fullBacklog),
		"502 to CONNECT":               answerToConnect("502 Bad Gateway"),
		"503 to CONNECT":               answerToConnect("503 Service Unavailable"),
		"504 to CONNECT":               answerToConnect("504 Gateway Timeout"),
		"nginx's 503":                  answerToConnect("503 Service Temporarily Unavailable"),
		"HAProxy's 504":                answerToConnect("504 Gateway Time-out"),
		"SOCKS, network unreachable":   answerOfSOCKS(3),
		"SOCKS, host unreachable":      answerOfSOCKS(4),
		"SOCKS, connection refused":    answerOfSOCKS(5),
	} {
		runInSynctest(t, name+", under Do", func(t *testing.T) {
			r := newWebRig(t, false, nil)
			fault(r.transport, 1)
			r.assertRetried(t, "", 1)
		})
		for _, method := range []string{"GET", "POST"} {
			runInSynctest(t, name+", waited out by a "+method, func(t *testing.T) {
				s := newWorkingSite(t, false, nil, grpcretry.WithMaxAttempts(1))
				s.stopFor(0)
				time.Sleep(ms)
				failed := fault(s.base, 5)
				assert.Equal(t, gotOK, s.send(method, http.Header{}))
				assert.EqualValues(t, 5, failed())
				s.saw(2)
			})
		}
	}
	for name, fault := range map[string]connectFault{
		"another missing file": dialError(noFile),
		"403 to CONNECT":       answerToConnect("403 Forbidden"),
		"407 to CONNECT":       answerToConnect("407 Proxy Authentication Required"),
		"SOCKS, not allowed":   answerOfSOCKS(2),
	} {
		runInSynctest(t, "but not "+name, func(t *testing.T) {
			r := newWebRig(t, false, nil)
			fault(r.transport, 1)
			r.assertNotRetried(t, "", 0)
		})
	}
	assert.False(t, grpcretry.IsRetryable(errors.New("Service Unavailable")), "the words alone")
}
