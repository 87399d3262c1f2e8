package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func withClusterCIDR(b backendCase, stack lab.Stack) []string {
	return append([]string{"--cluster-cidr=" + stack.ClusterCIDR(), "--flannel-opt=ipv6-masq"}, b.flags...)
}

func TestPodRangeInsideTheUplinksNetwork(t *testing.T) {
	eachBackend(t, []backendCase{caseVXLAN, caseHostGW}, []lab.Stack{lab.Dual}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Stack: stack, Args: withClusterCIDR(b, stack)})
		wide := l.AddNetwork("wide", "10.0.0.1/8", "fd00:40::1/28")
		for range 2 {
			l.AddNode(lab.NodeOptions{Network: wide}).WaitLog("overlaps the node's own network 10.0.0.0/8")
		}
		l.CheckTraffic()
		l.Must(healthz(l.Nodes[0]))
	})
}

// serveAt gives a node what kube-proxy would: service leads to backend.
func serveAt(n *lab.Node, service, backend netip.Addr) {
	ip := map[bool]string{true: "ip", false: "ip6"}[service.Is4()]
	n.NFT(`table inet services {
		chain own { type nat hook output priority -100; %[1]s daddr %[2]s dnat %[1]s to %[3]s; }
		chain pods { type nat hook prerouting priority -100; %[1]s daddr %[2]s dnat %[1]s to %[3]s; }
	}`, ip, service, backend)
}

func TestServiceInsideTheClusterCIDR(t *testing.T) {
	cases := []backendCase{caseVXLAN, caseHostGW, caseWireGuard}
	eachBackend(t, cases, []lab.Stack{lab.Dual}, func(t *testing.T, b backendCase, stack lab.Stack) {
		l := lab.New(t, lab.Options{Nodes: 2, Stack: stack, NoDaemon: true, Args: withClusterCIDR(b, stack)})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		if b.link == byWireGuard {
			n1.GiveWireGuardKey()
			n2.GiveWireGuardKey()
			l.WriteNodesFile()
		}
		l.StartDaemons()
		l.WaitMesh()
		l.Router.NFT(`table bridge watch { chain pre { type filter hook prerouting priority 0;
			ip daddr 10.42.99.0/24 counter; ip6 daddr fd00:42:0:99::/64 counter; }; }`)
		for f, text := range map[lab.Family]string{lab.V4: "10.42.99.1", lab.V6: "fd00:42:0:99::1"} {
			service := netip.MustParseAddr(text)
			for _, backend := range []*lab.Host{n1.Pod().Host, n2.Pod().Host, l.Outside} {
				serveAt(n1, service, backend.IP(f))
				if reply, err := n1.TCP(service, lab.Port); err != nil || reply.Server != backend.Name {
					t.Errorf("%s, which leads to %s, gave %+v, %v", service, backend.Name, reply, err)
				}
				service = service.Next()
			}
			// One address has no Service, and one Service leads to no pod.
			serveAt(n1, service.Next(), service)
			l.Must(errors.Join(n1.Unreachable(service), n1.Unreachable(service.Next()), n1.Pod().Unreachable(service)))
		}
		if seen := l.Router.Sh("nft list table bridge watch"); strings.Count(seen, "counter packets 0 ") != 2 {
			t.Errorf("unassigned addresses left the node:\n%s", seen)
		}
	})
}

func TestUplinkIsOneThatReachesThePeers(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 4, NoDaemon: true, Args: caseHostGW.flags})
	deprecated, second, twice, single := l.Nodes[0], l.Nodes[1], l.Nodes[2], l.Nodes[3]
	deprecated.Sh("ip addr add fd00:77::11/64 dev eth0 nodad")
	second.Plug(l.AddNetwork("storage", "fd00:20::1/64"), "eth1", "fd00:20::12/64")
	second.Args = append(second.Args, "--iface=eth1", "--iface=eth0")
	twice.Sh("ip addr add %s/32 dev lo", twice.IP(lab.V4))
	// Its neighbours are on its link by a route alone, and that is in another table.
	single.Sh(`ip -4 addr flush dev eth0; ip addr add %s/32 dev eth0; ip route add default via 192.168.77.1 dev eth0 onlink
		ip route add 192.168.77.0/24 dev eth0 table 7; ip rule add pref 100 lookup 7`, single.IP(lab.V4))
	deprecated.StartDaemon()
	deprecated.Sh("ip addr change %s dev eth0 preferred_lft 0", deprecated.Addrs[0])
	l.StartDaemons()
	l.CheckTraffic()
	for _, n := range l.Nodes {
		n.WaitStatus(`"interface":"eth0"`)
	}
}

func TestDefaultRouteOfTheHostBeatsAVPNs(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	n := l.AddNode(lab.NodeOptions{NoDaemon: true, Entry: map[string]any{"addresses": []string{"203.0.113.1"}}})
	n.Plug(l.AddNetwork("vpn", "172.20.0.1/24"), "vpn0", "172.20.0.11/24")
	n.Sh("ip route add default via 172.20.0.1 table 52; ip rule add pref 40 to 10.42.0.0/16 lookup main; ip rule add pref 50 lookup 52")
	n.StartDaemon()
	n.WaitStatus(`"interface":"eth0"`)

	// With no other, a default route in any table will do.
	n.Sh("ip route del default")
	n.RestartDaemon()
	n.WaitStatus(`"interface":"vpn0"`)
}

func TestNodesThatShareOneFamilyConnect(t *testing.T) {
	t.Parallel()
	for _, api := range []bool{false, true} {
		t.Run(fmt.Sprint("api=", api), func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{API: api})
			both := l.AddNode(lab.NodeOptions{Addrs: []string{"192.168.77.11/24", "fd00:77::11/64"}})
			mtu := both.Pod().MTU()
			only6 := l.AddNode(lab.NodeOptions{Addrs: []string{"fd00:77::12/64"}, NoDaemon: true})
			if api {
				// The API server is reached by IPv4, but not by the uplink.
				only6.Plug(l.AddNetwork("admin", "172.20.0.1/24"), "eth1", "172.20.0.12/24")
				only6.Sh("ip route add default via 172.20.0.1")
			}
			only6.StartDaemon()
			l.WaitMesh()
			l.Must(both.Pod().Bulk(only6.Pod().IP(lab.V4), 1<<20))
			if now := both.AddPod("later").MTU(); now != mtu {
				t.Errorf("the pods' MTU went from %d to %d", mtu, now)
			}
		})
	}
}

func TestFamilyWithNoRouteGivesWayToTheOther(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual})
	l.AddNode(lab.NodeOptions{Network: l.AddFarNetwork()})
	for _, n := range l.Nodes {
		n.Sh("ip -6 route del default")
	}
	l.Nodes[0].WaitRoute(l.Nodes[1], `k3snet\.1`)
	l.WaitMesh()
}

func TestPathMTUFollowsRulesAndNextHops(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	n1 := l.Nodes[0]
	n1.Plug(l.AddNetwork("narrow", "172.20.0.1/24"), "eth1", "172.20.0.11/24")
	n1.Sh(`ip link set eth1 mtu 1300; echo 0 >/proc/sys/net/ipv4/nexthop_compat_mode; echo 0 >/proc/sys/net/ipv4/conf/eth1/forwarding
		ip nexthop add id 3 via 172.20.0.1 dev eth1; ip route add 192.168.78.0/24 nhid 3 table 9`)
	far := l.AddFarNetwork()
	l.AddNode(lab.NodeOptions{Network: far})
	n1.WaitStatus(`"endpoint":"192.168.78.12","state":"ok","mtu":1450`)
	n1.Sh("ip rule add pref 100 from %s lookup 9", n1.IP(lab.V4))
	n1.WaitStatus(`"mtu":1250`)
	if n1.Sysctl("net/ipv4/conf/eth1/forwarding") != "1" {
		t.Error("forwarding is off on the link to the peer")
	}

	// A node that joins may have a route of its own.
	n1.Sh("ip route add 192.168.78.13 via 192.168.77.1 table 9 mtu 1200")
	waitAtRest(n1)
	l.AddNode(lab.NodeOptions{Network: far, NoDaemon: true})
	l.Within(20*time.Second, "the join is asked about", func() error {
		_, err := n1.Try("sh", "-c", "ip route show 10.42.3.0/24 | grep 'mtu 1150'")
		return err
	})
}

// joinByTun links two nodes as a VPN in user space does.
func joinByTun(a, b *lab.Node, name string) {
	var ends [2]*os.File
	for i, n := range []*lab.Node{a, b} {
		n.Must(func() error {
			fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
			if err != nil {
				return err
			}
			request, _ := unix.NewIfreq(name)
			request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
			err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
			ends[i] = os.NewFile(uintptr(fd), name)
			return err
		})
		n.Lab.T.Cleanup(func() { _ = ends[i].Close() })
	}
	for i, from := range ends {
		go func() {
			packet := make([]byte, 2000)
			for size, err := from.Read(packet); err == nil; size, err = from.Read(packet) {
				_, _ = ends[1-i].Write(packet[:size])
			}
		}()
	}
}

func TestVPNLikeTailscale(t *testing.T) {
	t.Parallel()
	args := append(withClusterCIDR(caseVXLAN, lab.Dual), "--iface=tailscale0")
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, NoDaemon: true, Args: args})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	joinByTun(n1, n2, "tailscale0")
	for i, n := range l.Nodes {
		n.Sh(`ip link set tailscale0 mtu 1280 up; ip addr add 100.64.0.%[1]d/32 dev tailscale0; ip addr add fd7a::%[1]d/128 dev tailscale0
			ip route add 100.64.0.%[2]d dev tailscale0 table 52; ip route add fd7a::/48 dev tailscale0 table 52
			for ip in 'ip -4' 'ip -6'; do
				$ip rule add pref 5210 fwmark 0x80000/0xff0000 lookup main; $ip rule add pref 5250 fwmark 0x80000/0xff0000 unreachable
				$ip rule add pref 5270 lookup 52
			done`, 1+i, 2-i)
		n.Entry["addresses"] = []string{fmt.Sprint("100.64.0.", 1+i), fmt.Sprint("fd7a::", 1+i)}
	}
	l.WriteNodesFile()
	public := n1.Capture("eth0")
	l.StartDaemons()
	l.WaitMesh()
	for f, headers := range map[lab.Family]int{lab.V4: 28, lab.V6: 48} {
		from, to := n1.Pod(), n2.Pod().IP(f)
		l.Must(from.Bulk(to, 1<<20))
		// IPv4 may spend a datagram on learning the path's MTU.
		l.Eventually("a full-sized datagram arrives", func() error { return from.Datagram(to, from.MTU()-headers) })
	}
	l.Must(n1.Pod().PingSize(n2.Pod().IP(lab.V6), 1280))
	waitPeer(n1, n2.Name, "ok", "")
	n1.WaitLog("large packets are sent in fragments")
	wantNoFinding(n1)
	l.Must(healthz(n1))
	if frames := public.Stop().UDP(8472); len(frames) > 0 {
		t.Errorf("%d VXLAN packets went around the VPN", len(frames))
	}
}

func TestSettingsOfTheLinksThatPodsUse(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, NoDaemon: true})
	n := l.Nodes[0]
	n.Plug(l.AddNetwork("out", "172.20.0.1/24"), "eth1", "172.20.0.11/24")
	n.Plug(l.AddNetwork("idle", "172.21.0.1/24"), "eth2", "172.21.0.11/24")
	n.Forward() // as k3s does, before the daemon starts
	n.Sh(`cd /proc/sys/net; echo 0 | tee ipv4/conf/eth1/forwarding ipv4/conf/eth2/forwarding; echo 1 | tee ipv6/conf/eth*/accept_ra
		ip route add throw 10.42.1.0/24 table 9
		ip route add default via 172.20.0.1 table 9; ip rule add pref 100 from 10.42.1.0/24 lookup 9`)
	n.StartDaemon()
	l.Eventually("pods leave by the link of their rule", func() error {
		return n.Pod().SeenAs(l.Outside.IP(lab.V4), netip.MustParseAddr("172.20.0.11"))
	})
	got := n.Sh("cd /proc/sys/net; echo $(cat ipv6/conf/eth0/accept_ra ipv6/conf/eth2/accept_ra ipv4/conf/eth2/forwarding)")
	if strings.TrimSpace(got) != "2 1 0" {
		t.Errorf("the uplink's accept_ra, and an idle link's accept_ra and forwarding, are %s", got)
	}
	wantNoFinding(n)

	n.StopDaemon()
	n.SetSysctl("net/ipv4/conf/eth1/forwarding", "0")
	wantFinding(n, "pod-egress", "leave the cluster by eth1, but forwarding is off there", l.SourceFlag())
	n.Sh("ip route replace unreachable default table 9")
	wantFinding(n, "pod-egress", "routing rules give the pods of 10.42.1.0/24 none", l.SourceFlag())
	n.Sh("ip rule del pref 100; ip route del default; ip -6 route del default")
	wantFinding(n, "pod-egress", "no default route", l.SourceFlag())
	n.Sh("ip route add 198.51.100.0/24 via 192.168.77.1")
	if said := diagnose(n, lab.Cmd{Args: []string{l.SourceFlag()}}).says("pod-egress"); said != "" {
		t.Errorf("of a host that is meant to reach only some networks, doctor says:\n%s", said)
	}
}

func TestRuleThatDivertsPodsIsNamed(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.WaitMesh()
	n1.Plug(l.AddNetwork("vpn", "172.20.0.1/24"), "vpn0", "172.20.0.11/24")
	l.Router.NFT("table ip vpn { chain in { type filter hook prerouting priority 0; iifname vpn drop; }; }")
	n1.Sh("ip route add default via 172.20.0.1 table 52; ip route add throw 192.168.77.0/24 table 52; ip rule add pref 5270 lookup 52")
	wantOnly(n1, "route-lookups",
		"ip rule 5270 sends packets for 10.42.2.0/24 to table 52, and so out of vpn0 => .* ip rule add pref 5269 to")
	l.Eventually("a condition names it", func() error { return failsWith(healthz(n1), "PolicyRouting: this node's ip rule 5270") })
	waitPeer(n1, n2.Name, "blocked", "ip rule 5270")

	// The advice works.
	n1.Sh("ip rule add pref 5269 to 10.42.0.0/16 lookup main")
	l.WaitMesh()
	l.Eventually("n1 is healthy", func() error { return healthz(n1) })

	n1.Sh("ip route del throw 192.168.77.0/24 table 52")
	wantOnly(n1, "route-lookups", "ip rule 5270 sends packets for 192.168.77.12 to table 52, and so out of vpn0 instead of the uplink eth0")
}

func TestNodesThatAnswerNoPingAreNotDown(t *testing.T) {
	t.Parallel()
	const noPing, onlyTunnel = "icmp type echo-request drop", "iifname lo accept; udp dport 8472 accept; drop"
	for name, c := range map[string]struct {
		input, reason string
		stack         lab.Stack
		bySource      bool
	}{
		"no-ping":         {input: noPing, reason: "not to ping"},
		"only-the-tunnel": {input: onlyTunnel, reason: "no node has answered"},
		"only-ipv6-ping":  {input: "meta l4proto ipv6-icmp accept; " + onlyTunnel, reason: "no node has answered", stack: lab.Dual},
		"table-by-source": {input: noPing, reason: "not to ping", bySource: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Stack: c.stack})
			n1, n2 := l.Nodes[0], l.Nodes[1]
			for _, n := range l.Nodes {
				if c.bySource {
					n.Args = append(n.Args, "--backend=host-gw")
					n.Sh(`ip route add 192.168.77.0/24 dev eth0 table 100; ip route add blackhole default table 100
						ip rule add pref 100 from %s lookup 100`, n.IP(lab.V4))
				}
				n.NFT("table inet wall { chain in { type filter hook input priority 0; %s; }; }", c.input)
			}
			l.StartDaemons()
			l.WaitMesh()
			waitPeer(n1, n2.Name, "unknown", c.reason)
			if d := diagnose(n1, lab.Cmd{}); !d.OK {
				t.Errorf("doctor says:\n%s", d.says(""))
			}
			l.Must(healthz(n1))
		})
	}
}

func TestFaultThatAllPeersShowIsThisNodes(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 3})
	n1 := l.Nodes[0]
	l.WaitMesh()
	l.Router.NFT("table bridge wall { chain in { type filter hook forward priority 0; oifname %s udp dport 8472 drop; }; }", n1.SwitchPort())
	wantOnly(n1, "tunnel-port", "^[^\n]*UDP port 8472 is blocked at this node[^\n]*\n$")
	l.Router.Sh("ip link set %s nomaster", n1.SwitchPort())
	wantOnly(n1, "peers-up", "^[^\n]*this node is cut off[^\n]*\n$")
	l.Router.Sh("ip link set %s down", n1.SwitchPort())
	wantOnly(n1, "route-lookups", "^[^\n]*this node's link eth0, .* has no carrier[^\n]*\n$")

	only6 := l.AddNode(lab.NodeOptions{Addrs: []string{"fd00:77::14/64"}})
	if d := wantFinding(only6, "conditions", "Uplink: this node's uplink eth0 has no IPv4 address"); d.says("skipped-peers") != "" {
		t.Errorf("doctor blames the peers:\n%s", d.says(""))
	}
}

func TestAutoStaysOffAPathThatLosesLargePackets(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 3, NoDaemon: true, Args: caseAuto.flags})
	n1, n2, n3 := l.Nodes[0], l.Nodes[1], l.Nodes[2]
	loseLarge := func(from *lab.Node) {
		l.Router.NFT(`table bridge narrow { chain in { type filter hook prerouting priority 0;
			iifname %s ip saddr 10.42.0.0/16 ip length > 1200 drop; }; }`, from.SwitchPort())
	}
	loseLarge(n1)
	l.StartDaemons()
	// By the time that the others are direct, it would have been too.
	l.Eventually("the others go direct", bothRouteBy(n2, n3, byUplink))
	l.Consistently(2*time.Second, "n1 stays on VXLAN", bothRouteBy(n1, n2, byVXLAN))
	loseLarge(n2)
	l.Eventually("the others are back on VXLAN", bothRouteBy(n2, n3, byVXLAN))
	l.CheckTraffic()
}
