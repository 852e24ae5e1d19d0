package httpserver

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
)

// A socket is a pipe that fails as a real connection does. With a pipe's own errors,
// a cut would not look like one, and TLS would not survive net/http's read deadlines.
type socket struct{ net.Conn }

func (s socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	return n, socketError("read", err)
}

func (s socket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	return n, socketError("write", err)
}

func socketError(op string, err error) error {
	switch {
	case errors.Is(err, io.ErrClosedPipe):
		return &net.OpError{Op: op, Net: "tcp", Err: syscall.ECONNRESET}
	case os.IsTimeout(err):
		return os.ErrDeadlineExceeded
	}
	return err
}

type socketListener struct{ net.Listener }

func (l socketListener) Accept() (net.Conn, error) {
	pipe, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return socket{pipe}, nil
}
