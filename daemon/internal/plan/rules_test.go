package plan

import (
	"net/netip"
	"slices"
	"testing"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
)

func TestNamedUplinkConfinesVXLANUnlessTheHostMeansOtherwise(t *testing.T) {
	via := func(dst string) []HostRoute { return []HostRoute{{Dst: netip.MustParsePrefix(dst), Link: 9}} }
	for name, c := range map[string]struct {
		change   func(*Facts)
		confined bool
	}{
		"its route is lost":        {func(f *Facts) { f.Host.ToNodes = via("0.0.0.0/0") }, true},
		"a route to another site":  {func(f *Facts) { f.Host.ToNodes = via("192.168.9.0/24") }, false},
		"a public address":         {func(f *Facts) { f.Config.Node.PublicIP = netip.MustParseAddr("198.51.100.1") }, false},
		"a VPN beside other links": {func(f *Facts) { f.Host.ToNodes, f.Host.Links[0].Ethernet = via("192.168.9.0/24"), false }, true},
	} {
		f := node(1, "vxlan", "192.168.1.1/24")
		f.Config.Node.Interfaces, f.Host.Links[0].Ethernet = []string{"eth0"}, true
		c.change(&f)
		rules := slices.Concat(mustMake(t, f).Rules.Chains[:]...)
		if got := slices.ContainsFunc(rules, func(r ruleset.Rule) bool { return r.Counter == ruleset.DropCleartext }); got != c.confined {
			t.Errorf("%s: confined: %t", name, got)
		}
	}
}

func TestVPNsOwnTableMakesNoPeerDirect(t *testing.T) {
	for byRule, want := range map[bool]Path{true: VXLAN, false: Direct} {
		link := func(i int, own, other string) Facts {
			f := node(i, "vxlan+direct", own)
			f.Host.ToNodes = []HostRoute{{Dst: netip.MustParsePrefix(other), Link: 2, ByRule: byRule}}
			return f
		}
		n := mustMake(t, link(1, "100.64.0.1/32", "100.64.0.2/32"), published(t, link(2, "100.64.0.2/32", "100.64.0.1/32")))
		if got := n.Peers[0].Hops[0].Path; got != want {
			t.Errorf("by a rule: %t; path %s", byRule, got)
		}
	}
}

func TestRouteSourceCountsOnlyIfItsLinkLacksIt(t *testing.T) {
	link := Link{Index: 2, Name: "eth0", Addresses: []netip.Prefix{
		netip.MustParsePrefix("192.168.1.1/24"), netip.MustParsePrefix("192.168.1.100/32"),
	}}
	for source, want := range map[string]int{"192.168.1.1": 0, "192.168.1.100": 0, "203.0.113.1": 1} {
		h := Host{Links: []Link{link}, ToOutside: []HostRoute{{Link: link.Index, Source: netip.MustParseAddr(source)}}}
		if got := h.exits(inet.IPv4); len(got) != want {
			t.Errorf("with the source %s the exits are %v, want %d", source, got, want)
		}
	}
}
