package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// TestCluster follows one installation from the manifest to the uninstall, with
// the kubelet, containerd and kube-proxy. The slower checks that do not depend
// on kube-proxy's mode are shared out between the two runs.
func TestCluster(t *testing.T) {
	for _, run := range []struct {
		proxy, dropWith string
		more            []func(*testing.T, *clusterScene)
	}{
		{"iptables", "nft", []func(*testing.T, *clusterScene){checkBandwidthAnnotations, checkRebootOfKubelet}},
		{"nftables", "legacy", []func(*testing.T, *clusterScene){checkDaemonToken, checkSmokeTestFailures, checkTraceOverIPv6}},
	} {
		t.Run(run.proxy, func(t *testing.T) {
			c := lab.NewCluster(t, lab.ClusterOptions{Nodes: 2, Stack: lab.Dual, ProxyMode: run.proxy, NoIPTables: []string{"n2"}})
			dropForwarded(c.Nodes[1], run.dropWith)
			for _, n := range c.Nodes {
				for _, key := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding", "bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"} {
					if n.Sysctl("net/"+key) != "0" {
						t.Fatalf("%s starts with %s on", n.Name, key)
					}
				}
			}
			s := newClusterScene(c)
			before := clusterState(c)
			c.Install()
			s.wait()
			if files := strings.Fields(c.Nodes[0].Run("ls", "-A", "/opt/cni/bin")); !slices.Equal(files, []string{"k3snet", "loopback"}) {
				t.Errorf("/opt/cni/bin holds %v", files)
			}
			s.checkTraffic()
			checkDoctorInPods(c)
			checkClusterUpgrade(t, s, run.proxy)
			checkSmokeTest(t, s)
			for _, check := range run.more {
				check(t, s)
			}
			if failures := c.SandboxFailures(); failures != nil {
				t.Errorf("FailedCreatePodSandBox: %q", failures)
			}
			checkClusterUninstall(t, c, before)
		})
	}
}

func dropForwarded(n *lab.Node, flavour string) {
	n.Sh("iptables-%s -w -P FORWARD DROP; ip6tables-%[1]s -w -P FORWARD DROP", flavour)
}

// TestClusterByHelm takes the choices that the manifest does not: another
// namespace, no kube-proxy, WireGuard with a preshared key, and a node whose CNI
// directories are not root's.
func TestClusterByHelm(t *testing.T) {
	c := lab.NewCluster(t, lab.ClusterOptions{Nodes: 3, ProxyMode: "none"})
	helm := func(args ...string) {
		_, err := c.Helm("net", args...)
		c.Must(err)
	}
	before := clusterState(c)
	c.Nodes[1].Run("chown", "-R", "1001:0", "/etc/cni", "/opt/cni")
	c.Kubectl("create", "namespace", "net")
	c.Kubectl("create", "secret", "generic", "psk", "-n", "net", "--from-literal=psk="+strings.Repeat("A", 42)+"E=")
	helm("install", "network", lab.Root()+"/conf/chart", "--set", "dacOverride=true,kubeAPIURL="+c.API.URL(),
		"--set", "config.backend=wireguard,config.clusterCIDRs={10.42.0.0/16},wireguard.pskSecret=psk",
		"--set", "metrics.enabled=true,test.args={--check-timeout=1m,--skip=service,--skip=hairpin,--skip=nodeport,--skip=dns,--skip=api}")
	a, b := c.CreatePod(c.Nodes[0], "a"), c.CreatePod(c.Nodes[1], "b")
	c.WaitRollout("net", "k3snet")
	a.Wait()
	b.Wait()
	a.WaitReach(b.IP(lab.V4))
	c.Must(a.Bulk(b.IP(lab.V4), 1<<20))
	if device, err := a.Node.RouteDevice(b.IP(lab.V4)); device != "k3snet-wg" {
		t.Errorf("pod traffic goes by %q: %v", device, err)
	}
	checkTraceOverWireGuard(c)
	checkMetricsFromOutside(t, c)
	checkHelmTest(t, c)
	checkBadUpgradeStops(c, "net", "network", a, b, c.CreatePod(c.Nodes[2], "c"))
	helm("uninstall", "network")
	checkUninstallAfterHelm(t, c)
	c.Must(clusterState(c).Equal(before))
}

func wantPrinted(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("nothing matches %q in:\n%s", pattern, text)
		}
	}
}

const sceneHostPort = 8080

// clusterScene has a server with a host port and a client on each node.
type clusterScene struct {
	*lab.Cluster
	servers, clients []*lab.KubePod
	services, locals []lab.Service
}

// newClusterScene does not wait, so it may come before the pod network.
func newClusterScene(c *lab.Cluster) *clusterScene {
	s := &clusterScene{Cluster: c}
	for _, n := range c.Nodes {
		server := c.CreatePod(n, "server-"+n.Name, lab.WithHostPort(sceneHostPort))
		s.servers = append(s.servers, server)
		s.clients = append(s.clients, c.CreatePod(n, "client-"+n.Name))
		s.services = append(s.services, c.AddService(n.Name, server, false))
		s.locals = append(s.locals, c.AddService(n.Name+"-local", server, true))
	}
	return s
}

// wait returns when the pods run and kube-proxy knows them on every node.
func (s *clusterScene) wait() {
	s.T.Helper()
	for _, p := range slices.Concat(s.servers, s.clients) {
		p.Wait()
	}
	for _, client := range s.clients {
		for _, service := range slices.Concat(s.services, s.locals) {
			for _, f := range s.Families() {
				s.Eventually("kube-proxy follows", func() error {
					_, err := client.TCP(service.IP(f), lab.Port)
					return err
				})
			}
		}
	}
}

// reach wants an answer from server by TCP and UDP at the first try. Unless
// source is zero, the server must have seen it.
func (s *clusterScene) reach(what string, from *lab.Host, dst netip.Addr, port int, server *lab.Host, source netip.Addr) {
	s.T.Helper()
	for protocol, try := range map[string]func(netip.Addr, int) (lab.Reply, error){"TCP": from.TCP, "UDP": from.UDP} {
		r, err := try(dst, port)
		if err != nil || r.Server != server.Name || source.IsValid() && r.Source != source {
			s.T.Errorf("%s, %s from %s to %s port %d: got %+v, %v; want %s to see %v", what, protocol, from.Name, dst, port, r, err, server.Name, source)
		}
	}
}

// checkTraffic is every path that a Kubernetes network has to carry.
func (s *clusterScene) checkTraffic() {
	s.T.Helper()
	var anyone netip.Addr
	outside := s.Outside
	for _, f := range s.Families() {
		for i, server := range s.servers {
			home, clusterIP := server.Node, s.services[i].IP(f)
			for j, n := range s.Nodes {
				client := s.clients[j]
				s.reach("pod to pod", client.Host, server.IP(f), lab.Port, server.Host, client.IP(f))
				s.reach("pod to ClusterIP", client.Host, clusterIP, lab.Port, server.Host, client.IP(f))
				s.reach("pod to host port", client.Host, home.IP(f), sceneHostPort, server.Host, anyone)
				s.reach("node to pod", n.Host, server.IP(f), lab.Port, server.Host, anyone)
				s.reach("node to ClusterIP", n.Host, clusterIP, lab.Port, server.Host, anyone)
				s.reach("node to host port", n.Host, home.IP(f), sceneHostPort, server.Host, anyone)
				s.reach("NodePort", outside, n.IP(f), s.services[i].NodePort, server.Host, anyone)
				s.Must(client.PingSize(server.IP(f), client.Link("eth0").Attrs().MTU))
				s.Must(client.Bulk(clusterIP, 1<<20))
			}
			s.reach("hairpin", server.Host, clusterIP, lab.Port, server.Host, anyone)
			s.reach("own host port", server.Host, home.IP(f), sceneHostPort, server.Host, anyone)
			s.reach("host port", outside, home.IP(f), sceneHostPort, server.Host, outside.IP(f))
			s.reach("externalTrafficPolicy Local", outside, home.IP(f), s.locals[i].NodePort, server.Host, outside.IP(f))
			if f == lab.V4 {
				s.reach("egress", server.Host, outside.IP(f), lab.Port, outside, home.IP(f))
			}
		}
		if r, err := outside.TCP(s.Nodes[1].IP(f), s.locals[0].NodePort); err == nil {
			s.T.Errorf("externalTrafficPolicy Local answered on a node with no backend: %+v", r)
		}
	}
	if out := s.Kubectl("exec", "server-n2", "--", "busybox", "ip", "link", "show", "lo"); !strings.Contains(out, ",UP") {
		s.T.Errorf("kubectl exec shows the pod's loopback as %q", out)
	}
	if out := s.Kubectl("logs", "-n", "kube-system", "daemonset/k3snet"); out == "" {
		s.T.Errorf("kubectl logs shows nothing")
	}
}

// checkClusterUpgrade rolls out new settings under traffic.
func checkClusterUpgrade(t *testing.T, s *clusterScene, proxy string) {
	localhost := netip.MustParseAddr("127.0.0.1")
	if r, err := s.Nodes[0].TCP(localhost, sceneHostPort); err == nil {
		t.Errorf("the shipped manifest has host ports on 127.0.0.1: %+v", r)
	}
	var pingers []*lab.Pinger
	var conns []*lab.Conn
	connect := func(from *lab.Host, dst netip.Addr, port int) {
		conn, err := from.Connect(dst, port)
		s.Must(err)
		conns = append(conns, conn)
	}
	for _, f := range s.Families() {
		pingers = append(pingers, s.clients[0].StartPinger(s.servers[1].IP(f)))
		connect(s.clients[0].Host, s.services[1].IP(f), lab.Port)
		connect(s.Outside, s.Nodes[1].IP(f), sceneHostPort)
	}
	pingers = append(pingers, s.clients[1].StartPinger(s.Outside.IP(lab.V4)))
	daemons := func() string {
		return s.Kubectl("get", "pods", "-n", "kube-system", "-l", "app.kubernetes.io/name=k3snet", "-o", "name")
	}
	old := strings.Fields(daemons())
	s.Install("config.hostPortLoopback=true", "config.masquerade.ipv6=true", "kubeAPIURL="+s.API.URL())
	if now := daemons(); len(old) != 2 || strings.Contains(now, old[0]) || strings.Contains(now, old[1]) {
		t.Errorf("the daemons were %v, and are now %q", old, now)
	}
	for _, p := range pingers {
		p.WantNoLoss()
	}
	for _, conn := range conns {
		s.Must(errors.Join(conn.Echo(10000), conn.Close()))
	}
	for i, n := range s.Nodes {
		server := s.servers[i].Host
		s.reach("host port on loopback", n.Host, localhost, sceneHostPort, server, netip.Addr{})
		s.reach("egress", server, s.Outside.IP(lab.V6), lab.Port, s.Outside, n.IP(lab.V6))
		// kube-proxy offers this in one mode only.
		if proxy == "iptables" {
			s.reach("NodePort on loopback", n.Host, localhost, s.services[i].NodePort, server, netip.Addr{})
		}
	}
}

func checkBandwidthAnnotations(t *testing.T, s *clusterScene) {
	const limit = 10e6
	shaped := s.AddPod(s.Nodes[1], "shaped", func(o *corev1.Pod) {
		o.Annotations = map[string]string{"kubernetes.io/ingress-bandwidth": "10M", "kubernetes.io/egress-bandwidth": "10M"}
	})
	peer := s.clients[0].Host
	for way, ends := range map[string][2]*lab.Host{"ingress": {peer, shaped.Host}, "egress": {shaped.Host, peer}} {
		// Too fast fails at once. Too slow may be a busy machine's doing.
		s.Eventually(way+" comes near its limit", func() error {
			rate := firstSecondsRate(s.Lab, ends[0], ends[1])
			t.Logf("%s: %.2f Mbit/s", way, rate/1e6)
			if rate > 1.15*limit {
				t.Fatalf("%s is over its limit", way)
			}
			if rate < 0.85*limit {
				return fmt.Errorf("%.0f bit/s", rate)
			}
			return nil
		})
	}
}

// firstSecondsRate returns the bits a second that a new connection delivers in
// its first three seconds.
func firstSecondsRate(l *lab.Lab, from, to *lab.Host) float64 {
	const window = 3 * time.Second
	var ln net.Listener
	to.Must(func() (err error) { ln, err = net.Listen("tcp", ":0"); return err })
	defer func() { _ = ln.Close() }()
	sender, err := from.Dial("tcp", fmt.Sprintf("%s:%d", to.IP(lab.V4), ln.Addr().(*net.TCPAddr).Port))
	l.Must(err)
	receiver, err := ln.Accept()
	l.Must(err)
	start := time.Now()
	l.Must(errors.Join(sender.(*net.TCPConn).SetLinger(0), receiver.SetDeadline(start.Add(window))))
	go func() { _, _ = sender.Write(make([]byte, 32<<20)) }()
	n, _ := io.Copy(io.Discard, receiver)
	rate := float64(n) * 8 / time.Since(start).Seconds()
	l.Must(errors.Join(sender.Close(), receiver.Close()))
	return rate
}

// checkRebootOfKubelet has the kubelet start pods at once, while the conflist is
// there and the daemon is not.
func checkRebootOfKubelet(_ *testing.T, s *clusterScene) {
	s.Reboot(s.Nodes[1])
	dropForwarded(s.Nodes[1], "nft")
	fresh := s.CreatePod(s.Nodes[1], "fresh")
	fresh.Wait()
	s.wait()
	for _, f := range s.Families() {
		s.reach("pod to pod", fresh.Host, s.servers[0].IP(f), lab.Port, s.servers[0].Host, fresh.IP(f))
		s.reach("host port", s.Outside, s.Nodes[1].IP(f), sceneHostPort, s.servers[1].Host, s.Outside.IP(f))
	}
}

func checkDaemonToken(t *testing.T, s *clusterScene) {
	pod := s.Kubectl("get", "pods", "-n", "kube-system", "--field-selector=spec.nodeName=n1",
		"-l", "app.kubernetes.io/name=k3snet", "-o", "jsonpath={.items[0].metadata.name}")
	token := s.Kubectl("create", "token", "k3snet", "-n", "kube-system", "--bound-object-kind=Pod", "--bound-object-name="+pod)
	s.Kubectl("annotate", "node", "n1", "example.com/other=1")
	const ours = `{"metadata": {"annotations": {"flannel.alpha.coreos.com/public-ip": "192.168.77.99"}}}`
	for _, c := range []struct{ node, patch, refusal string }{
		{"n1", ours, ""},
		{"n1", `{"metadata": {"annotations": {"k3snet.io/node": null}}}`, ""},
		{"n1", `{"status": {"conditions": [{"type": "NetworkUnavailable", "status": "True"}]}}`, ""},
		{"n2", ours, "only the Node that it runs on"},
		{"n1", `{"metadata": {"labels": {"new": "1"}}}`, "labels"},
		{"n1", `{"metadata": {"labels": null}}`, "labels"},
		{"n1", `{"metadata": {"labels": {"kubernetes.io/os": "other"}}}`, "labels"},
		{"n1", `{"metadata": {"finalizers": ["example.com/hold"]}}`, "other metadata"},
		{"n1", `{"metadata": {"annotations": {"example.com/new": ""}}}`, "its own annotations"},
		{"n1", `{"metadata": {"annotations": {"example.com/other": "2"}}}`, "its own annotations"},
		{"n1", `{"metadata": {"annotations": {"example.com/other": null}}}`, "its own annotations"},
		{"n1", `{"metadata": {"annotations": {"flannel.alpha.coreos.com/public-ip-overwrite": "192.168.77.99"}}}`, "its own annotations"},
		{"n1", `{"status": {"addresses": [{"type": "ExternalIP", "address": "192.168.77.99"}]}}`, "only the condition"},
		{"n1", `{"status": {"addresses": null}}`, "only the condition"},
		{"n1", `{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`, "only the condition"},
		{"n1", `{"status": {"conditions": [{"type": "Ready", "$patch": "delete"}]}}`, "only the condition"},
	} {
		err := s.API.PatchAs(strings.TrimSpace(token), "/api/v1/nodes/"+c.node+"/status?dryRun=All", c.patch)
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s on %s: got %v, want the refusal %q", c.patch, c.node, err, c.refusal)
		}
	}
}

// clusterState leaves out what Kubernetes itself keeps, and forwarding, which
// stays on, as does the accept_ra that keeps a forwarding host's IPv6 route.
func clusterState(c *lab.Cluster) (state lab.Snapshot) {
	for _, n := range c.Nodes {
		lines := n.Snapshot().Without(`KUBE-|^nft table ip6? kube-proxy|^file /(var/lib|run)/(kubelet|containerd|lab|mount)/|^sysctl .*(forward|accept_ra)`)
		for _, dir := range strings.Fields(n.Sh(`find /run /var/lib /etc/cni /opt/cni -maxdepth 4 \( -name kubelet -o -name containerd \) -prune -o \( -name '*k3snet*' -o -name flannel -o -name cbr0 \) -print`)) {
			lines = append(lines, "path "+dir)
		}
		o := c.API.GetNode(n.Name)
		delete(o.Annotations, "example.com/other")
		var conditions []corev1.NodeConditionType
		for _, condition := range o.Status.Conditions {
			conditions = append(conditions, condition.Type)
		}
		slices.Sort(conditions)
		object, err := json.Marshal([]any{o.Labels, o.Annotations, o.Spec.PodCIDRs, o.Status.Addresses, conditions})
		c.Must(err)
		for _, line := range append(lines, "node "+string(object)) {
			state = append(state, n.Name+": "+line)
		}
	}
	kinds := "daemonsets,pods,serviceaccounts,configmaps,secrets,roles,rolebindings,clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings"
	return append(state, lab.Snapshot(strings.Fields(c.Kubectl("get", kinds, "-A", "-o", "name"))).Matching("k3snet")...)
}

func checkClusterUninstall(t *testing.T, c *lab.Cluster, before lab.Snapshot) {
	installed := clusterState(c).Without("^pod/")
	out, _ := c.Command("uninstall", "cluster")
	wantPrinted(t, out.Stderr, "pods use the pod network")
	out, err := c.Command("uninstall", "cluster", "--dry-run", "--force")
	c.Must(err)
	wantPrinted(t, out.Stdout, `(?s)n1:.*/opt/cni/bin/k3snet.*n2:.*05-k3snet.conflist`)
	c.Must(clusterState(c).Without("^pod/").Equal(installed))

	// A pod that the API does not know of stops the run halfway.
	c.DeletePods()
	unknown := c.Nodes[1].AddPod("unknown")
	out, _ = c.Command("uninstall", "cluster")
	wantPrinted(t, out.Stdout+out.Stderr, "n1: clean", "n2: FAILED: .*pods are running", "Run this again")
	unknown.Remove()
	out, err = c.Command("uninstall", "cluster")
	c.Must(err)
	wantPrinted(t, out.Stdout, "n1: clean", "n2: clean", "forwarding stays on")
	c.Must(clusterState(c).Equal(before))
}
