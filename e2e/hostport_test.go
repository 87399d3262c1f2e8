package e2e

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/podnet"
)

var (
	localhost = netip.MustParseAddr("127.0.0.1")
	// secondAddress is a further address of the node, such as a floating one.
	secondAddress = map[lab.Family]netip.Addr{lab.V4: netip.MustParseAddr("192.168.77.99"), lab.V6: netip.MustParseAddr("fd00:77::99")}
)

// inEachFirewall runs f on a dual-stack node, with the test as its daemon.
func inEachFirewall(t *testing.T, f func(t *testing.T, n *pluginNode, settings func(edit func(*podnet.Node)) podnet.Node)) {
	t.Parallel()
	for _, name := range []string{"nftables", "iptables-nft", "iptables-legacy"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newPluginNode(t, lab.Dual, nil)
			n.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad preferred_lft 0", secondAddress[lab.V4], secondAddress[lab.V6])
			mode, _, _ := strings.Cut(name, "-")
			if name == "iptables-legacy" {
				n.Sh("iptables-legacy -t nat -N FOREIGN")
			}
			f(t, n, func(edit func(*podnet.Node)) podnet.Node {
				return n.playDaemon(func(node *podnet.Node) { node.Firewall = mode }, edit)
			})
		})
	}
}

func wantRefused(t *testing.T, from *lab.Host, to netip.Addr, port int) {
	t.Helper()
	if reply, err := from.TCP(to, port); err == nil || !strings.Contains(err.Error(), "refused") {
		t.Fatalf("from %s to %s port %d: got %+v, %v; want a refusal", from.Name, to, port, reply, err)
	}
}

func TestHostPorts(t *testing.T) {
	inEachFirewall(t, func(t *testing.T, n *pluginNode, settings func(func(*podnet.Node)) podnet.Node) {
		node := settings(func(*podnet.Node) {})
		l, outside := n.Lab, n.Lab.Outside
		web, neighbour := n.addWith("web", mapped(8080, "")), n.AddPod("neighbour")
		bound := map[lab.Family]*lab.Pod{}
		for f, address := range secondAddress {
			bound[f] = n.addWith("bound"+f.String(), mapped(8081, address.String()))
		}
		primary, only4 := n.addWith("primary", mapped(8081, n.IP(lab.V4).String())), n.addWith("only4", mapped(8082, "0.0.0.0"))
		l.Outside.Serve(8080)
		for _, f := range l.Families() {
			l.Must(answers(outside, n.IP(f), 8080, web, outside.IP(f)))
			l.Must(answers(outside, secondAddress[f], 8080, web, outside.IP(f)))
			l.Must(answers(n.Host, n.IP(f), 8080, web, n.IP(f)))
			l.Must(answers(neighbour.Host, n.IP(f), 8080, web, neighbour.IP(f)))
			l.Must(answers(web.Host, n.IP(f), 8080, web, n.Gateway(f)))
			l.Must(answers(outside, secondAddress[f], 8081, bound[f], outside.IP(f)))
			if reply, err := n.TCP(outside.IP(f), 8080); err != nil || reply.Server != outside.Name {
				t.Errorf("a connection to another host's port 8080 got %+v, %v", reply, err)
			}
		}
		l.Must(answers(outside, n.IP(lab.V4), 8081, primary, netip.Addr{}))
		l.Must(answers(outside, n.IP(lab.V4), 8082, only4, netip.Addr{}))
		wantRefused(t, outside, n.IP(lab.V6), 8081)
		wantRefused(t, outside, n.IP(lab.V6), 8082)
		wantRefused(t, n.Host, localhost, 8080)
		wantRefused(t, n.Host, netip.IPv6Loopback(), 8080)
		if n.Sysctl("net/ipv4/conf/cni0/route_localnet") != "0" {
			t.Error("route_localnet is on")
		}
		wantCNIError(t, n.podWith("local", mapped(9000, "127.0.0.1")).Add(), types.ErrInvalidNetworkConfig, "hostPortLoopback")

		// A clash names the holder and changes nothing. A dead holder is no clash.
		wantCNIError(t, n.podWith("clash", mapped(8080, "")).Add(), types.ErrTryAgainLater, "8080/", "default/web")
		wantCNIError(t, n.podWith("clash", mapped(8080, n.IP(lab.V6).String())).Add(), types.ErrTryAgainLater, "default/web")
		wantCNIError(t, n.podWith("clash", mapped(8081, "::")).Add(), types.ErrTryAgainLater, "default/bound")
		l.Must(errors.Join(web.Check(), answers(outside, n.IP(lab.V4), 8080, web, netip.Addr{})))
		n.repair(node)
		n.wantPackets(node, 0, 4)

		n.crash(web)
		heir := n.addWith("heir", mapped(8080, ""))
		l.Must(answers(outside, n.IP(lab.V6), 8080, heir, netip.Addr{}))
		l.Must(heir.Del())
		wantRefused(t, outside, n.IP(lab.V4), 8080)
		l.Must(answers(outside, n.IP(lab.V4), 8082, only4, netip.Addr{}))
		n.gc()
		n.wantNoPods()
	})
}

func (n *pluginNode) wantPackets(node podnet.Node, loopback, other uint64) {
	n.t.Helper()
	var gotLoopback, gotOther uint64
	n.Must(func() (err error) { gotLoopback, gotOther, err = podnet.HostPortPackets(node); return err })
	if gotLoopback != loopback || gotOther != other {
		n.t.Fatalf("counted %d on loopback and %d on other addresses, want %d and %d", gotLoopback, gotOther, loopback, other)
	}
}

func TestHostPortAddresses(t *testing.T) {
	inEachFirewall(t, func(t *testing.T, n *pluginNode, settings func(func(*podnet.Node)) podnet.Node) {
		l := n.Lab
		node := settings(func(node *podnet.Node) {
			node.HostPortLoopback, node.HostPortCIDRs = true, nil
			for _, a := range node.PrimaryAddresses {
				node.HostPortCIDRs = append(node.HostPortCIDRs, netip.PrefixFrom(a, a.BitLen()))
			}
		})
		web, local := n.addWith("web", mapped(8080, "")), n.addWith("local", mapped(8081, "127.0.0.1"))
		for f, address := range secondAddress {
			l.Must(answers(l.Outside, n.IP(f), 8080, web, netip.Addr{}))
			wantRefused(t, l.Outside, address, 8080)
		}
		l.Must(answers(n.Host, localhost, 8080, web, n.Gateway(lab.V4)))
		l.Must(answers(n.Host, localhost, 8081, local, n.Gateway(lab.V4)))
		wantRefused(t, l.Outside, n.IP(lab.V4), 8081)
		wantRefused(t, n.Host, localhost, 8082)
		n.wantPackets(node, 4, 0)
		l.Must(local.Del())
		n.wantPackets(node, 4, 0)

		// A pod must not reach what the node serves on its loopback.
		web.SetSysctl("net/ipv4/conf/all/route_localnet", "1")
		web.Sh("ip addr flush dev lo; ip route add 127.0.0.0/8 via %s", n.Gateway(lab.V4))
		l.Must(web.Unreachable(localhost))
		n.Sh("nft flush ruleset; if grep -qs mangle /proc/net/ip_tables_names; then iptables-legacy -t mangle -F; fi")
		l.Must(web.Ping(localhost)) // so it is the guard that stops it
		n.repair(node, "hostport")
		l.Must(web.Unreachable(localhost))

		node = settings(func(*podnet.Node) {})
		n.repair(node, "hostport")
		wantRefused(t, n.Host, localhost, 8080)
		l.Must(answers(l.Outside, secondAddress[lab.V4], 8080, web, netip.Addr{}))
		if left := n.Kernel().Matching(`(?i)guard|cni0/route_localnet:1`); len(left) > 0 {
			t.Errorf("left behind:\n%s", left)
		}
	})
}

func TestHostPortsComeBack(t *testing.T) {
	inEachFirewall(t, func(t *testing.T, n *pluginNode, settings func(func(*podnet.Node)) podnet.Node) {
		node := settings(func(*podnet.Node) {})
		l := n.Lab
		web := n.addWith("web", mapped(8080, ""))
		works := func() {
			t.Helper()
			for _, f := range l.Families() {
				l.Must(answers(l.Outside, n.IP(f), 8080, web, l.Outside.IP(f)))
			}
		}
		flush := "nft flush ruleset; if grep -qs nat /proc/net/ip_tables_names; then iptables-legacy -t nat -F; ip6tables-legacy -t nat -F; fi"
		n.Sh("%s", flush)
		wantRefused(t, l.Outside, n.IP(lab.V4), 8080)
		n.repair(node, "hostport")
		works()

		// With the daemon away, the next ADD does it.
		n.Sh("%s", flush)
		second := n.addWith("second", mapped(8081, ""))
		works()

		// Lost records come back from the rules.
		n.truncateState()
		n.repair(node, "lease", "hostport")
		n.Sh("%s", flush)
		n.repair(node, "hostport")
		works()

		// A switch of mode leaves nothing behind.
		was := node.Firewall
		node = settings(func(node *podnet.Node) {
			node.Firewall = map[string]string{"nftables": "iptables", "iptables": "nftables"}[was]
		})
		n.repair(node, "hostport")
		works()
		if left := n.Kernel().Matching(map[string]string{"nftables": "k3snet-hostports", "iptables": "K3SNET-HP"}[was]); len(left) > 0 {
			t.Errorf("left behind:\n%s", left)
		}
		n.crash(second)
		n.repair(node, "lease")
		l.Must(web.Del())
		n.wantNoPods()
	})
}

// A UDP client that never stops keeps its conntrack entry alive.
func TestHostPortTakesOverUDPFlows(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	n.addWith("tracker", mapped(9000, "")) // so that the node tracks connections
	var clients []net.Conn
	for _, f := range n.Lab.Families() {
		conn, err := n.Lab.Outside.Dial("udp", netip.AddrPortFrom(n.IP(f), 5353).String())
		n.Lab.Must(err)
		t.Cleanup(func() { _ = conn.Close() })
		clients = append(clients, conn)
	}
	wantServer := func(name string) {
		t.Helper()
		for _, conn := range clients {
			buf := make([]byte, 200)
			_ = conn.SetDeadline(time.Now().Add(lab.Timeout))
			_, _ = conn.Write([]byte(lab.Marker))
			size, err := conn.Read(buf)
			if !strings.HasPrefix(string(buf[:size]), name) || name == "" && (err == nil || !strings.Contains(err.Error(), "refused")) {
				t.Fatalf("to %s: got %q, %v; want %q", conn.RemoteAddr(), buf[:size], err, name)
			}
		}
	}
	wantServer("")
	first := n.addWith("first", mapped(5353, ""))
	wantServer("first")
	n.Lab.Must(first.Del())
	wantServer("")
	n.addWith("second", mapped(5353, ""))
	wantServer("second")
}

func TestHostPortsByTheThousand(t *testing.T) {
	t.Parallel()
	n := newPluginNode(t, lab.Dual, nil)
	var list []keys
	for port := 10000; port < 14096; port++ {
		list = append(list, keys{"hostPort": port, "containerPort": lab.Port})
	}
	small := n.addWith("small", mapped(8080, ""))
	p := n.addWith("p", keys{"portMappings": list})
	n.Lab.Must(p.Check())
	for _, f := range n.Lab.Families() {
		for _, port := range []int{10000, 14095} {
			_, err := n.Lab.Outside.TCP(n.IP(f), port)
			n.Lab.Must(err)
		}
	}
	n.Lab.Must(errors.Join(p.Del(), small.Check()))
	wantCNIError(t, n.podWith("more", keys{"portMappings": append(list, list[0])}).Add(), types.ErrInvalidNetworkConfig, "limit of 4096")
}

func TestHostPortsOutliveTheRunDirectory(t *testing.T) {
	inEachFirewall(t, func(t *testing.T, n *pluginNode, settings func(func(*podnet.Node)) podnet.Node) {
		node, l := settings(func(*podnet.Node) {}), n.Lab
		web, gone := n.addWith("web", mapped(8080, "")), n.addWith("gone", mapped(8081, ""))
		n.Sh("rm -r /run/k3snet")
		l.Must(gone.Del())
		settings(func(*podnet.Node) {})
		n.repair(node, "hostport")
		wantRefused(t, l.Outside, n.IP(lab.V4), 8081)

		// Only a rebuilt record can bring the port back from this.
		n.Sh("nft flush ruleset; if grep -qs nat /proc/net/ip_tables_names; then iptables-legacy -t nat -F; ip6tables-legacy -t nat -F; fi")
		n.repair(node, "hostport")
		for _, f := range l.Families() {
			l.Must(answers(l.Outside, n.IP(f), 8080, web, l.Outside.IP(f)))
		}
	})
}

func TestHostPortRulesAreKnownByWhatTheyMatch(t *testing.T) {
	inEachFirewall(t, func(t *testing.T, n *pluginNode, settings func(func(*podnet.Node)) podnet.Node) {
		node, l := settings(func(*podnet.Node) {}), n.Lab
		web := n.addWith("web", mapped(8080, ""))
		// Each rule keeps its comment.
		n.Sh("%s", map[string]string{
			"nftables": `nft 'flush chain inet k3snet-hostports prerouting; table inet k3snet-hostports { chain prerouting {
				ip daddr 127.0.0.0/8 return comment "not on 127.0.0.0/8"; ip6 daddr ::1 return comment "not on ::1/128";
				fib daddr type local return comment "to a local address"; }; }'`,
			"iptables": `for f in nft legacy; do iptables-$f-save | sed 's/--dports 8080/--dports 8079/' | iptables-$f-restore; done`,
		}[node.Firewall])
		wantRefused(t, l.Outside, n.IP(lab.V4), 8080)
		n.repair(node, "hostport")
		l.Must(answers(l.Outside, n.IP(lab.V4), 8080, web, l.Outside.IP(lab.V4)))
	})
}
