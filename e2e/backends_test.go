package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// The links that carry pod traffic, as patterns for WaitRoute.
const (
	byVXLAN     = `k3snet6?\.1`
	byWireGuard = "k3snet-wg"
	byUplink    = "eth0"
)

// backendCase is one way to configure routing.
type backendCase struct {
	name  string
	flags []string
	// link carries traffic between two nodes on a plain switch.
	link string
	// overhead is what pods lose of the MTU, on an IPv4 and an IPv6 underlay.
	overhead [2]int
}

var (
	caseVXLAN     = backendCase{"vxlan", []string{"--backend=vxlan"}, byVXLAN, [2]int{50, 70}}
	caseHostGW    = backendCase{"host-gw", []string{"--backend=host-gw"}, byUplink, [2]int{0, 0}}
	caseDirect    = backendCase{"direct-routing", []string{"--backend=vxlan", "--vxlan-direct-routing"}, byUplink, [2]int{50, 70}}
	caseAuto      = backendCase{"auto", []string{"--backend=auto"}, byUplink, [2]int{50, 70}}
	caseExternal  = backendCase{"external", []string{"--backend=external"}, byUplink, [2]int{0, 0}}
	caseWireGuard = backendCase{"wireguard", []string{"--backend=wireguard"}, byWireGuard, [2]int{80, 80}}
	casePreferred = backendCase{"wireguard-preferred", []string{"--backend=wireguard", "--wireguard-encryption=preferred"}, byWireGuard, [2]int{80, 80}}
)

func (b backendCase) args(stack lab.Stack) []string {
	args := slices.Clone(b.flags)
	if b.link == byWireGuard {
		args = append(args, "--cluster-cidr="+stack.ClusterCIDR())
	}
	if slices.Contains(stack.Underlay(), lab.V6) {
		args = append(args, "--flannel-opt=ipv6-masq")
	}
	return args
}

func (b backendCase) podMTU(stack lab.Stack) int {
	if slices.Contains(stack.Underlay(), lab.V6) {
		return 1500 - b.overhead[1]
	}
	return 1500 - b.overhead[0]
}

// eachBackend runs f for every pair of a backend and a stack, in parallel.
func eachBackend(t *testing.T, cases []backendCase, stacks []lab.Stack, f func(*testing.T, backendCase, lab.Stack)) {
	t.Parallel()
	for _, b := range cases {
		for _, stack := range stacks {
			t.Run(b.name+"-"+stack.String(), func(t *testing.T) {
				t.Parallel()
				f(t, b, stack)
			})
		}
	}
}

// checkBackend runs the traffic matrix, and sees on the wire that the first two
// nodes use b's path.
func checkBackend(l *lab.Lab, b backendCase) {
	t := l.T
	t.Helper()
	n1, n2 := l.Nodes[0], l.Nodes[1]
	n1.WaitRoute(n2, b.link)
	n2.WaitRoute(n1, b.link)
	l.CheckTraffic()
	if got, want := n1.Pod().MTU(), b.podMTU(l.Options.Stack); got != want {
		t.Errorf("the pod's MTU is %d, want %d", got, want)
	}
	for _, f := range l.Families() {
		capture := n1.Capture("eth0")
		_, err := n1.Pod().UDP(n2.Pod().IP(f), lab.Port)
		l.Must(err)
		frames := capture.Stop()
		readable := frames.Containing(lab.Marker)
		seen := map[string]bool{
			byUplink:    len(readable.UDP(lab.Port)) == 2,
			byVXLAN:     len(readable.UDP(8472)) == 2,
			byWireGuard: len(readable) == 0 && len(frames.UDP(51820)) >= 2,
		}
		if !seen[b.link] {
			t.Errorf("%s: a datagram and its answer did not travel by %s: %v", f, b.link, seen)
		}
	}
}

// TestMainJob has vxlan and host-gw.
func TestBackendMatrix(t *testing.T) {
	cases := []backendCase{caseDirect, caseAuto, caseWireGuard}
	eachBackend(t, cases, []lab.Stack{lab.IPv4, lab.IPv6, lab.Dual, lab.DualOnIPv4}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, API: true, Args: b.args(stack)})
		checkBackend(l, b)
	})
}

func TestExternalMatrix(t *testing.T) {
	eachBackend(t, []backendCase{caseExternal}, []lab.Stack{lab.IPv4, lab.IPv6, lab.Dual}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, API: true, Args: b.args(stack)})
		l.RoutePodsOnRouter()
		checkBackend(l, b)
		if s := l.Nodes[0].Kernel().Matching(`^link k3snet6?(\.|-wg)|^route (10\.42\.2\.|fd00:42:0:2:)`); len(s) > 0 {
			t.Errorf("there is a tunnel or a peer route:\n%s", s)
		}
	})
}

func TestBackendsFromNodesFile(t *testing.T) {
	cases := []backendCase{caseVXLAN, caseHostGW, caseAuto, caseWireGuard}
	eachBackend(t, cases, []lab.Stack{lab.Dual}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, NoDaemon: true, Args: b.args(stack)})
		l.StartDaemons()
		if b.link == byWireGuard {
			// As a user does it: each node shows the public half of the key that it made.
			for _, n := range l.Nodes {
				r, err := n.Command("status")
				l.Must(err)
				n.Entry["wireguardKey"] = regexp.MustCompile(`[A-Za-z0-9+/]{43}=`).FindString(r.Stdout)
			}
			l.WriteNodesFile()
		}
		checkBackend(l, b)
	})
}

func TestDirectRoutingTunnelsOnlyToFarPeers(t *testing.T) {
	eachBackend(t, []backendCase{caseDirect, caseAuto}, []lab.Stack{lab.Dual}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, API: true, Args: b.args(stack)})
		n1, n2, far := l.Nodes[0], l.Nodes[1], l.AddNode(lab.NodeOptions{Network: l.AddFarNetwork()})
		n1.WaitRoute(n2, byUplink)
		n1.WaitRoute(far, byVXLAN)
		far.WaitRoute(n1, byVXLAN)
		l.CheckTraffic()
	})
}

// With a /32, n2 is on n1's link but n1 is not on n2's. Both must take the tunnel.
func TestDirectRoutingNeedsBothEndsOnLink(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true, Args: caseDirect.flags})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	n2.Sh("ip -4 addr flush dev eth0; ip addr add %s/32 dev eth0; ip route add default via 192.168.77.1 dev eth0 onlink", n2.IP(lab.V4))
	l.StartDaemons()
	n1.WaitRoute(n2, byVXLAN)
	n2.WaitRoute(n1, byVXLAN)
	l.CheckTraffic()
}

func TestHostGWOffLinkPeerCostsOnlyItself(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, Args: caseHostGW.flags})
	far := l.AddNode(lab.NodeOptions{Network: l.AddFarNetwork(), NoDaemon: true})
	far.LaunchDaemon()
	l.Nodes[0].WaitStatus(fmt.Sprintf("%s is not on this node's link", far.IP(lab.V4)))
	l.CheckTraffic(l.Nodes[:2]...)
}

// As in a cloud, where a machine does not hold its public address.
func TestVXLANBehindOneToOneNAT(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true})
	nat := l.AddNAT()
	n2 := l.AddNode(lab.NodeOptions{Network: nat, NoDaemon: true, Args: []string{"--iface=eth0", "--public-ip=" + nat.Router.IP(lab.V4).String()}})
	nat.Router.NFT("table ip public { chain in { type nat hook prerouting priority -100; iifname eth0 dnat to %s; }; }", n2.IP(lab.V4))
	n2.StartDaemon()
	l.CheckTraffic()
}
