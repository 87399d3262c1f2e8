package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAWrongNamespaceIsNotIgnored(t *testing.T) {
	lists := map[string]string{
		"/api/v1/nodes": `{"items": []}`,
		"/apis/apps/v1/daemonsets": `{"items": [
			{"metadata": {"namespace": "net", "name": "k3snet", "labels": {"app.kubernetes.io/name": "k3snet"}}},
			{"metadata": {"name": "flannel"}, "spec": {"template": {"spec": {"containers": [{"name": "kube-flannel"}]}}}}]}`,
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if lists[r.URL.Path] == "" {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = io.WriteString(w, lists[r.URL.Path])
	}))
	defer server.Close()
	t.Setenv("KUBECONFIG", t.TempDir()+"/none")
	for command, want := range map[string]string{"migrate": "k3snet is in net, not in other", "routes": "no ConfigMap other/k3snet"} {
		root, out := rootCommand(), &strings.Builder{}
		root.SetOut(io.Discard)
		root.SetErr(out)
		root.SetArgs([]string{command, "--server", server.URL, "-n", "other"})
		if _, _ = fmt.Fprint(out, root.ExecuteContext(t.Context())); !strings.Contains(out.String(), want) {
			t.Errorf("%s: got %s", command, out)
		}
	}
}
