package grpcretry

import (
	"errors"
	"net/url"

	"github.com/grpcretry/grpcretry/internal/roundtrip"
)

// redacted returns a call's error as observers and loggers get it. The text of a
// *url.Error quotes the whole URL, and a query often holds a secret.
func redacted(err error) error {
	request, _ := errors.AsType[*url.Error](err)
	if request == nil {
		return err
	}
	switch e := err.(type) { //nolint:errorlint // Only the outermost is this call's own.
	case *roundtrip.Error:
		return err
	case *Error:
		return &Error{Reason: redacted(e.Reason), Attempts: e.Attempts, Last: redacted(e.Last)}
	}
	return roundtrip.RedactRequest(err, request)
}

// revealed gives the error of an HTTP request its own text again, for the caller.
// Observers may still hold err.
func revealed(err error) error {
	switch e := err.(type) { //nolint:errorlint // Only the outermost is this call's own.
	case *roundtrip.Error:
		return e.Cause
	case *Error:
		if last, ok := e.Last.(*roundtrip.Error); ok { //nolint:errorlint // Likewise.
			return &Error{Reason: e.Reason, Attempts: e.Attempts, Last: last.Revealed()}
		}
	}
	return err
}
