package grpcretry

// This file tells the errors that grpc-go and proxies make from a handler's own.

import (
	"errors"
	"io"
	"reflect"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	resetText     = "stream terminated by RST_STREAM with error code: "
	plainHTTPText = "unexpected HTTP status code received from server: "
)

// isTransportFailure reports whether the attempt was cut off on its way, though
// grpc-go gives it a code that says otherwise.
func isTransportFailure(a Attempt) bool {
	switch st := statusOf(a.Err); st.Code() {
	case codes.Internal:
		return cameWithoutTrailer(a, resetText) ||
			madeLocally(st, "server closed the stream without sending trailers") || madeLocally(st, "unexpected EOF")
	case codes.Unknown:
		return cameWithoutTrailer(a, plainHTTPText+"500")
	}
	return false
}

// A transportError marks a transport failure for [Classify], which has no trailer
// to go by. Only classifiers see one.
type transportError struct{ *withStatusError }

// isStreamCut reports whether something other than the handler ended the stream.
// Some proxies do that with the reset code that means Canceled.
func isStreamCut(a Attempt) bool {
	return isTransportFailure(a) || cameWithoutTrailer(a, resetText+"CANCEL")
}

// isNoBackend reports whether a proxy answered that it has no server to go to.
func isNoBackend(a Attempt) bool {
	st := statusOf(a.Err)
	if st.Code() != codes.Unavailable {
		return false
	}
	text := st.Message()
	// "overflow" is Envoy's circuit breaker, which sheds load from a backend that is there.
	fromEnvoy := text == "no healthy upstream" ||
		strings.HasPrefix(text, "upstream connect error or disconnect/reset before headers") && !strings.Contains(text, "overflow")
	return fromEnvoy || cameWithoutTrailer(a, plainHTTPText+"502") || cameWithoutTrailer(a, plainHTTPText+"503")
}

// neverReachedBackend tells a proxy that could not connect, however long it tried,
// from one whose backend died before it sent headers.
func neverReachedBackend(a Attempt) bool {
	text := statusOf(a.Err).Message()
	mayHaveDied := strings.HasPrefix(text, plainHTTPText+"502") || strings.Contains(text, "termination") || strings.Contains(text, "remote reset")
	return isNoBackend(a) && !mayHaveDied
}

// wasExcludedByGoAway reports whether the server, in closing the connection, said
// that it never took up the stream.
func wasExcludedByGoAway(err error) bool {
	st := statusOf(err)
	return madeLocally(st, "the connection is draining") ||
		madeLocally(st, "the stream is rejected because server is draining the connection")
}

// cameWithoutTrailer rules out a handler that passes on the text of its own
// downstream's failure, unless it had sent headers and sets no trailer.
func cameWithoutTrailer(a Attempt, prefix string) bool {
	return len(a.Trailer) == 0 && strings.HasPrefix(statusOf(a.Err).Message(), prefix)
}

// madeLocally reports whether st has a fixed text of grpc-go's, and was made in this
// process. Only its address tells it from the same words sent by a handler: the linker
// keeps one copy of equal literals. If it did not, a retry would be lost, never added.
func madeLocally(st *status.Status, literal string) bool {
	text := st.Message()
	return text == literal && reflect.ValueOf(text).UnsafePointer() == reflect.ValueOf(literal).UnsafePointer()
}

var errStatusLost = status.Error(codes.Unavailable, "grpcretry: the attempt ended without a status")

// isFalseEOF is for results that cannot truly be io.EOF. When an attempt dies inside
// its own retry, grpc-go returns that in place of the status, bare or wrapped.
func isFalseEOF(err error) bool {
	return isEOF(err) || errors.Is(err, io.EOF) && strings.Contains(err.Error(), "max retries exhausted")
}

func isEOF(err error) bool {
	return err == io.EOF //nolint:errorlint // Only the bare value ends a stream.
}

func replaceFalseEOF(err error) error {
	if isFalseEOF(err) {
		return errStatusLost
	}
	return err
}
