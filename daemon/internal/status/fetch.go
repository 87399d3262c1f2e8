package status

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// Fetch asks the running daemon.
func Fetch(ctx context.Context) (*Status, error) {
	data, err := get(ctx, "/status")
	if err != nil {
		return nil, err
	}
	status := &Status{}
	return status, json.Unmarshal(data, status)
}

// FetchConfig returns the running daemon's settings, without secrets.
func FetchConfig(ctx context.Context) (config.Config, error) {
	text, err := get(ctx, "/config")
	if err != nil {
		return config.Config{}, err
	}
	return config.Parse(text)
}

func get(ctx context.Context, path string) ([]byte, error) {
	client := http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return (&net.Dialer{}).DialContext(ctx, "unix", layout.Socket)
		},
	}}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://daemon"+path, nil)
	if err != nil {
		return nil, err
	}
	resp, err := client.Do(req)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return nil, failed.Err // the URL is made up
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	data, err := io.ReadAll(resp.Body)
	switch resp.StatusCode {
	case http.StatusOK:
		return data, err
	case http.StatusNotFound:
		return nil, errNoSuchPath
	case http.StatusBadRequest:
		return nil, Refusal(bytes.TrimSpace(data))
	}
	return nil, fmt.Errorf("the daemon answered %s", resp.Status)
}

var errNoSuchPath = errors.New("the daemon does not know that question")

// Refusal is a running daemon's reason for not answering.
type Refusal string

func (r Refusal) Error() string { return string(r) }
