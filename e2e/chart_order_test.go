package e2e

import (
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// TestHelmAndKubectlInAnyOrder has an API server and no nodes. TestMigrate and TestClusterByHelm have the orders that need some.
func TestHelmAndKubectlInAnyOrder(t *testing.T) {
	t.Parallel()
	lab.Need(t, "helm")
	lab.Need(t, "kubectl")
	l := lab.New(t, lab.Options{Nodes: 1, API: true, NoDaemon: true, NoPlugin: true, Unlisted: true})
	env := []string{"KUBECONFIG=" + l.API.Kubeconfig("admin"), "HOME=" + l.Dir}
	paths := strings.NewReplacer("CHART", "k3snet "+lab.Root()+"/conf/chart", "MANIFEST", lab.Root()+"/conf/k3snet.yaml",
		"PLUGIN", lab.Binary(t, "kubectl-k3snet"))
	try := func(command string) (lab.Result, error) {
		return l.API.Exec(lab.Cmd{Args: strings.Fields(paths.Replace(command)), Env: env})
	}
	run := func(command string) string {
		t.Helper()
		r, err := try(command)
		l.Must(err)
		return r.Stdout
	}
	const helm = "helm --namespace=kube-system "
	installed := func() string { return run("kubectl get -f MANIFEST --ignore-not-found -o yaml") }

	run("kubectl apply -f MANIFEST")
	wantPrinted(t, run(helm+"install CHART --take-ownership --server-side=false --set config.backend=auto"), "backend auto and network policy on")
	run(helm + "upgrade CHART --set config.backend=host-gw,image.tag=next,config.networkPolicy=false")
	wantPrinted(t, installed(), `(?m)^ +backend: host-gw$`, "image: localhost/k3snet:next")
	run("kubectl apply -f MANIFEST")
	run(helm + "upgrade CHART --reuse-values")
	wantPrinted(t, installed(), `(?m)^ +backend: host-gw$`)
	run(helm + "uninstall k3snet")

	t.Log("Helm starts the daemons that a failed uninstall has stopped")
	run(helm + "install CHART")
	l.API.CreateNode(l.Nodes[0].Object())
	l.API.PatchNode("n1", `{"metadata": {"labels": {"kubernetes.io/os": "linux"}}}`)
	run("kubectl delete serviceaccount k3snet --namespace=kube-system")
	r, _ := try("PLUGIN uninstall")
	wantPrinted(t, r.Stderr+installed(), "The daemons stay stopped", `(?m)^ +k3snet.io/uninstalling: "true"`)
	run(helm + "upgrade CHART")
	if strings.Contains(installed(), "k3snet.io/uninstalling") {
		t.Error("the daemons are still stopped")
	}

	l.API.DeleteNode("n1")
	run("kubectl delete daemonset k3snet --namespace=kube-system")
	before := installed()
	wantPrinted(t, run("PLUGIN uninstall --dry-run"), "The DaemonSet is gone")
	if after := installed(); after != before {
		t.Errorf("a dry run changed\n%s\nto\n%s", before, after)
	}
	run(helm + "upgrade CHART")
	wantPrinted(t, run("PLUGIN uninstall"), "helm uninstall")
	run(helm + "uninstall k3snet")
	if left := installed() + run("kubectl get secrets -A -o name"); strings.Contains(left, "k3snet") {
		t.Errorf("left: %s", left)
	}
	r, _ = try("PLUGIN uninstall")
	wantPrinted(t, r.Stderr, "install it again as it was")
}
