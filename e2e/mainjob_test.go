package e2e

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"golang.org/x/net/ipv6"
	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestMainJob(t *testing.T) {
	stacks := []lab.Stack{lab.IPv4, lab.IPv6, lab.Dual, lab.DualOnIPv4}
	eachBackend(t, []backendCase{caseVXLAN, caseHostGW}, stacks, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, API: true, Args: b.args(stack)})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		checkBackend(l, b)
		checkPublished(l, n1, b.name)
		twoNodes := n1.Kernel()

		// Nothing that follows may cost a packet.
		var pingers []*lab.Pinger
		var conns []*lab.Conn
		for _, f := range l.Families() {
			pingers = append(pingers, n1.Pod().StartPinger(n2.Pod().IP(f)))
			conn, err := n2.Pod().Connect(n1.Pod().IP(f), lab.Port)
			l.Must(err)
			conns = append(conns, conn)
		}
		for _, f := range stack.Underlay() {
			pingers = append(pingers, n1.Pod().StartPinger(l.Outside.IP(f)))
		}

		n3 := l.AddNode(lab.NodeOptions{})
		l.CheckTraffic()
		n3.Remove()
		l.Eventually("n1 has forgotten n3", func() error { return n1.Kernel().Equal(twoNodes) })

		n1.RestartDaemon()
		n1.KillDaemon()
		n2.KillDaemon()
		l.CheckTraffic()
		l.StartDaemons()
		l.CheckTraffic()
		l.Must(n1.Kernel().Equal(twoNodes))

		for _, p := range pingers {
			p.WantNoLoss()
		}
		for _, conn := range conns {
			l.Must(conn.Echo(64 << 10))
		}
	})
}

func checkPublished(l *lab.Lab, n *lab.Node, backend string) {
	l.T.Helper()
	want := map[string]string{"kube-subnet-manager": "true", "backend-type": backend}
	for _, f := range l.Options.Stack.Underlay() {
		want[map[lab.Family]string{lab.V4: "public-ip", lab.V6: "public-ipv6"}[f]] = n.IP(f).String()
	}
	l.Eventually(n.Name+" has published itself", func() error {
		object := l.API.GetNode(n.Name)
		for key, value := range want {
			if got := object.Annotations["flannel.alpha.coreos.com/"+key]; got != value {
				return fmt.Errorf("annotation %s is %q, want %q", key, got, value)
			}
		}
		if !networkAvailable(object) {
			return fmt.Errorf("conditions: %v", object.Status.Conditions)
		}
		return nil
	})
}

func networkAvailable(object *corev1.Node) bool {
	for _, c := range object.Status.Conditions {
		if c.Type == corev1.NodeNetworkUnavailable {
			return c.Status == corev1.ConditionFalse
		}
	}
	return false
}

func TestFollowsNodesThatChange(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name      string
		api, down bool
	}{{"api", true, false}, {"api-while-down", true, true}, {"file", false, false}, {"file-while-down", false, true}} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 3, Stack: lab.Dual, API: c.api})
			n1, mover, leaver := l.Nodes[0], l.Nodes[1], l.Nodes[2]
			l.WaitMesh()
			if c.down {
				n1.StopDaemon()
			}

			leaver.Remove()
			mover.Remove()
			moved := l.AddNode(lab.NodeOptions{
				Name: mover.Name, Network: l.AddFarNetwork(),
				PodCIDRs: []string{mover.PodCIDR(lab.V4).String(), mover.PodCIDR(lab.V6).String()},
			})
			l.AddNode(lab.NodeOptions{})
			l.StartDaemons()

			l.CheckTraffic()
			n1.WaitRoute(moved, byVXLAN)
			l.Eventually("n1 has dropped the old addresses", func() error {
				return n1.Kernel().Matching(`10\.42\.3\.|fd00:42:0:3:|192\.168\.77\.1[23]\b|fd00:77::1[23]\b`).Equal(nil)
			})
		})
	}
}

func TestFollowsItsOwnAddress(t *testing.T) {
	eachBackend(t, []backendCase{caseVXLAN, caseHostGW, caseWireGuard}, []lab.Stack{lab.IPv4}, func(t *testing.T, b backendCase, stack lab.Stack) {
		// With the API it also has to notice that its connection died with the address.
		l := lab.New(t, lab.Options{Nodes: 2, API: b.name == "vxlan", NoDaemon: true, Unlisted: true, Args: b.args(stack)})
		for _, n := range l.Nodes {
			n.GiveWireGuardKey()
			n.Register()
		}
		l.StartDaemons()
		l.WaitMesh()
		l.Nodes[1].Renumber("192.168.77.99/24")
		if l.API != nil {
			l.API.PatchNode("n2/status", `{"status": {"addresses": [{"type": "InternalIP", "address": "192.168.77.99"}]}}`)
			checkPublished(l, l.Nodes[1], b.name)
		} else {
			l.WriteNodesFile()
		}
		l.CheckTraffic()
	})
}

func TestWaitsForItsPodCIDRAndSaysSo(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true})
	late := l.AddNode(lab.NodeOptions{NoDaemon: true, Unlisted: true})
	late.LaunchDaemon()
	waitsFor := func(text string) {
		t.Helper()
		l.Eventually("/readyz names the "+text, func() error {
			if err := late.Ready(); err == nil || !strings.Contains(err.Error(), text) {
				return fmt.Errorf("it says: %w", err)
			}
			return nil
		})
		late.WaitLog(text)
		if late.Exists("/etc/cni/net.d/05-k3snet.conflist") {
			t.Fatal("the conflist is there before the node can serve pods")
		}
	}
	waitsFor("n2")

	object := late.Object()
	spec := object.Spec
	object.Spec = corev1.NodeSpec{}
	l.API.CreateNode(object)
	waitsFor("podCIDR")
	if networkAvailable(l.API.GetNode("n2")) {
		t.Error("NetworkUnavailable is False already")
	}

	// A runtime makes pods as soon as it sees the conflist.
	l.API.PatchNode("n2", map[string]any{"spec": spec})
	l.Eventually("the conflist is there", func() error {
		if !late.Exists("/etc/cni/net.d/05-k3snet.conflist") {
			return errors.New("not yet")
		}
		return nil
	})
	l.Must(late.Pod().SeenAs(l.Outside.IP(lab.V4), late.IP(lab.V4)))
	checkPublished(l, late, "vxlan")
	l.CheckTraffic()
}

// Both nodes have the default route on eth0, and a second NIC on a back network.
func TestPicksTheRightOfTwoNICs(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name       string
		flags      string // %d is the node's host number
		internalIP string
		want       string
	}{
		{"default-route", "", "", "eth0"},
		{"internal-ip", "", "172.20.0.%d", "eth1"},
		{"iface", "--iface=eth9 --iface=eth1", "192.168.77.%d", "eth1"},
		{"iface-address", "--iface=172.20.0.%d", "192.168.77.%d", "eth1"},
		{"iface-regex", `--iface-regex=^172\.20\.`, "192.168.77.%d", "eth1"},
		{"can-reach-back", "--iface-can-reach=172.20.0.1", "192.168.77.%d", "eth1"},
		{"can-reach-outside", "--iface-can-reach=198.51.100.2", "172.20.0.%d", "eth0"},
		{"public-ip", "--public-ip=172.20.0.%d", "192.168.77.%d", "eth1"},
		{"public-ipv6", "--public-ipv6=fd00:20::%d", "192.168.77.%d", "eth1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true, Unlisted: true})
			back := l.AddNetwork("back", "172.20.0.1/24", "fd00:20::1/64")
			for i, n := range l.Nodes {
				fill := strings.NewReplacer("%d", fmt.Sprint(11+i)).Replace
				n.Plug(back, "eth1", fill("172.20.0.%d/24"), fill("fd00:20::%d/64"))
				n.Args = strings.Fields(fill(c.flags))
				object := n.Object()
				object.Status.Addresses = nil
				if c.internalIP != "" {
					object.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: fill(c.internalIP)}}
				}
				l.API.CreateNode(object)
			}
			l.StartDaemons()
			captures := map[string]*lab.Capture{"eth0": l.Nodes[0].Capture("eth0"), "eth1": l.Nodes[0].Capture("eth1")}
			l.WaitMesh()
			for name, capture := range captures {
				if n := len(capture.Stop().UDP(8472)); (n > 0) != (name == c.want) {
					t.Errorf("%d VXLAN packets on %s; want them all on %s", n, name, c.want)
				}
			}
		})
	}
}

func TestForwardsUnderAPolicyOfDrop(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"legacy", "nft"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, NoDaemon: true, Args: caseVXLAN.args(lab.Dual)})
			lab.Need(t, "iptables-"+mode)
			for _, n := range l.Nodes {
				n.Sh("iptables-%s -P FORWARD DROP; ip6tables-%[1]s -P FORWARD DROP", mode)
			}
			l.StartDaemons()
			l.CheckTraffic()

			// The policy still holds for what is not pod traffic.
			stranger := l.AddHost("stranger")
			stranger.Plug(l.LAN, "eth0", "192.168.77.50/24")
			stranger.Sh("ip route add %s via %s", l.Outside.IP(lab.V4), l.Nodes[0].IP(lab.V4))
			l.Nodes[0].Sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects")
			l.Must(stranger.Unreachable(l.Outside.IP(lab.V4)))
			l.Nodes[0].Sh("iptables-%s -P FORWARD ACCEPT", mode)
			stranger.WaitReach(l.Outside.IP(lab.V4))
		})
	}
}

// The reply to a Service's DNAT crosses only the bridge when client and backend
// share a node, so this works only with bridge netfilter.
func TestServiceWithABackendOnTheSameNode(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual})
	n := l.Nodes[0]
	client, server := n.AddPod("client"), n.AddPod("server")
	n.NFT(`table inet services { chain in { type nat hook prerouting priority -100;
		ip daddr %s dnat ip to %s; ip6 daddr %s dnat ip6 to %s; }; }`,
		l.Outside.IP(lab.V4), server.IP(lab.V4), l.Outside.IP(lab.V6), server.IP(lab.V6))
	for _, f := range l.Families() {
		reply, err := client.TCP(l.Outside.IP(f), lab.Port)
		if err != nil || reply.Server != "server" || reply.Source != client.IP(f) {
			t.Errorf("%s: got %+v, %v", f, reply, err)
		}
	}
}

func TestIPv6IsNotMasqueradedByDefault(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual})
	n := l.Nodes[0]
	l.RoutePodsOnRouter()
	l.Must(n.Pod().SeenAs(l.Outside.IP(lab.V4), n.IP(lab.V4)))
	l.Must(n.Pod().SeenAs(l.Outside.IP(lab.V6), n.Pod().IP(lab.V6)))
}

// With forwarding on, Linux drops the routes that routers advertised and hears
// no more of them, unless accept_ra is 2.
func TestKeepsTheRouterAdvertisedRoute(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, NoDaemon: true, Args: caseVXLAN.args(lab.Dual)})
	n := l.Nodes[0]
	learnRoute := func() {
		t.Helper()
		n.Sh("ip -6 route del default")
		l.Eventually("the node takes the advertised route", func() error {
			l.Router.Must(func() error { return advertiseRouter("lan") })
			_, err := n.RouteDevice(l.Outside.IP(lab.V6))
			return err
		})
	}
	learnRoute()
	pinger := n.StartPinger(l.Outside.IP(lab.V6))
	n.StartDaemon()
	l.CheckTraffic()
	pinger.WantNoLoss()
	learnRoute()
}

func advertiseRouter(link string) error {
	conn, err := net.ListenPacket("ip6:58", "::")
	if err != nil {
		return err
	}
	defer conn.Close()
	iface, err := net.InterfaceByName(link)
	if err != nil {
		return err
	}
	const lifetime = 1800
	message := []byte{134, 0, 0, 0, 64, 0, lifetime >> 8, lifetime & 0xff, 0, 0, 0, 0, 0, 0, 0, 0}
	_, err = ipv6.NewPacketConn(conn).WriteTo(message, &ipv6.ControlMessage{HopLimit: 255, IfIndex: iface.Index},
		&net.IPAddr{IP: net.IPv6linklocalallnodes})
	return err
}
