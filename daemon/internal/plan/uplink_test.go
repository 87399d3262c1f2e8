package plan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

func TestSelectUplink(t *testing.T) {
	addr, prefix := netip.MustParseAddr, netip.MustParsePrefix
	host := &Host{
		Links: []Link{
			{Index: 2, Name: "nat0", MTU: 1500, Addresses: []netip.Prefix{prefix("10.0.2.15/24")}},
			{Index: 3, Name: "eth1", MTU: 9000, Addresses: []netip.Prefix{prefix("192.0.2.1/24"), prefix("192.0.2.2/24"), prefix("fd00::1/64"), prefix("fd00::2/64")}},
			{Index: 4, Name: "bare", MTU: 1500},
		},
		Defaults:  []HostRoute{{Dst: prefix("0.0.0.0/0"), Gateway: addr("10.0.2.2"), Link: 2}},
		ReachLink: 3, ReachSource: addr("192.0.2.2"),
	}
	second := []netip.Addr{addr("192.0.2.2")}
	for _, c := range []struct {
		name     string
		cfg      config.Node
		internal []netip.Addr
		own      Own
		previous string
		want     string
	}{
		{name: "default route", want: "nat0 [10.0.2.15]"},
		{name: "InternalIP before it", internal: second, want: "eth1 [192.0.2.2 fd00::1]"},
		{name: "stale InternalIP", internal: []netip.Addr{addr("192.0.2.9")}, previous: "eth1", want: "eth1 [192.0.2.1 fd00::1]"},
		{name: "selector before it", cfg: config.Node{Interfaces: []string{"nat0"}}, internal: second, want: "nat0 [10.0.2.15]"},
		{name: "name prefers InternalIP", cfg: config.Node{Interfaces: []string{"eth1"}}, internal: second, want: "eth1 [192.0.2.2 fd00::1]"},
		{name: "first that works", cfg: config.Node{Interfaces: []string{"none", "bare", "fd00::2", "nat0"}}, want: "eth1 [192.0.2.1 fd00::2]"},
		{name: "names before patterns", cfg: config.Node{Interfaces: []string{"eth1"}, InterfaceRegexps: []string{"nat"}}, want: "eth1 [192.0.2.1 fd00::1]"},
		{name: "addresses before names", cfg: config.Node{InterfaceRegexps: []string{"x", `nat|\.2$`}}, want: "eth1 [192.0.2.2 fd00::1]"},
		{name: "pattern on a name", cfg: config.Node{InterfaceRegexps: []string{"^eth"}}, want: "eth1 [192.0.2.1 fd00::1]"},
		{name: "can reach", cfg: config.Node{InterfaceCanReach: addr("192.0.2.50")}, want: "eth1 [192.0.2.2 fd00::1]"},
		{name: "public address", cfg: config.Node{PublicIP: addr("192.0.2.2"), PublicIPv6: addr("fd00::2")}, want: "eth1 [192.0.2.2 fd00::2]"},
		{name: "annotation beats it", cfg: config.Node{PublicIP: addr("192.0.2.2")}, own: Own{Public: inet.PairOf(addr("10.0.2.15"))}, want: "nat0 [10.0.2.15]"},
		{name: "NAT with a selector", cfg: config.Node{PublicIP: addr("203.0.113.1"), Interfaces: []string{"nat0"}}, want: "nat0 [10.0.2.15]"},
		{name: "NAT without", cfg: config.Node{PublicIP: addr("203.0.113.1")}, want: "also name the interface with --iface"},
		{name: "no fallback", cfg: config.Node{Interfaces: []string{"eht1"}}, want: "matches --iface eht1 (there are nat0 10.0.2.15, eth1 192.0.2.1)"},
	} {
		found, err := findUplinks(host, c.cfg, &Node{Internal: c.internal, Own: &c.own}, c.previous)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(found[0].Link().Name, " ", found[0].Local.List())
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}
}

func TestCandidateThatSuitsTheCluster(t *testing.T) {
	const v4, v6 = "192.168.1.%d/24", "fd00:7::%d/64"
	for _, c := range []struct {
		name  string
		first string // eth1's only address; eth0 has both families
		peers [][]string
		inUse bool
		want  string
	}{
		{name: "alone", first: "fd00:8::1/64", want: "eth0"},
		{name: "peers lack its family", first: "fd00:8::1/64", peers: [][]string{{v4}}, want: "eth0"},
		{name: "peers lack it, though it is in use", first: "fd00:8::1/64", peers: [][]string{{v4}}, inUse: true, want: "eth0"},
		{name: "peers have more", first: "192.168.8.1/24", peers: [][]string{{v4, v6}}, want: "eth0"},
		{name: "peers have more, but it works", first: "192.168.8.1/24", peers: [][]string{{v4, v6}}, inUse: true, want: "eth1"},
		{name: "peers have as much", first: "192.168.8.1/24", peers: [][]string{{v4}}, want: "eth1"},
		{name: "one odd peer", first: "192.168.8.1/24", peers: [][]string{{v4}, {v4}, {v6}}, want: "eth1"},
	} {
		in := node(1, "vxlan", fmt.Sprintf(v4, 1), fmt.Sprintf(v6, 1))
		in.Host.Links = append(in.Host.Links, Link{Index: 3, Name: "eth1", MTU: 1500, Addresses: prefixes(c.first)})
		in.Config.Node.Interfaces = []string{"eth1", "eth0"}
		if c.inUse {
			self(in).Offer = &Offer{Local: inet.PairOf(prefixes(c.first)[0].Addr())}
		}
		var peers []*Node
		for i, forms := range c.peers {
			var addrs []string
			for _, form := range forms {
				addrs = append(addrs, fmt.Sprintf(form, 2+i))
			}
			peers = append(peers, published(t, node(2+i, "vxlan", addrs...)))
		}
		if got := mustMake(t, in, peers...).Uplink.Link().Name; got != c.want {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}
}

func TestOnlyARangeThatHoldsSomethingIsRefused(t *testing.T) {
	for _, c := range []struct{ address, gateway, want string }{
		{"10.0.0.1/8", "10.0.0.254", ""},
		{"10.42.1.7/8", "10.0.0.254", "10.42.1.0/24 overlaps the node's own network 10.0.0.0/8, and holds 10.42.1.7"},
		{"10.0.0.1/8", "10.42.1.254", "10.42.1.0/24 overlaps the node's own network 10.0.0.0/8, and holds 10.42.1.254"},
		{"192.168.1.1/32", "10.42.1.254", "and holds its gateway 10.42.1.254"},
		{"10.0.0.1/8", "10.42.2.254", "podCIDR 10.42.2.0/24 overlaps this node's own network 10.0.0.0/8, and holds 10.42.2.254"},
	} {
		in, other := node(1, "vxlan", c.address), node(2, "vxlan", "192.168.1.2/24")
		in.Config.ClusterCIDRs = nil
		in.Host.Defaults = []HostRoute{{Dst: prefixes("0.0.0.0/0")[0], Gateway: netip.MustParseAddr(c.gateway), Link: 2}}
		p := Make(among(in, published(t, other)))
		err := p.Fatal
		if err == nil {
			err = p.Network.Peers[0].Problem
		}
		if (err == nil) != (c.want == "") || !strings.Contains(fmt.Sprint(err), c.want) || err == nil && p.Network.Overlap == nil {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestDirectRoutingTunnelsToANeighbourBehindARouter(t *testing.T) {
	in, peer := node(1, "vxlan+direct", "192.168.1.1/24"), published(t, node(2, "vxlan+direct", "192.168.1.2/24"))
	in.Host.ToNodes = []HostRoute{{Dst: prefixes("192.168.1.2/32")[0], Gateway: netip.MustParseAddr("192.168.1.254"), Link: 2}}
	if got := mustMake(t, in, peer).Peers[0].Hops[0].Path; got != VXLAN {
		t.Errorf("the path is %s", got)
	}
}

func TestIPv6PodsTakeIPv4WhereIPv6HasNoRoom(t *testing.T) {
	for mtu, want := range map[int]string{1349: "192.168.1.2", 1350: "fd00:7::2"} {
		var pair [2]Facts
		for i := range pair {
			pair[i] = node(1+i, "vxlan", fmt.Sprintf("192.168.1.%d/24", 1+i), fmt.Sprintf("fd00:7::%d/64", 1+i))
			pair[i].Host.Links[0].MTU, self(pair[i]).PodCIDRs = mtu, self(pair[i]).PodCIDRs[1:]
		}
		if h := mustMake(t, pair[0], published(t, pair[1])).Peers[0].Hops[0]; h.Endpoint.String() != want || h.MTU < 1280 {
			t.Errorf("MTU %d: %+v, want %s", mtu, h, want)
		}
	}
}
