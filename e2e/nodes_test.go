package e2e

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const flannelPrefix = "flannel.alpha.coreos.com/"

// phantom is a Node that flannel seems to serve, with no machine behind it.
// changes are pairs of an annotation's short name and its value.
func phantom(name, podCIDR, address string, changes ...string) *corev1.Node {
	sum := sha256.Sum256([]byte(name))
	o := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{
			flannelPrefix + "kube-subnet-manager": "true",
			flannelPrefix + "backend-type":        "vxlan",
			flannelPrefix + "public-ip":           address,
			flannelPrefix + "backend-data":        fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:%s"}`, net.HardwareAddr(sum[:5])),
		}},
		Spec:   corev1.NodeSpec{PodCIDR: podCIDR, PodCIDRs: []string{podCIDR}},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}}},
	}
	for pair := range slices.Chunk(changes, 2) {
		if !strings.Contains(pair[0], "/") {
			pair[0] = flannelPrefix + pair[0]
		}
		o.Annotations[pair[0]] = pair[1]
	}
	return o
}

func TestBadNodesHarmNobody(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.CheckTraffic()
	before := n1.Kernel()
	pinger := n1.Pod().StartPinger(n2.Pod().IP(lab.V4))

	const addr = "192.168.77.150"
	stolen := l.API.GetNode(n2.Name).Annotations[flannelPrefix+"backend-data"]
	bad := map[string]*corev1.Node{
		"not the JSON":              phantom("a-json", "10.42.101.0/24", addr, "backend-data", "{"),
		"VtepMAC":                   phantom("a-mac", "10.42.102.0/24", addr, "backend-data", `{"VNI":1}`),
		"not a unicast IPv4":        phantom("a-ip", "10.42.103.0/24", addr, "public-ip", "fd00::1\nlevel=ERROR"),
		"is over 4096 bytes":        phantom("a-huge", "10.42.104.0/24", addr, "k3snet.io/node", strings.Repeat(" ", 200_000)),
		"no backend":                phantom("a-udp", "10.42.105.0/24", addr, "backend-type", "udp"),
		"VNI 7 disagrees":           phantom("a-vni", "10.42.106.0/24", addr, "backend-data", `{"VNI":7,"VtepMAC":"02:00:00:00:00:07"}`),
		"tunnel MAC":                phantom("a-thief", "10.42.107.0/24", addr, "backend-data", stolen),
		"this node's address":       phantom("a-twin", "10.42.108.0/24", n1.IP(lab.V4).String()),
		"not a unicast network":     phantom("a-low", "0.0.0.0/1", addr),
		"larger than a /8":          phantom("a-high", "128.0.0.0/1", addr),
		"this node's own network":   phantom("a-underlay", "192.168.77.0/25", "192.168.78.150"),
		"the API server's address":  phantom("a-api", "192.168.79.0/24", addr),
		"an address of node n2":     phantom("a-copy", n2.PodCIDR(lab.V4).String(), addr),
		"10.42.2.0/26 overlaps":     phantom("a-part", "10.42.2.0/26", addr),
		"10.42.0.0/16 overlaps":     phantom("a-all", "10.42.0.0/16", addr),
		"in the podCIDR of node n2": phantom("a-inside", "10.42.109.0/24", n2.Pod().IP(lab.V4).String()),
	}
	for _, o := range bad {
		l.API.CreateNode(o)
	}
	for reason, o := range bad {
		waitPeer(n1, o.Name, "skipped", reason)
	}
	l.Must(n1.Kernel().Matching("^(route|neigh|fdb)").Equal(before.Matching("^(route|neigh|fdb)")))
	l.Eventually("all are counted", func() error { return failsWith(healthz(n1), "and 13 more") })
	l.Must(errors.Join(n1.Ready(), n2.Ready()))
	if strings.Contains(n1.Daemon.Log(), "\nlevel=ERROR") {
		t.Error("an annotation forged a line of the log")
	}

	// A good Node after them is served, and their going takes nothing along.
	n3 := l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.43.3.0/24"}})
	l.CheckTraffic()
	n3.Remove()
	for _, o := range bad {
		l.API.DeleteNode(o.Name)
	}
	l.Eventually("n1 is as before", func() error { return errors.Join(healthz(n1), n1.Kernel().Equal(before)) })
	pinger.WantNoLoss()
}

func TestNodeThatComesBackWithAnotherRange(t *testing.T) {
	t.Parallel()
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart=", restart), func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, API: true})
			n1, n2 := l.Nodes[0], l.Nodes[1]
			l.WaitMesh()
			old, mac := n1.Pod(), n1.Link("k3snet.1").Attrs().HardwareAddr.String()

			n1.Unregister()
			l.Eventually("n1 says that it is gone", func() error { return failsWith(n1.Ready(), `waiting for a node named "n1"`) })
			if restart {
				n1.StopDaemon()
			}
			n1.PodCIDRs = []netip.Prefix{netip.MustParsePrefix("10.42.7.0/24")}
			n1.Register()
			l.StartDaemons()
			n1.WaitStatus(`"podCIDRs":["10.42.7.0/24"]`)
			n1.WaitReady()

			fresh := n1.AddPod("fresh")
			fresh.WaitReach(n2.Pod().IP(lab.V4))
			l.Must(fresh.SeenAs(n2.Pod().IP(lab.V4), netip.MustParseAddr("10.42.7.2")))
			if old.Check() == nil {
				t.Error("a pod of the old range passes CHECK")
			}
			l.Must(old.Del())
			// The next owner of the old range derives the old MAC.
			if n1.Link("k3snet.1").Attrs().HardwareAddr.String() == mac {
				t.Error("the tunnel kept the MAC of the old range")
			}
		})
	}
}

func TestNodesOfMixedFamilies(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Stack: lab.Dual, API: true})
	both := l.AddNode(lab.NodeOptions{PodCIDRs: []string{"fd00:42:0:1::/64", "10.42.1.0/24"}})
	for f, n := range map[lab.Family]*lab.Node{
		lab.V4: l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.42.2.0/24"}}),
		lab.V6: l.AddNode(lab.NodeOptions{PodCIDRs: []string{"fd00:42:0:3::/64"}}),
	} {
		both.Pod().WaitReach(n.Pod().IP(f))
		l.Must(n.Pod().SeenAs(both.Pod().IP(f), n.Pod().IP(f)))
	}
	for _, n := range l.Nodes {
		l.Must(healthz(n))
	}
}

func TestRebootWhileThePeersDaemonIsDown(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true})
	l.WaitMesh()
	l.Nodes[1].StopDaemon()
	l.Nodes[0].Reboot()
	l.Nodes[0].StartDaemon()
	l.CheckTraffic()
}

func TestAPIOutage(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.WaitMesh()
	pinger := n1.Pod().StartPinger(n2.Pod().IP(lab.V4))

	l.API.StopServer()
	l.Eventually("the outage shows in /healthz", func() error { return failsWith(healthz(n1), "NodeList") })
	l.Must(n1.Ready())
	n1.Sh("ip route add 10.42.250.0/24 dev k3snet.1 proto 107")
	l.Eventually("repair goes on", func() error { return n1.Kernel().Matching("10.42.250.0").Equal(nil) })

	// A daemon that starts now prunes nothing, and pods still start.
	n2.StopDaemon()
	n2.LaunchDaemon()
	l.Eventually("n2 says what it waits for", func() error { return failsWith(n2.Ready(), "API server") })
	n2.AddPod("during").WaitReach(n1.Pod().IP(lab.V4))
	for _, n := range l.Nodes {
		_, err := n.Get("http://127.0.0.1:9477/livez")
		l.Must(err)
	}

	l.API.StartServer()
	l.AddNode(lab.NodeOptions{})
	l.CheckTraffic()
	l.Eventually("n1 is healthy", func() error { return healthz(n1) })
	pinger.WantNoLoss()
}

func TestDatastoreRestoredFromABackup(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true})
	n1 := l.Nodes[0]
	restore := l.API.Backup()
	for i := range 300 {
		l.API.PatchNode(n1.Name, fmt.Sprintf(`{"metadata": {"labels": {"turn": "%d"}}}`, i))
	}
	l.API.CreateNode(phantom("lost", "10.42.101.0/24", "192.168.77.150"))
	waitPeer(n1, "lost", "", "")

	restore()
	l.API.CreateNode(phantom("late", "10.42.102.0/24", "192.168.77.151"))
	l.Eventually("n1 follows the restored cluster", func() error {
		routes := n1.Kernel().Matching(`^route 10.42.10`)
		if len(routes) != 1 || !strings.Contains(routes[0], "10.42.102.0/24") {
			return fmt.Errorf("routes: %v", routes)
		}
		return nil
	})
}

func TestClusterCIDRCannotHideTheAPI(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true, NoDaemon: true})
	n1 := l.Nodes[0]
	const wide = "--cluster-cidr=10.42.0.0/16,192.168.79.0/24"
	_, err := n1.Command(l.SourceFlag(), wide, "--backend=wireguard")
	l.Must(failsWith(err, "covers the API server's address"))
	// A server known by name gets past that check. Correcting the range must help.
	n1.Sh("ip route add unreachable 192.168.79.0/24 proto 107")
	n1.StartDaemon()
	// Without WireGuard such a range does no harm.
	n1.RestartDaemon(wide)
	l.AddNode(lab.NodeOptions{}).StartDaemon()
	l.WaitMesh()
}

func TestOlderNodesAnnotationEvictsNobody(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true})
	l.API.CreateNode(phantom("elder", "10.42.101.0/24", "192.168.77.150"))
	n1 := l.Nodes[0]
	l.AddNode(lab.NodeOptions{})
	l.API.PatchNode("elder", `{"metadata": {"annotations": {"`+flannelPrefix+`public-ip": "10.42.2.77"}}}`)
	waitPeer(n1, "elder", "skipped", "lies in the podCIDR of node n2")
	l.CheckTraffic()
}

func TestLostVPNDoesNotMoveTrafficToTheDefaultRoute(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true, Unlisted: true})
	vpn := l.AddNetwork("vpn", "172.20.0.1/24")
	for i, n := range l.Nodes {
		addr := fmt.Sprint("172.20.0.", 11+i)
		n.Plug(vpn, "vpn0", addr+"/24")
		o := n.Object()
		o.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: addr}}
		l.API.CreateNode(o)
	}
	l.StartDaemons()
	l.WaitMesh()
	n1, public := l.Nodes[0], l.Nodes[1].Capture("eth0")

	n1.Sh("ip addr flush dev vpn0")
	for range 2 {
		l.Eventually("n1 waits for its address", func() error { return failsWith(n1.Ready(), "[172.20.0.11] any more") })
		l.Must(l.Nodes[1].Pod().Unreachable(n1.Pod().IP(lab.V4)))
		n1.StopDaemon()
		n1.LaunchDaemon()
	}
	n1.Sh("ip addr add 172.20.0.11/24 dev vpn0")
	l.WaitMesh()
	if frames := public.Stop().UDP(8472); len(frames) > 0 {
		t.Errorf("%d VXLAN packets crossed the other network", len(frames))
	}
}

func TestRefusedCredentialsFailReadiness(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.WaitMesh()
	for _, user := range []string{"nobody", "system:node:n1"} {
		n1.StopDaemon()
		n1.Bare, n1.Args = true, []string{"--kubeconfig=" + l.API.Kubeconfig(user)}
		n1.LaunchDaemon()
		l.Eventually("the refusal is named", func() error { return failsWith(n1.Ready(), "Apply the shipped RBAC") })
		l.Must(n1.Pod().Ping(n2.Pod().IP(lab.V4)))
	}
	l.API.Request(http.MethodPost, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", `{"metadata": {"name": "late"},
		"roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}, "subjects": [{"kind": "User", "name": "system:node:n1"}]}`, nil)
	n1.WaitReady()
}

func TestAnnotationsAreRepaired(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	l.WaitMesh()
	want := l.API.GetNode("n1").Annotations
	l.API.PatchNode("n1", `{"metadata": {"annotations": {"`+flannelPrefix+`backend-data": "{", "k3snet.io/node": null}}}`)
	l.Eventually("the annotations are back", func() error {
		if got := l.API.GetNode("n1").Annotations; !maps.Equal(got, want) {
			return fmt.Errorf("they are %v", got)
		}
		return nil
	})
	l.CheckTraffic()
}

func TestProbesTellFaultsApart(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 5, API: true})
	n1, blocked, narrow, down := l.Nodes[0], l.Nodes[1], l.Nodes[2], l.Nodes[3]
	blocked.NFT("table inet wall { chain in { type filter hook input priority 0; udp dport 8472 drop; }; }")
	l.Router.Sh("ip link set %s mtu 1400; ip link set %s nomaster", narrow.SwitchPort(), down.SwitchPort())
	waitPeer(n1, blocked.Name, "blocked", "UDP port 8472")
	// A link takes four bytes more than its MTU, for a VLAN tag.
	waitPeer(n1, narrow.Name, "mtu", "packets over 135")
	waitPeer(n1, down.Name, "down", down.IP(lab.V4).String())
	waitPeer(n1, "n5", "ok", "")

	l.Must(n1.Ready())
	l.Eventually("the faults show in /healthz", func() error { return failsWith(healthz(n1), "PeerProbes") })
	// flannel's liveness probe asks for /healthz, and must not restart us.
	n1.Sh(`printf 'GET /healthz HTTP/1.0\r\nUser-Agent: kube-probe/1.34\r\n\r\n' >/run/request
		bash -c 'exec 3<>/dev/tcp/127.0.0.1/9477; cat /run/request >&3; grep -q " 200 " <&3'`)
	events := func() (count int) {
		for _, e := range l.API.Events() {
			if e.InvolvedObject.Name == n1.Name && e.InvolvedObject.APIVersion == "v1" && e.Reason == "K3snetPeerProbes" {
				count++
			}
		}
		return count
	}
	l.Eventually("the lasting fault is an Event", func() error {
		if events() == 0 {
			return errors.New("there is none")
		}
		return nil
	})

	blocked.Sh("nft delete table inet wall")
	l.Router.Sh("ip link set %s mtu 1500; ip link set %s master %s", narrow.SwitchPort(), down.SwitchPort(), l.LAN.Name)
	l.Eventually("n1 is healthy", func() error { return healthz(n1) })
	if n := events(); n != 1 || !networkAvailable(l.API.GetNode(n1.Name)) {
		t.Errorf("%d Events, want one; or the Node is marked unavailable", n)
	}
}

func TestBrokenNodesFileKeepsTheLastList(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n1 := l.Nodes[0]
	l.WaitMesh()
	for _, text := range []string{"", "nodes: [{nmae: n1}]"} {
		l.Must(os.WriteFile(l.NodesFile(), []byte(text), 0o644))
		l.Eventually("the fault is named", func() error { return failsWith(healthz(n1), "last good list") })
		l.CheckTraffic()
		l.WriteNodesFile()
		l.Eventually("n1 is healthy", func() error { return healthz(n1) })
	}
}

func TestSecondDaemonIsRefused(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	_, err := l.Nodes[0].Command(l.SourceFlag())
	l.Must(failsWith(err, "a k3snet daemon is running"))
	_, err = l.Nodes[0].Status()
	l.Must(err)
}
