package kube

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// ProtobufMagic precedes the message that wraps every object in protobuf form.
const ProtobufMagic = "k8s\x00"

// maxRetryAfter bounds the pause that a server can ask for.
const maxRetryAfter = 5 * time.Minute

// Error is a refusal by the API server.
type Error struct {
	Code    int
	Message string

	retryAfterSeconds int
	versionTooNew     bool
}

func (e *Error) Error() string { return fmt.Sprintf("%s (HTTP %d)", e.Message, e.Code) }

// ParseStatus reads a Status in JSON or protobuf. Anything else gives a zero Error.
func ParseStatus(data []byte) *Error {
	var status metav1.Status
	if wrapped, ok := bytes.CutPrefix(data, []byte(ProtobufMagic)); ok {
		var envelope runtime.Unknown
		_ = envelope.Unmarshal(wrapped)
		_ = status.Unmarshal(envelope.Raw)
	} else {
		_ = json.Unmarshal(data, &status)
	}
	e := &Error{Code: int(status.Code), Message: status.Message}
	if d := status.Details; d != nil {
		e.retryAfterSeconds = int(d.RetryAfterSeconds)
		e.versionTooNew = slices.ContainsFunc(d.Causes, func(c metav1.StatusCause) bool { return c.Type == metav1.CauseTypeResourceVersionTooLarge })
	}
	return e
}

// refusal reads an answer that is no success. A proxy's has no Status.
func refusal(resp *http.Response) *Error {
	data, _ := io.ReadAll(io.LimitReader(resp.Body, 64<<10))
	e := ParseStatus(data)
	e.Code = resp.StatusCode
	e.Message = cmp.Or(e.Message, fmt.Sprintf("%s %s: %s", resp.Request.Method, resp.Request.URL.Path, http.StatusText(e.Code)))
	e.retryAfterSeconds, _ = strconv.Atoi(resp.Header.Get("Retry-After"))
	return e
}

// Code returns the HTTP status behind err, or 0.
func Code(err error) int {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return 0
}

// Refused reports whether err is about credentials or rights.
func Refused(err error) bool {
	return Code(err) == http.StatusUnauthorized || Code(err) == http.StatusForbidden
}

// RetryAfter returns the pause that a busy server has asked for with err, or 0.
func RetryAfter(err error) time.Duration {
	e, ok := errors.AsType[*Error](err)
	if !ok || e.Code != http.StatusTooManyRequests && e.Code < http.StatusInternalServerError {
		return 0
	}
	return time.Duration(min(max(e.retryAfterSeconds, 0), int(maxRetryAfter.Seconds()))) * time.Second
}

// LacksVersion reports whether the resourceVersion of a request is too old for
// the server, or too new.
func LacksVersion(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && (e.Code == http.StatusGone || e.versionTooNew)
}
