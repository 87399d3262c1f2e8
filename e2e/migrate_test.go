package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/config"
)

func TestMigrate(t *testing.T) {
	t.Parallel()
	t.Run("vxlan", func(t *testing.T) { migrateAndRollBack(t, lab.Flannel{Backend: oddVXLAN}) })
	t.Run("host-gw", func(t *testing.T) {
		lab.Peer(t, "flanneld") // with the stand-in, TestTakeoverAndRollback says as much
		migrateAndRollBack(t, lab.Flannel{Backend: hostGW, CNIVersion: "0.3.1"})
	})
}

func migrateAndRollBack(t *testing.T, flannel lab.Flannel) {
	c := lab.NewCluster(t, lab.ClusterOptions{Nodes: 3, Stack: lab.Dual})
	n1, n2, n3 := c.Nodes[0], c.Nodes[1], c.Nodes[2]
	t.Logf("real flanneld: %t", flannel.Real())
	// migrate runs the kubectl plugin, and killAt the daemon's command of that name.
	migrate := func(want string, args ...string) {
		t.Helper()
		r, _ := c.Plugin(append([]string{"migrate"}, args...)...)
		t.Logf("migrate %v: exit %d\n%s%s", args, r.Code, r.Stdout, r.Stderr)
		if failing := strings.HasPrefix(want, "!"); failing != (r.Code != 0) || !strings.Contains(r.Stdout+r.Stderr, strings.TrimPrefix(want, "!")) {
			t.Fatalf("want %q", want)
		}
	}
	killAt := func(line string, args ...string) {
		t.Helper()
		p := c.API.Start(lab.Cmd{Args: append([]string{lab.Binary(t, "k3snet-daemon"), "migrate"}, args...), Env: c.AdminEnv()})
		c.Within(3*lab.Patience, "migrate says "+line, func() error {
			if running := p.Running(); strings.Contains(p.Log(), line) {
				return nil
			} else if !running {
				t.Fatalf("migrate ended:\n%s", p.Log())
			}
			return errors.New(p.Log())
		})
		p.Kill()
	}
	shaped := func(o *corev1.Pod) {
		o.Annotations = map[string]string{"kubernetes.io/ingress-bandwidth": "100M", "kubernetes.io/egress-bandwidth": "100M"}
	}
	objects := func() string {
		return c.Kubectl("get", "ds,cm,nodes", "-A", "-o", `jsonpath={range .items[*]}{.metadata.name} {.metadata.labels} {.spec} {.data}{"\n"}{end}`)
	}
	flannelSpec := func() string {
		return c.Kubectl("get", "ds", "-n", "kube-flannel", "-o", "jsonpath={.items[0].spec}")
	}

	migrate("!no DaemonSet runs flanneld")
	c.InstallFlannel(flannel)
	migrate("!Apply its manifest first")
	specBefore := flannelSpec()
	pods := []*lab.KubePod{c.CreatePod(n1, "a", lab.WithHostPort(8080), shaped), c.CreatePod(n2, "b"), c.CreatePod(n3, "c")}
	for _, p := range pods {
		p.Wait()
	}
	a, b := pods[0], pods[1]
	service := c.AddService("b", b, false)
	live := newLiveTraffic(c.Lab)
	for _, f := range c.Families() {
		for i, p := range pods {
			live.ping(p.Host, pods[(i+1)%3].IP(f))
			live.connect(p.Host, pods[(i+1)%3].IP(f), lab.Port)
			live.connect(p.Host, c.Outside.IP(f), lab.Port)
		}
		live.connect(a.Host, service.IP(f), lab.Port)
		live.connect(c.Outside, n1.IP(f), 8080)
	}
	// newPod shows that a node starts pods that work, at this stage.
	newPod := func(n *lab.Node, edits ...func(*corev1.Pod)) *lab.KubePod {
		t.Helper()
		p := c.AddPod(n, fmt.Sprintf("new%d", len(pods)), edits...)
		for _, f := range c.Families() {
			for _, old := range pods[:3] {
				c.Must(p.SeenAs(old.IP(f), p.IP(f)))
			}
			c.Must(p.SeenAs(c.Outside.IP(f), n.IP(f)))
		}
		pods = append(pods, p)
		return p
	}

	helm := func(verb string, args ...string) string {
		t.Helper()
		r, err := c.Helm("kube-system", append([]string{verb, "k3snet", lab.Root() + "/conf/chart"}, args...)...)
		c.Must(err)
		c.WaitRollout("kube-system", "k3snet")
		return r.Stdout
	}

	t.Log("the chart, whose settings are not flannel's, rolls out and changes nothing")
	network := func() lab.Snapshot { return n1.Kernel().Without(`KUBE-|^nft table ip6? \w+ chain [A-Z]+ \d`) }
	before := network()
	helm("install")
	c.Must(network().Equal(before))
	objectsBefore := objects()
	migrate("To k3snet, 3 nodes: n1 n2 n3", "--dry-run")
	migrate(`!there is no Node "n9"`, "--node=n9")
	if objects() != objectsBefore {
		t.Errorf("the dry run changed objects:\n%s\nto:\n%s", objectsBefore, objects())
	}

	t.Log("one daemon's refusal stops the run before flannel is touched")
	const pin = "flannel.alpha.coreos.com/public-ip-overwrite"
	c.Kubectl("annotate", "node", "n3", pin+"=192.168.77.99")
	migrate("!node n3: flannel uses address 192.168.77.13 but k3snet would use 192.168.77.99")
	c.Kubectl("annotate", "node", "n3", pin+"-")
	c.Must(network().Equal(before))
	if flannelSpec() != specBefore {
		t.Errorf("flannel's DaemonSet is now %s", flannelSpec())
	}

	killAt("n1: stopping flannel")
	newPod(n1)
	killAt("n2: taking over")
	newPod(n2)
	migrate("k3snet has taken over")
	migrate("Nothing to do")

	t.Log("helm upgrade keeps what migrate has set")
	settings := func() config.Config {
		cfg, err := config.Parse([]byte(c.Kubectl("get", "configmap", "k3snet", "-n", "kube-system", "-o", `jsonpath={.data.config\.yaml}`)))
		c.Must(err)
		return cfg
	}
	refused, _ := c.Helm("kube-system", "upgrade", "k3snet", lab.Root()+"/conf/chart", "--set", "config.backend=auto")
	wantPrinted(t, refused.Stderr, "migrate has just set the backend to .*, but config.backend is auto")
	want := settings()
	want.Verbosity = 1
	wantPrinted(t, helm("upgrade", "--set", "config.verbosity=1"), `(?s)from .migrate. were kept.*clusterCIDRs`)
	if got := settings(); got.Redacted() != want.Redacted() {
		t.Errorf("the settings are\n%s\nwant\n%s", got.Redacted(), want.Redacted())
	}
	_, err := c.Helm("kube-system", "upgrade", "k3snet", lab.Root()+"/conf/chart", "--set", "config.backend=auto", "--dry-run=server")
	c.Must(err)
	ours := newPod(n3, lab.WithHostPort(8082), shaped)
	for _, n := range c.Nodes {
		wantNone(n, "flannel's state", flannelsState)
	}
	for _, f := range c.Families() {
		live.connect(c.Outside, n3.IP(f), 8082)
		live.connect(ours.Host, c.Outside.IP(f), lab.Port)
	}

	killAt("n1: starting flannel", "--rollback")
	newPod(n1)
	killAt("n2: handing over", "--rollback")
	migrate("flannel has every node", "--rollback")
	newPod(n3)
	live.finish(false)

	for _, p := range pods {
		if s := p.Object().Status; s.ContainerStatuses[0].RestartCount != 0 || s.PodIP != p.IP(lab.V4).String() {
			t.Errorf("pod %s restarted or has another address: %+v", p.Name, s)
		}
	}
	if failures := c.SandboxFailures(); len(failures) > 0 {
		t.Errorf("pods failed to start: %v", failures)
	}
	if spec := flannelSpec(); spec != specBefore {
		t.Errorf("flannel's DaemonSet was\n%s\nand is\n%s", specBefore, spec)
	}
	if marks := c.Kubectl("get", "nodes", "-o", "jsonpath={.items[*].metadata['labels', 'annotations']}"); strings.Contains(marks, "k3snet") {
		t.Errorf("the Nodes still have our marks: %s", marks)
	}
	c.DeletePods()
	for _, n := range c.Nodes {
		wantNone(n, "our state, or that of deleted pods", ourState+"|"+anyPods)
	}
}
