package recipes

import (
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/grpcretry/grpcretry"
)

func markAsSafe(req *http.Request) {
	req.Header["Idempotency-Key"] = nil
}

// classifyAPI is for an API that has signals of its own. Give it to grpcretry.WithClassifier.
func classifyAPI(a grpcretry.Attempt) grpcretry.Class {
	upstream, ok := errors.AsType[*grpcretry.UpstreamError](a.Err)
	if !ok {
		return grpcretry.Classify(a.Err)
	}
	header := func(name string) string { return strings.Join(a.Header.Get(name), ",") }

	reset, err := strconv.ParseInt(header("X-RateLimit-Reset"), 10, 64)
	isLimit := upstream.Code == http.StatusForbidden || upstream.Code == http.StatusTooManyRequests
	if isLimit && header("X-RateLimit-Remaining") == "0" && err == nil {
		upstream.RetryAfter = max(upstream.RetryAfter, time.Until(time.Unix(reset, 0)), time.Second)
	}
	switch {
	case upstream.Code == http.StatusRequestTimeout:
		return grpcretry.Retryable
	case (upstream.Code == http.StatusForbidden || upstream.Code == 529) && upstream.RetryAfter > 0:
		return grpcretry.Retryable
	}
	return grpcretry.Classify(a.Err)
}

func withPings(retrier *grpcretry.Retrier, base *http.Transport) *http.Client {
	base.HTTP2 = &http.HTTP2Config{SendPingTimeout: 10 * time.Second, PingTimeout: 5 * time.Second}
	client := &http.Client{Transport: retrier.Transport(base)}
	return client
}
