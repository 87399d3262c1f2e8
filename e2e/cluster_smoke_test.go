package e2e

import (
	"fmt"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func checkSmokeTest(t *testing.T, s *clusterScene) {
	s.ServeDNS(s.servers[0])
	out, err := s.Command("smoke-test", "--check-timeout=1m", fmt.Sprintf("--egress=%s:%d", s.Outside.IP(lab.V4), lab.Port))
	t.Log(out.Stdout)
	s.Must(err)
	const all = ` +ok 4/4 +ok 4/4 +ok 2/2 +ok 4/4 +ok 4/4 +ok 4/4 +ok 4/4 +ok 1/1 +ok 1/1 +ok 1/1\n`
	wantPrinted(t, out.Stdout, "n1"+all, "n2"+all, `All checks passed\.`)
}

func checkSmokeTestFailures(t *testing.T, s *clusterScene) {
	out, _ := s.Command("smoke-test", "--kubeconfig="+s.API.Kubeconfig("nobody"))
	wantPrinted(t, out.Stderr, "nothing was done", "create pods in kube-system", "list nodes cluster-wide")

	n2 := s.Nodes[1]
	n2.NFT(`table inet fault { chain in {
		type filter hook prerouting priority -400
		udp dport 8472 meta nfproto ipv4 drop
		udp dport 8472 meta length > 1499 drop
	}; chain bypass {
		type nat hook prerouting priority -150
		tcp dport 8081 dnat ip to ip daddr : 8080
	}; }`)
	s.Nodes[0].NFT("table inet fault { chain in { type filter hook prerouting priority -400; udp dport 53 drop; }; }")
	s.Kubectl("label", "namespace", "kube-system", "pod-security.kubernetes.io/enforce=restricted")
	config := s.Kubectl("get", "configmap", "k3snet", "-n", "kube-system", "-o", `jsonpath={.data.config\.yaml}`)
	setConfig := func(text string) {
		s.API.Request("PATCH", "/api/v1/namespaces/kube-system/configmaps/k3snet", map[string]any{"data": map[string]string{"config.yaml": text}}, nil)
	}
	setConfig(strings.Replace(config, "mode: k3snet", "mode: custom", 1))
	out, err := s.Command("smoke-test")
	s.Must(err)
	wantPrinted(t, out.Stdout, "^Skipped: in mode custom")
	out, _ = s.Command("smoke-test", "--force", "--check-timeout=12s")
	if out.Code != 1 {
		t.Errorf("with UDP 8472 blocked, smoke-test exits with %d", out.Code)
	}
	wantPrinted(t, out.Stdout, `n1 +FAILED 1/4 +FAILED 1/4 +ok 2/2 +FAILED 2/4`,
		`n1 -> n2, pod to pod \(10\..*\): no answer`, `n1 -> n2, full MTU \(fd00:.*\): small packets pass`,
		`n2 -> n2, policy \(10\..*\): port 8081 answers`, `n1, DNS \(kubernetes.default.svc\): no answer`,
		`Not checked: host port: .*PodSecurity`, `Not checked: egress: give --egress`)
	wantPrinted(t, out.Stderr, "n2 is the cause: .*; DNS fails from all 2 nodes")
	s.Kubectl("label", "namespace", "kube-system", "pod-security.kubernetes.io/enforce-")
	setConfig(config)
	for _, n := range s.Nodes {
		n.NFT("delete table inet fault")
	}
	if left := s.Kubectl("get", "pods,services,networkpolicies", "-A", "-l", "k3snet.io/run", "-o", "name"); left != "" {
		t.Errorf("smoke-test left %s", left)
	}
}

// checkHelmTest wants the test's rights to be gone after it, however it ends.
func checkHelmTest(t *testing.T, c *lab.Cluster) {
	test := func() (string, error) {
		out, err := c.Helm("net", "test", "network")
		t.Log(out.Stdout, out.Stderr)
		left := c.Kubectl("get", "serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings", "-A", "-o", "name")
		if strings.Contains(left, "k3snet-test") {
			t.Errorf("after helm test there are %s", lab.Snapshot(strings.Fields(left)).Matching("k3snet-test"))
		}
		return c.Kubectl("logs", "k3snet-test", "-n", "net"), err
	}
	log, err := test()
	c.Must(err)
	wantPrinted(t, log, `n2 +ok \d/\d +- +- +ok \d/\d +- +ok 2/2 +ok 2/2 +- +- +-`, "Not checked: DNS: --skip names it")
	_, err = c.Helm("net", "upgrade", "network", lab.Root()+"/conf/chart", "--reuse-values", "--set", "test.args={--selector=no=node}")
	c.Must(err)
	if log, err = test(); err == nil || !strings.Contains(log, "no node matches") {
		t.Errorf("helm test of no node gives %v: %s", err, log)
	}
}

func checkMetricsFromOutside(t *testing.T, c *lab.Cluster) {
	metrics, err := c.Outside.Get(fmt.Sprintf("http://%s:9477/metrics", c.Nodes[0].IP(lab.V4)))
	c.Must(err)
	wantPrinted(t, metrics, "k3snet_build_info")
}

func checkUninstallAfterHelm(t *testing.T, c *lab.Cluster) {
	out, _ := c.Command("uninstall", "cluster")
	wantPrinted(t, out.Stderr, "give --namespace")
	out, err := c.Plugin("uninstall", "--namespace=net", "--force", "--dry-run")
	c.Must(err)
	wantPrinted(t, out.Stdout, `(?s)n1:.*/opt/cni/bin/k3snet.*n2:.*wireguard.key`)
	out, _ = c.Plugin("uninstall", "--namespace=net")
	wantPrinted(t, out.Stderr, "pods use the pod network")
	if left := c.Kubectl("get", "daemonsets,serviceaccounts", "-n", "net", "-o", "name"); strings.Contains(left, "k3snet") {
		t.Errorf("a dry run and a refused one left %s", left)
	}
	out, err = c.Command("uninstall", "cluster", "--namespace=net", "--force")
	c.Must(err)
	wantPrinted(t, out.Stdout, "n1: clean", "n2: clean")
}
