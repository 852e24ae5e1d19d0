package roundtrip

import (
	"io"
	"net/http"
)

// AfterBody has release, which may be nil, called when resp's body ends or is closed.
// A caller that reads a body to its end and never closes it then leaks nothing.
func AfterBody(resp *http.Response, release func()) {
	if release == nil {
		return
	}
	if resp.Body == http.NoBody {
		release()
		return
	}
	body := &releasingBody{resp.Body, release}
	if w, ok := resp.Body.(io.Writer); ok {
		resp.Body = upgradedBody{body, w}
	} else {
		resp.Body = body
	}
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b *releasingBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.release()
	}
	return n, err
}

func (b *releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}

// An upgradedBody is the connection itself, after 101 Switching Protocols.
type upgradedBody struct {
	*releasingBody
	io.Writer
}

// CloseWrite is how httputil.ReverseProxy passes on a half close.
func (b upgradedBody) CloseWrite() error {
	if conn, ok := b.Writer.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return http.ErrNotSupported
}
