package grpcretry_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/grpcretry/grpcretry/internal/testserver"
)

// An h2Frame is written to whichever stream it answers.
type h2Frame struct {
	kind, flags byte
	payload     []byte
}

const (
	h2Data, h2Headers, h2Reset, h2Settings, h2GoAway = 0, 1, 3, 4, 7
	h2EndStream, h2EndHeaders                        = 1, 4
)

func headerFrame(flags byte, pairs ...string) h2Frame {
	f := h2Frame{kind: h2Headers, flags: flags | h2EndHeaders}
	for i, text := range pairs { // HPACK literals, each under 127 bytes
		if i%2 == 0 {
			f.payload = append(f.payload, 0)
		}
		f.payload = append(append(f.payload, byte(len(text))), text...)
	}
	return f
}

func resetFrame(code byte) h2Frame { return h2Frame{kind: h2Reset, payload: []byte{0, 0, 0, code}} }

func plainHTTP(code string) []h2Frame {
	return []h2Frame{headerFrame(h2EndStream, ":status", code, "content-type", "text/html")}
}

func localReply(message string) []h2Frame {
	return []h2Frame{headerFrame(h2EndStream, ":status", "200", "content-type", "application/grpc", "grpc-status", "14", "grpc-message", message)}
}

var (
	grpcHeaders  = headerFrame(0, ":status", "200", "content-type", "application/grpc")
	emptyMessage = h2Frame{kind: h2Data, payload: make([]byte, 5)}
	wholeAnswer  = []h2Frame{grpcHeaders, emptyMessage, headerFrame(h2EndStream, "grpc-status", "0")}
	excludeAll   = []h2Frame{{kind: h2GoAway, payload: make([]byte, 8)}}
)

// A wireRig is a client of a server that answers in raw frames, as only proxies do.
type wireRig struct {
	*rig
	attempts atomic.Int32
}

// newWireRig answers each attempt, once it is half-closed, with the next of the
// answers, and then with wholeAnswer.
func newWireRig(t *testing.T, answers [][]h2Frame, opts ...grpc.DialOption) *wireRig {
	t.Helper()
	w, listener := new(wireRig), bufconn.Listen(1<<20)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serveFrames(conn, func() []h2Frame {
				if n := int(w.attempts.Add(1)); n <= len(answers) {
					return answers[n-1]
				}
				return wholeAnswer
			})
		}
	}()
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	w.rig = dialRig(t, testserver.Start(steps()), append(slices.Clone(opts), grpc.WithContextDialer(dial))...)
	return w
}

func (w *wireRig) saw(attempts int) {
	w.t.Helper()
	synctest.Wait()
	require.EqualValues(w.t, attempts, w.attempts.Load(), "attempts at the server")
}

func serveFrames(conn net.Conn, answer func() []h2Frame) {
	write := func(stream uint32, f h2Frame) {
		if f.kind == h2GoAway {
			stream = 0
		}
		head := binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(f.payload)), f.kind, f.flags}, stream)
		_, _ = conn.Write(append(head, f.payload...))
	}
	write(0, h2Frame{kind: h2Settings})
	const preface = 24
	_, err := io.CopyN(io.Discard, conn, preface)
	for head := make([]byte, 9); err == nil; {
		if _, err = io.ReadFull(conn, head); err != nil {
			return
		}
		_, err = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head)>>8))
		if head[3] == h2Data && head[4]&h2EndStream != 0 {
			for _, f := range answer() {
				write(binary.BigEndian.Uint32(head[5:]), f)
			}
		}
	}
}
