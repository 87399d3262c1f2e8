package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// sourceRig runs the daemon's reader of policies by itself, on a node.
type sourceRig struct {
	*lab.Lab
	client *http.Client
}

func startSource(t *testing.T) sourceRig {
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true, NoPlugin: true})
	program := filepath.Join(l.Dir, "sourcetest")
	build := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-o", program, "./daemon/internal/policy/source/sourcetest")
	build.Dir, build.Env = lab.Root(), append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	n := l.Nodes[0]
	n.Start(lab.Cmd{Args: []string{program, l.API.DaemonKubeconfig(), n.Name, "127.0.0.1:80"}})
	return sourceRig{l, &http.Client{Timeout: lab.Patience, Transport: &http.Transport{DialContext: n.DialContext}}}
}

func (s sourceRig) get(path string) (string, error) {
	resp, err := s.client.Get("http://127.0.0.1" + path)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	text, err := io.ReadAll(resp.Body)
	return string(text), err
}

func (s sourceRig) answers(path, want string) {
	s.T.Helper()
	s.Eventually(path, func() error {
		if got, err := s.get(path); err != nil || !strings.HasSuffix(got, want) {
			return fmt.Errorf("got %q, %w; want %q", got, err, want)
		}
		return nil
	})
}

func (s sourceRig) want(scope string) { s.answers("/want/"+url.PathEscape(scope), "ok") }

func sourceFacts(state, kind string) string {
	var found []string
	for _, m := range regexp.MustCompile("(?m)^"+kind+" (.*)").FindAllStringSubmatch(state, -1) {
		found = append(found, m[1])
	}
	return strings.Join(found, "; ")
}

// shows waits until the facts of each kind are as given, and returns the whole state.
func (s sourceRig) shows(want map[string]string) (state string) {
	s.T.Helper()
	s.Eventually(fmt.Sprint("the source shows ", want), func() (err error) {
		state, err = s.get("/state")
		for kind, text := range want {
			if err == nil && sourceFacts(state, kind) != text {
				err = fmt.Errorf("%s differs in:\n%s", kind, state)
			}
		}
		return err
	})
	return state
}

func (s sourceRig) addPod(namespace, name, spec string, ips ...string) {
	s.T.Helper()
	s.API.Request("POST", lab.Pods(namespace), fmt.Sprintf(`{"metadata": {"name": %q}, "spec": {%s,
		"containers": [{"name": "c", "image": "none"}]}}`, name, spec), nil)
	status := corev1.PodStatus{Phase: corev1.PodRunning}
	for _, ip := range ips {
		status.PodIP, status.PodIPs = ips[0], append(status.PodIPs, corev1.PodIP{IP: ip})
	}
	s.API.Request("PATCH", lab.Pods(namespace)+"/"+name+"/status", map[string]any{"status": status}, nil)
}

// podWatches waits for the API server's own count.
func (s sourceRig) podWatches(want int) {
	s.T.Helper()
	env := []string{"KUBECONFIG=" + s.API.Kubeconfig("admin"), "HOME=" + s.Dir}
	s.Eventually("the count of Pod watches", func() error {
		out, err := s.API.Exec(lab.Cmd{Args: []string{"kubectl", "get", "--raw", "/metrics"}, Env: env})
		got := 0
		gauge := regexp.MustCompile(`apiserver_longrunning_requests\{.*resource="pods".*\} (\d)`)
		for _, m := range gauge.FindAllStringSubmatch(out.Stdout, -1) {
			got += int(m[1][0] - '0')
		}
		if err != nil || got != want {
			return fmt.Errorf("got %d, want %d: %w", got, want, err)
		}
		return nil
	})
}

func TestPolicySourceFollowsTheAPI(t *testing.T) {
	t.Parallel()
	type is = map[string]string
	lab.Need(t, "kubectl")
	s := startSource(t)
	api := s.API
	s.shows(is{"listed": "false", "refused": "true"})
	s.answers("/count", "(HTTP 403)")
	api.GrantPolicyRights()
	s.shows(is{"listed": "true", "failing": "false", "policy": ""})

	api.CreateNamespace("a", is{"team": "red"})
	api.CreateNamespace("b", nil)
	const here, there = `"nodeName": "n1"`, `"nodeName": "n2"`
	s.addPod("a", "web", here+`, "initContainers": [{"name": "s", "image": "none", "restartPolicy": "Always",
		"ports": [{"name": "http", "containerPort": 80}]}]`, "10.42.1.2")
	s.addPod("a", "new", here)
	s.addPod("a", "host", here+`, "hostNetwork": true`, "192.168.77.11")
	s.addPod("a", "job", there, "10.42.2.3")
	s.addPod("b", "db", there, "10.42.2.2", "fd00:42:0:2::2")
	for _, name := range []string{"one", "two"} {
		api.Request("POST", lab.Policies("a"), `{"metadata": {"name": "`+name+`"}, "spec": {"podSelector": {}}}`, nil)
	}
	const namespaced = "NetworkPolicy one []; NetworkPolicy two []"
	s.shows(is{"policy": namespaced, "have": "{false [] false false}", "local": "", "peer": "", "namespace-a": ""})
	// The server watches Pods for itself.
	const own = 1
	s.podWatches(own)

	const web, job, db = "a/web [10.42.1.2] map[] [{http 6 80}]", "a/job [10.42.2.3] map[] []", "b/db [10.42.2.2 fd00:42:0:2::2] map[] []"
	s.want(`{"Local": true, "PodsOf": ["a"]}`)
	s.shows(is{
		"have": "{true [a] false false}", "local": "new []; web [10.42.1.2]", "peer": job + "; " + web, "namespace-a": "red", "node": "",
	})
	s.podWatches(own + 2)
	api.Request("PATCH", lab.Pods("a")+"/job/status", `{"status": {"phase": "Succeeded"}}`, nil)
	s.shows(is{"peer": web})
	api.Request("DELETE", lab.Pods("a")+"/web?gracePeriodSeconds=600", nil, nil)
	api.Request("DELETE", lab.Pods("a")+"/new?gracePeriodSeconds=0", nil, nil)
	s.want(`{"Local": true, "AllPods": true, "Nodes": true}`)
	s.shows(is{
		"have": "{true [] true true}", "peer": web + "; " + db, "local": "web [10.42.1.2]",
		"node": "[192.168.77.11 fd00:77::11] map[]; [192.168.77.12 fd00:77::12] map[]",
	})

	for path, want := range (is{
		"/pod/a/web": "web on n1", "/pod/a/none": "no such Pod", "/pod/a/host": "host's network", "/pod/a/job": "has finished",
		"/count":        "2",
		"/at/10.42.2.2": "db on n2", "/at/fd00:42:0:2::2": "db on n2",
		"/at/10.42.2.3": "<nil>", "/at/192.168.77.11": "<nil>", "/at/fd00:42:0:2::9": "<nil>", "/at/2001:db8::1": "<nil>",
	}) {
		s.answers(path, want)
	}

	api.InstallPolicyCRD()
	api.Request("POST", lab.ClusterPolicies, `{"apiVersion": "policy.networking.k8s.io/v1beta1", "kind": "ClusterNetworkPolicy",
		"metadata": {"name": "all"}, "spec": {"tier": "Admin", "priority": 1, "subject": {"namespaces": {}},
		"egress": [{"action": "Accept", "to": [{"domainNames": ["example.com"]}]}]}}`, nil)
	const all = "all [egress[0].to[0]: domainNames is not supported; it matches nothing]"
	changes := sourceFacts(s.shows(is{"policy": "Admin " + all + "; " + namespaced}), "changes")
	s.answers("/count", "3")

	// A restart of the server changes nothing, and neither does a version that is no longer served.
	steady := is{"listed": "true", "have": "{true [] true true}", "changes": changes, "failing": "true"}
	api.StopServer()
	s.shows(steady)
	api.StartServer()
	steady["failing"] = "false"
	s.shows(steady)
	const crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusternetworkpolicies.policy.networking.k8s.io"
	var definition map[string]any
	api.Request("GET", crd, nil, &definition)
	for _, v := range definition["spec"].(map[string]any)["versions"].([]any) {
		v.(map[string]any)["served"] = v.(map[string]any)["name"] == "v1alpha2"
	}
	api.Request("PUT", crd, definition, nil)
	s.Eventually("v1beta1 is gone", func() error {
		if api.TryRequest("GET", lab.ClusterPolicies, nil, nil) == nil {
			return fmt.Errorf("it is served")
		}
		return nil
	})
	api.Request("PATCH", strings.Replace(lab.ClusterPolicies, "v1beta1", "v1alpha2", 1)+"/all", `{"spec": {"tier": "Baseline"}}`, nil)
	var policyChanges, podChanges int
	_, _ = fmt.Sscan(changes, &policyChanges, &podChanges)
	s.shows(is{"changes": fmt.Sprint(policyChanges+1, podChanges), "policy Baseline": all})

	api.RemovePolicyCRD()
	s.want(`{}`)
	s.shows(is{
		"listed": "true", "failing": "false", "policy": namespaced, "have": "{false [] false false}", "local": "", "peer": "", "node": "",
	})
	s.podWatches(own)
}
