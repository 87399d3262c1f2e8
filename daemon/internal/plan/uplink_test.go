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
	host := Host{
		Links: []Link{
			{Index: 2, Name: "nat0", MTU: 1500, Addresses: []netip.Prefix{prefix("10.0.2.15/24")}},
			{Index: 3, Name: "eth1", MTU: 9000, Addresses: []netip.Prefix{prefix("192.0.2.1/24"), prefix("192.0.2.2/24"), prefix("fd00::1/64"), prefix("fd00::2/64")}},
			{Index: 4, Name: "bare", MTU: 1500},
		},
		Routes:    []HostRoute{{Dst: prefix("0.0.0.0/0"), Gateway: addr("10.0.2.2"), Link: 2}},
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
		u, err := selectUplink(host, c.cfg, &Node{Internal: c.internal, Own: &c.own}, c.previous)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(u.Link().Name, " ", u.Local.List())
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}
}
