package kube

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"
)

func serve(t *testing.T, answer func(*http.Request) string) *Client {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprint(w, answer(r)) }))
	t.Cleanup(server.Close)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	client, err := Connect("", server.URL)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestMissingKubeconfigIsNamed(t *testing.T) {
	file := filepath.Join(t.TempDir(), "misspelt")
	t.Setenv("KUBECONFIG", file)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	if _, err := ConnectAsCaller(""); err == nil || !strings.Contains(err.Error(), "found in "+file) {
		t.Errorf("got %v", err)
	}
}

func TestListFollowsPages(t *testing.T) {
	client := serve(t, func(r *http.Request) string {
		return map[string]string{
			"labelSelector=a%3Db&limit=500":              `{"metadata": {"continue": "two"}, "items": [{"metadata": {"name": "n1"}}]}`,
			"continue=two&labelSelector=a%3Db&limit=500": `{"items": [{"metadata": {"name": "n2"}}]}`,
		}[r.URL.RawQuery]
	})
	if nodes, err := List[NodeObject](t.Context(), client, NodesPath, Labelled("a=b")); err != nil || fmt.Sprint(nodes) != "[n1 n2]" {
		t.Errorf("got %v, %v", nodes, err)
	}
}

func TestLacksAsksAboutSubresources(t *testing.T) {
	client := serve(t, func(r *http.Request) string {
		var review struct {
			Spec struct{ ResourceAttributes map[string]string }
		}
		_ = json.NewDecoder(r.Body).Decode(&review)
		a := review.Spec.ResourceAttributes
		return fmt.Sprintf(`{"status": {"allowed": %t}}`, a["resource"] == "pods" && a["subresource"] == "log" && a["namespace"] == "ns")
	})
	inOne, inAll := Right{Verb: "get", Resource: "pods/log", Namespace: "ns"}, Right{Verb: "get", Resource: "pods/log"}
	if missing, err := client.Lacks(t.Context(), inOne, inAll); err != nil || len(missing) != 1 || missing[0] != inAll {
		t.Errorf("got %v, %v", missing, err)
	}
}

func TestAwait(t *testing.T) {
	away, wrong := errors.New("away"), errors.New("wrong")
	for _, c := range []struct {
		timeout time.Duration
		results []error
		want    string
	}{
		{time.Hour, []error{away, away, nil}, "<nil>"},
		{time.Hour, []error{away, Final{wrong}}, "wrong"},
		{-time.Second, []error{away}, "after -1s: away"},
	} {
		calls := 0
		err := Await(t.Context(), c.timeout, 0, func() error {
			calls++
			return c.results[calls-1]
		})
		if fmt.Sprint(err) != c.want || calls != len(c.results) {
			t.Errorf("%v gave %v after %d calls", c.results, err, calls)
		}
	}
}

func TestRequestIsRepeatedAfterThePauseAskedFor(t *testing.T) {
	bodies := make(chan string, 10)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- string(body)
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(map[bool]int{true: http.StatusTooManyRequests, false: http.StatusConflict}[len(bodies) == 1])
	}))
	defer server.Close()
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	client, err := Connect("", server.URL)
	if err != nil {
		t.Fatal(err)
	}
	start := time.Now()
	err = client.Patch(t.Context(), NodePath("n1"), MergePatch, Object{"a": 1}, nil)
	if Code(err) != http.StatusConflict || time.Since(start) < time.Second || len(bodies) != 2 || <-bodies+<-bodies != `{"a":1}{"a":1}` {
		t.Errorf("got %v after %v", err, time.Since(start))
	}
}

func TestOIDCKubeconfig(t *testing.T) {
	token := "e30." + base64.RawURLEncoding.EncodeToString([]byte(`{"exp": 9999999999}`)) + ".c2ln"
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = json.NewEncoder(w).Encode(r.Header.Get("Authorization"))
	}))
	defer server.Close()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(path, fmt.Appendf(nil, `
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: %[1]q, insecure-skip-tls-verify: true}}]
users: [{name: u, user: {auth-provider: {name: oidc, config: {idp-issuer-url: %[1]q, client-id: k, id-token: %[2]q}}}}]
`, server.URL, token), 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := ConnectAsCaller(path)
	var got string
	if err == nil {
		err = client.Get(t.Context(), "/", &got)
	}
	if err != nil || got != "Bearer "+token {
		t.Errorf("got %q, %v", got, err)
	}
}

// deadlineMeter notes how long a request may take, and sends none.
type deadlineMeter struct{ left time.Duration }

func (m *deadlineMeter) RoundTrip(r *http.Request) (*http.Response, error) {
	deadline, _ := r.Context().Deadline()
	m.left = time.Until(deadline)
	return nil, io.EOF
}

func TestALongerRequestTimeoutHolds(t *testing.T) {
	meter := &deadlineMeter{}
	client, err := New(&rest.Config{Host: "http://api.invalid", Timeout: time.Hour, Transport: meter})
	if err != nil {
		t.Fatal(err)
	}
	if err := client.Get(t.Context(), NodesPath, nil); !errors.Is(err, io.EOF) || meter.left < time.Hour/2 {
		t.Errorf("the request had %s: %v", meter.left, err)
	}
}
