package fleet

import (
	"encoding/json"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/kube"
)

func decode[T any](t *testing.T, text string) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		t.Fatal(err)
	}
	return v
}

func TestAffinityChoosesNodes(t *testing.T) {
	node := decode[kube.NodeObject](t, `{"metadata": {"name": "n1", "labels": {"type": "virtual", "cores": "4"}}}`)
	const notVirtual = `{"matchExpressions": [{"key": "type", "operator": "NotIn", "values": ["virtual"]}]}`
	for terms, want := range map[string]bool{
		``: true, `{}`: false, notVirtual: false,
		notVirtual + `, {"matchFields": [{"operator": "In", "values": ["n1"]}]}`:                                                true,
		`{"matchFields": [{"operator": "NotIn", "values": ["n1"]}]}`:                                                            false,
		`{"matchExpressions": [{"key": "a", "operator": "DoesNotExist"}, {"key": "cores", "operator": "Gt", "values": ["2"]}]}`: true,
		`{"matchExpressions": [{"key": "type", "operator": "Exists"}, {"key": "cores", "operator": "Lt", "values": ["2"]}]}`:    false,
	} {
		template := decode[kube.PodSpec](t,
			`{"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [`+terms+`]}}}}`)
		if Admits(template, node) != want {
			t.Errorf("the terms %s should give %t", terms, want)
		}
	}
}

func TestAdviceFitsThePodsThatAreLeft(t *testing.T) {
	const (
		running = `"status": {"podIPs": [{"ip": "10.42.0.2"}]}}`
		logs    = `{"metadata": {"namespace": "a", "name": "logs-x", "ownerReferences": [{"kind": "DaemonSet", "name": "logs"}]}, ` + running
		static  = `{"metadata": {"namespace": "a", "name": "web-n1", "ownerReferences": [{"kind": "Node", "name": "n1"}]}, ` + running
		web     = `{"metadata": {"namespace": "a", "name": "web"}, ` + running
	)
	for pods, want := range map[string]string{
		logs + "," + web:                 "2 pods use the pod network, a/web among them: drain the nodes first",
		logs + "," + logs + "," + static: "3 pods use the pod network, and a drain leaves them: remove DaemonSet a/logs, static pod a/web-n1, or",
	} {
		if err := refusal(decode[[]kube.Pod](t, "["+pods+"]")); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestPodsCannotSteerTheTerminal(t *testing.T) {
	var out strings.Builder
	(&Fleet{out: &out}).Say("n1: FAILED: %s", indented("a\x1b[2J\rb\nn2: clean\n"))
	if want := "n1: FAILED: a [2J b\n  n2: clean\n"; out.String() != want {
		t.Errorf("got %q", &out)
	}
}
