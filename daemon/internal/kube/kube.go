// Package kube is a thin client for the Kubernetes API. client-go supplies
// credentials and transport; its typed clients are left out because their
// scheme alone costs more memory than the rest of the daemon.
package kube

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // a kubeconfig's "auth-provider: oidc"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/connrotation"
)

// Patch types.
const (
	MergePatch     = "application/merge-patch+json"
	StrategicPatch = "application/strategic-merge-patch+json"
)

const requestTimeout = 30 * time.Second

// userAgent is also the name under which the server records who wrote a field.
const userAgent = "k3snet"

// ErrNoCluster means that nothing says where the Nodes are.
var ErrNoCluster = errors.New("not running in a Kubernetes pod: give --kubeconfig, or --nodes-file to run without Kubernetes")

// Client talks to one API server.
type Client struct {
	http   *http.Client
	config *rest.Config
	base   *url.URL
	dialer *connrotation.Dialer
}

// Connect uses kubeconfig, or else the in-cluster credentials. A non-empty
// apiURL replaces the address and nothing else. No request is sent.
func Connect(kubeconfig, apiURL string) (*Client, error) {
	if kubeconfig != "" {
		cfg, err := clientcmd.BuildConfigFromFlags(apiURL, kubeconfig)
		if err != nil {
			return nil, fmt.Errorf("reading the kubeconfig: %w", err)
		}
		return New(cfg)
	}
	cfg, err := rest.InClusterConfig()
	switch {
	case errors.Is(err, rest.ErrNotInCluster) && apiURL != "":
		cfg = &rest.Config{}
	case errors.Is(err, rest.ErrNotInCluster):
		return nil, ErrNoCluster
	case err != nil:
		return nil, fmt.Errorf("reading the in-cluster credentials: %w", err)
	}
	if apiURL != "" {
		cfg.Host = apiURL
	}
	return New(cfg)
}

// Caller finds credentials as kubectl does: kubeconfig if given, else $KUBECONFIG,
// else ~/.kube/config, else k3s's file, else in-cluster. overrides may be nil.
func Caller(kubeconfig string, overrides *clientcmd.ConfigOverrides) clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	rules.MigrationRules = nil
	if _, err := os.Stat(clientcmd.RecommendedHomeFile); err != nil && os.Getenv("KUBECONFIG") == "" {
		rules.Precedence = append(rules.Precedence, "/etc/rancher/k3s/k3s.yaml")
	}
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
}

// ConnectAs uses the credentials that Caller has found.
func ConnectAs(caller clientcmd.ClientConfig) (*Client, error) {
	cfg, err := caller.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("no Kubernetes credentials found in %s: name a file that has some with --kubeconfig or KUBECONFIG",
			strings.Join(caller.ConfigAccess().GetLoadingPrecedence(), " or "))
	}
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return New(cfg)
}

// ConnectAsCaller is ConnectAs with nothing overridden.
func ConnectAsCaller(kubeconfig string) (*Client, error) { return ConnectAs(Caller(kubeconfig, nil)) }

// New returns a client for cfg, which it changes and keeps.
func New(cfg *rest.Config) (*Client, error) {
	cfg.UserAgent = userAgent
	cfg.WarningHandler = rest.NoWarnings{}
	// Compressing a large Node list costs both ends more than sending it.
	cfg.DisableCompression = true
	// A watch is silent for minutes, so only keepalives reveal a server that
	// vanished without a reset. The short dial timeout bounds reconnection.
	dialer := connrotation.NewDialer((&net.Dialer{
		Timeout:         3 * time.Second,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 3 * time.Second, Interval: time.Second, Count: 7},
		Control:         boundUnacknowledged,
	}).DialContext)
	cfg.Dial = dialer.DialContext
	base, _, err := rest.DefaultServerUrlFor(cfg)
	if err != nil {
		return nil, fmt.Errorf("the API server's address: %w", err)
	}
	client, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return nil, fmt.Errorf("loading the Kubernetes credentials: %w", err)
	}
	return &Client{http: client, config: cfg, base: base, dialer: dialer}, nil
}

// Reconnect ends the open connections, and the requests on them.
func (c *Client) Reconnect() {
	c.dialer.CloseAll()
	c.http.CloseIdleConnections()
}

// Timeout bounds one request: kubectl's --request-timeout, if that was given.
func (c *Client) Timeout() time.Duration { return cmp.Or(c.config.Timeout, requestTimeout) }

// Host returns the API server's host name or address.
func (c *Client) Host() string { return c.base.Hostname() }

// URL returns the address of path, which may have a query.
func (c *Client) URL(path string) string { return strings.TrimSuffix(c.base.String(), "/") + path }

// Config returns the credentials, for a request that leaves HTTP, as an exec does.
func (c *Client) Config() *rest.Config { return rest.CopyConfig(c.config) }

// Get decodes the object at path, which may have a query, into out.
func (c *Client) Get(ctx context.Context, path string, out any) error {
	return c.do(ctx, http.MethodGet, path, "", nil, out)
}

// Create posts in to the collection at path. out may be nil.
func (c *Client) Create(ctx context.Context, path string, in, out any) error {
	return c.do(ctx, http.MethodPost, path, "application/json", in, out)
}

// Patch applies a patch of the given type. out may be nil.
func (c *Client) Patch(ctx context.Context, path, patchType string, patch, out any) error {
	return c.do(ctx, http.MethodPatch, path, patchType, patch, out)
}

// Delete removes the object at path, if it exists.
func (c *Client) Delete(ctx context.Context, path string) error {
	err := c.do(ctx, http.MethodDelete, path, "", nil, nil)
	if Code(err) == http.StatusNotFound {
		return nil
	}
	return err
}

// do sends in as JSON and decodes the answer into out. Either may be nil. If a
// busy server names a pause, it tries again after that, for as long as its time lasts.
func (c *Client) do(ctx context.Context, method, path, contentType string, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout())
	defer cancel()
	var body []byte
	if in != nil {
		var err error
		body, err = json.Marshal(in)
		if err != nil {
			return err
		}
	}
	answer, err := c.send(ctx, method, path, contentType, "application/json", body)
	for RetryAfter(err) > 0 {
		select {
		case <-ctx.Done():
			return err
		case <-time.After(RetryAfter(err)):
		}
		answer, err = c.send(ctx, method, path, contentType, "application/json", body)
	}
	if err != nil {
		return err
	}
	defer func() { _ = answer.Close() }()
	if out == nil {
		_, err = io.Copy(io.Discard, answer)
		return err
	}
	return json.NewDecoder(answer).Decode(out)
}

// Stream returns the body at path, in the media type asked for. The caller
// must heed RetryAfter.
func (c *Client) Stream(ctx context.Context, path, accept string) (io.ReadCloser, error) {
	return c.send(ctx, http.MethodGet, path, "", accept, nil)
}

func (c *Client) send(ctx context.Context, method, path, contentType, accept string, body []byte) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.URL(path), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", accept)
	if contentType != "" {
		req.Header.Set("Content-Type", contentType)
	}
	resp, err := c.http.Do(req)
	if err != nil {
		if e, ok := errors.AsType[*url.Error](err); ok {
			err = e.Err
		}
		return nil, fmt.Errorf("API server %s: %w", c.base.Host, err)
	}
	if resp.StatusCode/100 == 2 {
		return resp.Body, nil
	}
	defer func() { _ = resp.Body.Close() }()
	return nil, refusal(resp)
}
