package roundtrip

import (
	"io"
	"net/http"
)

// AfterClose has release, which may be nil, called when resp's body is closed.
func AfterClose(resp *http.Response, release func()) {
	if release == nil {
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
