package e2e

import (
	"net/netip"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// kubeadm's --pod-network-cidr=192.168.0.0/16 is common on a LAN in that range.
func TestClusterCIDRThatHoldsNodes(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		for name, cidr := range map[string]string{"all": "192.168.0.0/16", "one": "192.168.78.0/24"} {
			t.Log("it holds", name)
			l := lab.New(t, lab.Options{Nodes: 1, Args: []string{mode, "--cluster-cidr=10.42.0.0/16," + cidr}})
			n1, n2 := l.Nodes[0], l.AddNode(lab.NodeOptions{Network: l.AddFarNetwork()})
			l.CheckTraffic()
			l.Must(n1.Pod().SeenAs(n2.IP(lab.V4), n1.Pod().IP(lab.V4)))
			wantNoFinding(n1)
		}
	})
}

// In IPVS mode a ClusterIP is on a link, and so is the source of the node's own connections to it.
func TestClusterIPOnALinkInsideTheClusterCIDR(t *testing.T) {
	eachBackend(t, []backendCase{caseVXLAN, caseHostGW}, []lab.Stack{lab.IPv4}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Args: withClusterCIDR(b, stack)})
		n1, backend, service := l.Nodes[0], l.Nodes[1].Pod(), netip.MustParseAddr("10.42.99.1")
		l.WaitMesh()
		n1.Sh("ip link add ipvs type bridge; ip addr add %s dev ipvs", service)
		serveAt(n1, service, backend.IP(lab.V4))
		if reply, err := n1.TCP(service, lab.Port); err != nil || reply.Server != backend.Name {
			t.Errorf("got %+v, %v", reply, err)
		}
		l.Must(n1.Pod().SeenAs(service, n1.Pod().IP(lab.V4)))
	})
}

func TestRoutedConnectionsAreAcceptedOnRequest(t *testing.T) {
	eachBackend(t, []backendCase{caseVXLAN, caseHostGW}, []lab.Stack{lab.IPv4}, func(t *testing.T, b backendCase, _ lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Args: append([]string{"--accept-routed"}, b.flags...)})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		for _, n := range l.Nodes {
			n.Sh("iptables -P FORWARD DROP; echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects")
		}
		l.StartDaemons()
		l.WaitMesh()
		stranger := l.AddHost("stranger")
		stranger.Plug(l.LAN, "eth0", "192.168.77.50/24")
		stranger.Sh("ip route replace default via %s", n1.IP(lab.V4))
		l.Must(stranger.SeenAs(n1.Pod().IP(lab.V4), stranger.IP(lab.V4)))
		l.Must(stranger.Bulk(n2.Pod().IP(lab.V4), 1<<16))
		l.Must(stranger.Unreachable(l.Outside.IP(lab.V4)))
	})
}

func TestVXLANIsTrackedWhereTheFirewallNeedsIt(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		l := lab.New(t, lab.Options{Nodes: 3, NoDaemon: true, Args: []string{mode}})
		before, after, open := l.Nodes[0], l.Nodes[1], l.Nodes[2]
		const rules = "%[1]s -A %[2]s -p udp -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT; %[1]s -A %[2]s -p udp -j DROP"
		before.Sh(rules, "iptables-nft", "INPUT")
		l.StartDaemons()
		l.WaitMesh()
		after.Sh(rules, "iptables-legacy -w", "OUTPUT")
		after.WaitLog("tracking VXLAN, as with vxlan.conntrack: rule 2 of chain OUTPUT")
		l.CheckTraffic()
		if flows := open.Run("conntrack", "-L", "-p", "udp", "--dport", "8472"); flows != "" {
			t.Errorf("a node that has no such rule tracks:\n%s", flows)
		}
	})
}

// firewalld's chain has this priority.
func TestMasqueradeComesBeforeLaterNATChains(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	n := l.Nodes[0]
	n.Sh("ip addr add 192.168.77.99/24 dev eth0")
	n.NFT("table ip host { chain out { type nat hook postrouting priority 110; oifname eth0 snat to 192.168.77.99; }; }")
	l.Must(n.Pod().SeenAs(l.Outside.IP(lab.V4), n.IP(lab.V4)))
}

// A router's way: the node's address is on lo, and its two links have /31s that lead nowhere else.
func TestEgressAddressOfANextHopGroup(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	own := netip.MustParseAddr("203.0.113.1")
	n := l.AddNode(lab.NodeOptions{
		Network: l.AddNetwork("left", "172.20.0.0/31"), Addrs: []string{"172.20.0.1/31"}, NoDaemon: true,
		Entry: map[string]any{"addresses": []netip.Addr{own}},
	})
	n.Plug(l.AddNetwork("right", "172.20.0.2/31"), "eth1", "172.20.0.3/31")
	l.Router.Sh("ip route add %s via 172.20.0.1", own)
	n.Sh(`ip addr add %[1]s dev lo; echo 0 >/proc/sys/net/ipv4/nexthop_compat_mode
		ip nexthop add id 1 via 172.20.0.0 dev eth0; ip nexthop add id 2 via 172.20.0.2 dev eth1; ip nexthop add id 3 group 1/2
		ip route replace default nhid 3 src %[1]s`, own)
	n.StartDaemon()
	for _, gateway := range []string{"172.20.0.0", "172.20.0.2"} {
		n.Sh("ip route replace %s via %s", l.Outside.IP(lab.V4), gateway)
		l.Must(n.Pod().SeenAs(l.Outside.IP(lab.V4), own))
	}
	wantNoFinding(n)
}

// The uplink has more room than the pods, who leave some for a tunnel.
func TestDatagramJustAboveThePodsMTUTakesADirectRoute(t *testing.T) {
	eachBackend(t, []backendCase{caseDirect, caseAuto}, []lab.Stack{lab.Dual}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, Args: b.flags})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		l.Eventually("both go direct", bothRouteBy(n1, n2, byUplink))
		l.WaitMesh()
		for _, f := range l.Families() {
			l.Eventually("the datagram arrives", func() error { return n1.Pod().Datagram(n2.Pod().IP(f), n1.Pod().MTU()-30) })
		}
	})
}
