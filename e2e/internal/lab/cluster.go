package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Cluster is a lab that runs Kubernetes itself: controllers and a scheduler
// beside the API server, and containerd, the kubelet and kube-proxy on each
// node. It starts with no pod network and an empty /opt/cni/bin.
type Cluster struct {
	*Lab
	options    ClusterOptions
	kubeconfig string
	inits      map[*Node]*Process
	proxies    map[*Node]*Process
	pods       []*KubePod
}

// ClusterOptions describe a cluster.
type ClusterOptions struct {
	Nodes int
	Stack Stack
	// ProxyMode is kube-proxy's: "iptables" (the default) or "nftables".
	// With "none" it does not run.
	ProxyMode string
	// NoIPTables names nodes on which the runtime and the plugin find neither
	// iptables nor nft. kube-proxy, as if from its image, still does.
	NoIPTables []string
}

// Two clusters at once would starve a small machine into timeouts.
var clusterTurn = make(chan struct{}, 1)

// NewCluster starts a cluster that lasts until the test ends. Each node has
// k3snet's image, built from this tree under the name in the manifest.
func NewCluster(t T, o ClusterOptions) *Cluster {
	t.Helper()
	needSandbox(t)
	for _, program := range []string{
		"kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl", "helm",
		"containerd", "ctr", "runc", "iptables", "nft", "unshare",
	} {
		Need(t, program)
	}
	archives := standardImages(t)
	clusterTurn <- struct{}{}
	t.Cleanup(func() { <-clusterTurn })

	if o.ProxyMode == "" {
		o.ProxyMode = "iptables"
	}
	l := New(t, Options{Nodes: o.Nodes, Stack: o.Stack, API: true, NoDaemon: true, NoPlugin: true, Unlisted: true})
	c := &Cluster{Lab: l, options: o, kubeconfig: l.API.Kubeconfig("admin"), inits: map[*Node]*Process{}}
	c.proxies = map[*Node]*Process{}
	common := []string{"--kubeconfig=" + c.kubeconfig, "--leader-elect=false", "--secure-port=0"}
	l.API.Start(Cmd{Args: append([]string{"kube-scheduler"}, common...)})
	l.API.Start(Cmd{Args: append([]string{"kube-controller-manager",
		"--controllers=daemonset,deployment,replicaset,statefulset,endpointslice,garbagecollector,namespace,nodelifecycle," +
			"serviceaccount,serviceaccount-token,root-ca-cert-publisher",
		"--root-ca-file=" + l.API.CertFile, "--service-account-private-key-file=" + l.API.KeyFile,
		"--flex-volume-plugin-dir=" + filepath.Join(l.Dir, "flex"),
	}, common...)})
	for _, n := range l.Nodes {
		// Made here, so that each node has the lab's usual podCIDRs.
		object := n.Object()
		object.Status.Conditions = nil
		l.API.CreateNode(object)
		c.startNode(n)
	}
	t.Cleanup(c.explain)
	for _, archive := range archives {
		c.ImportArchive(archive)
	}
	l.Within(2*Patience, "pods can be created", func() error {
		return l.API.TryRequest("GET", "/api/v1/namespaces/default/serviceaccounts/default", nil, nil)
	})
	for _, n := range l.Nodes {
		c.waitKubelet(n)
	}
	return c
}

func (c *Cluster) waitKubelet(n *Node) {
	c.T.Helper()
	c.Within(2*Patience, "the kubelet and kube-proxy of "+n.Name+" run", func() error {
		if !c.inits[n].Running() {
			c.T.Fatalf("%s: the kubelet or containerd ended", n.Name)
		}
		if c.API.GetNode(n.Name).Status.NodeInfo.KubeletVersion == "" {
			return fmt.Errorf("the kubelet has not reported")
		}
		if c.options.ProxyMode == "none" {
			return nil
		}
		_, err := n.Get("http://127.0.0.1:10256/livez")
		return err
	})
}

// Reboot cuts a node's power and boots it again. Its KubePods need a new Wait.
func (c *Cluster) Reboot(n *Node) {
	c.T.Helper()
	for _, p := range c.pods {
		if p.Node == n {
			p.release()
		}
	}
	n.Reboot()
	c.startNode(n)
}

// TryKubectl runs kubectl as admin, with stdin as its input.
func (c *Cluster) TryKubectl(stdin string, args ...string) (string, error) {
	r, err := c.API.Exec(Cmd{Args: append([]string{"kubectl"}, args...), Stdin: stdin, Env: c.AdminEnv()})
	return r.Stdout, err
}

// Kubectl runs a kubectl that must succeed.
func (c *Cluster) Kubectl(args ...string) string {
	c.T.Helper()
	out, err := c.TryKubectl("", args...)
	c.Must(err)
	return out
}

// AdminEnv is the environment of an administrator's shell.
func (c *Cluster) AdminEnv() []string { return []string{"KUBECONFIG=" + c.kubeconfig, "HOME=" + c.Dir} }

// Command runs "k3snet-daemon args..." as an administrator would, away from the nodes.
func (c *Cluster) Command(args ...string) (Result, error) {
	c.T.Helper()
	return c.API.Exec(Cmd{Args: append([]string{Binary(c.T, "k3snet-daemon")}, args...), Env: c.AdminEnv()})
}

// Helm runs helm as admin, in a namespace.
func (c *Cluster) Helm(namespace string, args ...string) (Result, error) {
	return c.API.Exec(Cmd{Args: append([]string{"helm", "--namespace=" + namespace}, args...), Env: c.AdminEnv()})
}

// Apply applies a manifest.
func (c *Cluster) Apply(manifest string) {
	c.T.Helper()
	_, err := c.TryKubectl(manifest, "apply", "--validate=strict", "-f", "-")
	c.Must(err)
}

// Manifest returns conf/k3snet.yaml or, given values such as
// "config.fastPath=true", what the chart makes of them.
func (l *Lab) Manifest(values ...string) string {
	l.T.Helper()
	if len(values) == 0 {
		return l.Router.ReadFile(filepath.Join(Root(), "conf", "k3snet.yaml"))
	}
	args := []string{Need(l.T, "helm"), "template", "k3snet", filepath.Join(Root(), "conf", "chart"), "--namespace=kube-system"}
	for _, value := range values {
		args = append(args, "--set", value)
	}
	r, err := l.Router.Exec(Cmd{Args: args, Env: []string{"HOME=" + l.Dir}})
	l.Must(err)
	return r.Stdout
}

// Install applies Manifest(values...) and waits for the rollout. A second call
// is an upgrade.
func (c *Cluster) Install(values ...string) {
	c.T.Helper()
	c.Apply(c.Manifest(values...))
	c.WaitRollout("kube-system", "k3snet")
}

// WaitRollout waits until a DaemonSet is up to date and ready on every node.
func (c *Cluster) WaitRollout(namespace, name string) {
	c.T.Helper()
	c.Within(3*Patience, "the DaemonSet "+name+" has rolled out", func() error {
		var ds struct {
			Metadata struct{ Generation int }
			Status   struct{ ObservedGeneration, UpdatedNumberScheduled, NumberAvailable int }
		}
		c.API.Request("GET", "/apis/apps/v1/namespaces/"+namespace+"/daemonsets/"+name, nil, &ds)
		if s := ds.Status; s.ObservedGeneration < ds.Metadata.Generation || min(s.UpdatedNumberScheduled, s.NumberAvailable) < len(c.Nodes) {
			return fmt.Errorf("%+v", s)
		}
		return nil
	})
}

// DaemonLog returns the logs of k3snet's pods on a node, while the kubelet keeps them.
func (c *Cluster) DaemonLog(n *Node) string {
	files, _ := filepath.Glob(n.Path("/var/log/pods/*_k3snet-*/*/*.log"))
	var log strings.Builder
	for _, file := range files {
		data, _ := os.ReadFile(file)
		log.Write(data)
	}
	return log.String()
}

// SandboxFailures returns the messages of all FailedCreatePodSandBox events.
func (c *Cluster) SandboxFailures() []string {
	c.T.Helper()
	var events corev1.EventList
	c.API.Request("GET", "/api/v1/events?fieldSelector=reason=FailedCreatePodSandBox", nil, &events)
	var messages []string
	for _, e := range events.Items {
		messages = append(messages, e.InvolvedObject.Name+": "+e.Message)
	}
	return messages
}

func (c *Cluster) explain() {
	for _, n := range c.Nodes {
		log := c.DaemonLog(n)
		if slices.ContainsFunc([]string{" F panic: ", " F fatal error: "}, func(s string) bool { return strings.Contains(log, s) }) {
			c.T.Errorf("%s: the daemon crashed", n.Name)
		}
		if c.T.Failed() {
			c.T.Logf("%s: k3snet's pods\n%s", n.Name, tail(log, 40))
		}
	}
	if c.T.Failed() {
		pods, _ := c.TryKubectl("", "get", "nodes,pods", "-A", "-o", "wide")
		events, _ := c.TryKubectl("", "events", "-A", "--types=Warning")
		c.T.Logf("\n%s\n%s", pods, tail(events, 30))
	}
}
