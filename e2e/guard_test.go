package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// tunnelTo gives a host that is no node a VXLAN device of its own, and returns
// a function that sends target's pod a ping through it, to the underlay
// address via. That function reports whether the ping came out of the tunnel.
func tunnelTo(from *lab.Host, target *lab.Node, f lab.Family, via netip.Addr) (delivered func() bool) {
	device := map[lab.Family]string{lab.V4: "k3snet.1", lab.V6: "k3snet6.1"}[f]
	pod := target.Pod()
	from.Sh(`ip link del vx 2>/dev/null || true
		ip link add vx type vxlan id 1 remote %s dstport 8472
		ip link set vx up
		ip addr add 10.42.77.1/32 dev vx
		ip neigh add %[2]s lladdr %[3]s dev vx
		ip route add %[2]s/32 dev vx`, via, pod.IP(lab.V4), target.Link(device).Attrs().HardwareAddr)
	echoes := func() string { return pod.Sh("nstat -asz IcmpInEchos | awk '/IcmpIn/ { print $2 }'") }
	return func() bool {
		before := echoes()
		_ = from.Unreachable(pod.IP(lab.V4))
		return echoes() != before
	}
}

func TestTunnelIsGuarded(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"nftables", "iptables"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			args := []string{"--firewall-mode=" + mode, "--flannel-opt=ipv6-masq"}
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, Args: args})
			n1, n2 := l.Nodes[0], l.Nodes[1]
			l.WaitMesh()
			stranger := l.AddHost("stranger")
			stranger.Plug(l.LAN, "eth0", "192.168.77.200/24", "fd00:77::200/64")
			n1.Sh("ip addr add 192.168.77.111/24 dev eth0; ip addr add fd00:77::111/64 dev eth0 nodad preferred_lft 0")
			unlisted := map[lab.Family]netip.Addr{lab.V4: netip.MustParseAddr("192.168.77.111"), lab.V6: netip.MustParseAddr("fd00:77::111")}
			local, remote := n1.AddPod("local").Host, n2.Pod().Host

			type attempt struct {
				name string
				from *lab.Host
				via  func(lab.Family) netip.Addr
			}
			attempts := []attempt{
				{"a stranger", stranger, n1.IP},
				{"a local pod", local, n1.IP},
				{"a remote pod, masqueraded", remote, n1.IP},
				{"a remote pod, to an address that the Node does not list", remote, func(f lab.Family) netip.Addr { return unlisted[f] }},
				{"a remote pod, through the tunnel", remote, n1.Gateway},
			}
			each := func(check func(name string, delivered func() bool)) {
				for _, a := range attempts {
					for _, f := range l.Families() {
						check(fmt.Sprintf("%s (%s)", a.name, f), tunnelTo(a.from, n1, f, a.via(f)))
					}
					a.from.Sh("ip link del vx")
				}
			}
			each(func(name string, delivered func() bool) {
				if delivered() {
					t.Errorf("VXLAN from %s was delivered", name)
				}
			})
			for _, c := range []struct {
				node *lab.Node
				kind string
			}{{n1, "vxlan-stranger"}, {n1, "vxlan-from-pod"}, {n2, "vxlan-from-pod"}} {
				if metricSum(c.node, `k3snet_dropped_packets_total{kind="`+c.kind+`"}`) == 0 {
					t.Errorf("%s counted no drop of kind %s", c.node.Name, c.kind)
				}
			}
			n1.WaitStatus("192.168.77.200", "fd00:77::200")
			l.CheckTraffic()

			arrives := func(name string, delivered func() bool) {
				l.Eventually("VXLAN from "+name+" is delivered", func() error {
					if !delivered() {
						return errors.New("it is not")
					}
					return nil
				})
			}
			n1.RestartDaemon(append(args, "--vxlan-extra-peer-cidr=192.168.77.192/26")...)
			arrives("an extra peer", tunnelTo(stranger, n1, lab.V4, n1.IP(lab.V4)))

			// With the filter off all arrive, which shows that it was the filter.
			for _, n := range l.Nodes {
				n.RestartDaemon(append(args, "--vxlan-peer-filter=false", "--vxlan-conntrack")...)
			}
			each(arrives)
		})
	}
}

func TestOtherVNIsOnOurPortAreLeftAlone(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"nftables", "iptables"} {
		l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, Args: []string{"--firewall-mode=" + mode}})
		other := l.AddHost("other")
		other.Plug(l.LAN, "eth0", "192.168.77.200/24", "fd00:77::200/64")
		for i, f := range l.Families() {
			const script = "ip link add vx%[1]d type vxlan id 2%[1]d remote %[2]s dstport 8472; ip addr add 172.31.%[1]d.%[3]d/24 dev vx%[1]d; ip link set vx%[1]d up"
			l.Nodes[0].Sh(script, i, other.IP(f), 1)
			other.Sh(script, i, l.Nodes[0].IP(f), 2)
			other.WaitReach(netip.AddrFrom4([4]byte{172, 31, byte(i), 1}))
		}
	}
}

func TestOuterPacketsAreNotTracked(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual})
	n1 := l.Nodes[0]
	// kube-proxy's mark survives encapsulation, and must not get the outer
	// packet masqueraded.
	n1.NFT(`table ip proxy {
		chain out { type filter hook output priority 0; ip daddr 10.42.2.0/24 meta mark set 0x4000; }
		chain post { type nat hook postrouting priority 100; udp dport 8472 counter; meta mark 0x4000 masquerade fully-random; }
	}`)
	l.WaitMesh()
	n1.Sh("conntrack -F 2>/dev/null")
	_, err := n1.TCP(l.Nodes[1].Pod().IP(lab.V4), lab.Port)
	l.Must(err)
	l.WaitMesh()
	flows := n1.Sh("conntrack -L 2>/dev/null; conntrack -L -f ipv6 2>/dev/null")
	if strings.Contains(flows, "dport=8472") || !strings.Contains(flows, "10.42.2.2") {
		t.Errorf("want the inner flows and no outer one:\n%s", flows)
	}
	if rules := n1.Sh("nft list chain ip proxy post"); !strings.Contains(rules, "counter packets 0 ") {
		t.Errorf("an outer packet reached NAT:\n%s", rules)
	}
}

func TestPodAddressesDoNotLeak(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, Args: []string{"--cluster-cidr=" + lab.Dual.ClusterCIDR(), "--ip-masq"}})
	n1, pod := l.Nodes[0], l.Nodes[0].Pod()
	l.Router.NFT(`table inet watch { chain pre { type filter hook prerouting priority -400;
		ip daddr 10.42.0.0/16 counter; ip saddr 10.42.0.0/16 counter; ip6 daddr fd00:42::/32 counter; ip6 saddr fd00:42::/32 counter; }; }`)
	for _, unassigned := range []string{"10.42.99.9", "fd00:42:0:99::9"} {
		l.Must(pod.Unreachable(netip.MustParseAddr(unassigned)))
		l.Must(n1.Unreachable(netip.MustParseAddr(unassigned)))
	}
	// The reset of a connection that conntrack has forgotten skips NAT.
	for _, f := range l.Families() {
		conn, err := pod.Connect(l.Outside.IP(f), lab.Port)
		l.Must(err)
		n1.SetSysctl("net/netfilter/nf_conntrack_tcp_loose", "0")
		n1.Sh("conntrack -F 2>/dev/null")
		_ = conn.Close()
	}
	l.Eventually("the closing packets are dropped", func() error {
		if n := metricSum(n1, `k3snet_dropped_packets_total{kind="invalid"}`); n < 2 {
			return fmt.Errorf("%.0f were", n)
		}
		return nil
	})
	if seen := l.Router.Sh("nft list table inet watch"); strings.Count(seen, "counter packets 0 ") != 4 {
		t.Errorf("the router saw pod addresses:\n%s", seen)
	}
}

func TestSourceAddresses(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	// A second pod range, far from the first.
	n1, n2 := l.Nodes[0], l.AddNode(lab.NodeOptions{PodCIDRs: []string{"172.20.2.0/24"}})
	l.CheckTraffic()
	p1, p2, outside := n1.Pod(), n2.Pod(), l.Outside.IP(lab.V4)
	l.Must(p1.SeenAs(n2.IP(lab.V4), n1.IP(lab.V4)))
	l.Must(n1.SeenAs(p2.IP(lab.V4), n1.PodCIDR(lab.V4).Addr()))

	// A client from outside keeps its address at a local pod. At a remote one
	// it cannot, or the reply would take another way.
	n1.NFT(`table ip lb { chain pre { type nat hook prerouting priority -100; tcp dport 81 dnat to %s:%d; tcp dport 82 dnat to %s:%[2]d; }; }`,
		p1.IP(lab.V4), lab.Port, p2.IP(lab.V4))
	for port, want := range map[int]netip.Addr{81: outside, 82: n1.PodCIDR(lab.V4).Addr()} {
		if reply, err := l.Outside.TCP(n1.IP(lab.V4), port); err != nil || reply.Source != want {
			t.Errorf("port %d: seen as %s, want %s: %v", port, reply.Source, want, err)
		}
	}
}

func TestTunnelIsNeverUnderStrictRPFilter(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n, tunnel := l.Nodes[0], "net/ipv4/conf/k3snet.1/rp_filter"
	if got := n.Sysctl(tunnel); got != "0" {
		t.Errorf("rp_filter is %s on a node that has it off", got)
	}
	for _, strict := range []string{"net/ipv4/conf/all/rp_filter", tunnel} {
		n.SetSysctl(strict, "1")
		l.Eventually("the tunnel's filter is loose", func() error {
			if got := n.Sysctl(tunnel); got != "2" {
				return fmt.Errorf("it is %s", got)
			}
			return nil
		})
	}
}

func TestAddingAClusterCIDRKeepsConnections(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"--firewall-mode=nftables", "--firewall-mode=iptables"} {
		l := lab.New(t, lab.Options{Nodes: 2, Args: []string{mode}})
		n1, service := l.Nodes[0], netip.MustParseAddr("10.43.0.9")
		l.WaitMesh()
		n1.NFT(`table ip proxy {
			chain pre { type nat hook prerouting priority -100; ip daddr %[1]s dnat to %[2]s; }
			chain post { type nat hook postrouting priority 100; ct original ip daddr %[1]s masquerade fully-random; }
		}`, service, l.Nodes[1].Pod().IP(lab.V4))
		conn, err := n1.Pod().Connect(service, lab.Port)
		l.Must(err)
		n1.RestartDaemon(mode, "--cluster-cidr=10.42.0.0/16")
		l.Must(conn.Echo(1000))
	}
}

func TestForwardAcceptKeepsItsPlace(t *testing.T) {
	t.Parallel()
	for _, iptables := range []string{"iptables-nft", "iptables-legacy"} {
		t.Run(iptables, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true})
			n1, n2 := l.Nodes[0], l.Nodes[1]
			n1.Sh(`%[1]s -A FORWARD -d 10.42.1.2 -j DROP; %[1]s -A FORWARD -m comment --comment "the end" -j REJECT`, iptables)
			l.StartDaemons()
			blocked, later, open := n1.AddPod("blocked"), n1.AddPod("later"), n1.AddPod("open")
			n2.Pod().WaitReach(later.IP(lab.V4), open.IP(lab.V4))
			l.Must(n2.Pod().Unreachable(blocked.IP(lab.V4)))

			// A block that is added after ours still comes first.
			n1.Sh("%[1]s -F FORWARD; %[1]s -P FORWARD DROP", iptables)
			n2.Pod().WaitReach(blocked.IP(lab.V4))
			n1.Sh("%s -A FORWARD -d %s -j DROP", iptables, later.IP(lab.V4))
			l.Eventually("the new block holds", func() error { return n2.Pod().Unreachable(later.IP(lab.V4)) })
			l.Must(n2.Pod().Ping(open.IP(lab.V4)))

			// A host on the LAN that routes to the pods is not let in.
			stranger := l.AddHost("stranger")
			stranger.Plug(l.LAN, "eth0", "192.168.77.200/24")
			stranger.Sh("ip route add 10.42.1.0/24 via %s", n1.IP(lab.V4))
			l.Must(stranger.Unreachable(open.IP(lab.V4)))

			n1.RestartDaemon("--iptables-forward-rules=false")
			l.Must(n2.Pod().Unreachable(open.IP(lab.V4)))
			if rules := n1.Run(iptables, "-S"); strings.Contains(rules, "K3SNET") {
				t.Errorf("left behind:\n%s", rules)
			}
		})
	}
}

func TestWorksWithNoIPTablesAndNoDefaultRoute(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, Env: []string{"PATH=/nowhere"}, NoDaemon: true})
	for _, n := range l.Nodes {
		n.Sh("ip route del default; ip -6 route del default")
	}
	l.StartDaemons()
	l.WaitMesh()
	l.Must(healthz(l.Nodes[0]))
	l.Nodes[0].Sh("iptables-nft -P FORWARD DROP")
	l.Eventually("the missing command is named", func() error { return failsWith(healthz(l.Nodes[0]), "iptables-nft is not in PATH") })
}

func TestGuardsDoWithoutU32(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Args: []string{"--firewall-mode=iptables"}})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	n1.WriteFile("/opt/lacking/iptables-nft-restore", `#!/bin/sh
sed 's/-m u32/-m absent/' | `+lab.Need(t, "iptables-nft-restore")+` "$@"`)
	n1.Sh("cd /opt/lacking; chmod +x *")
	n1.Env = []string{"PATH=/opt/lacking:" + os.Getenv("PATH")}
	l.StartDaemons()
	n1.WaitLog("load the module xt_u32")
	l.CheckTraffic()
	if delivered := tunnelTo(n2.Pod().Host, n1, lab.V4, n1.Gateway(lab.V4)); delivered() {
		t.Error("a pod's VXLAN was delivered")
	}
}
