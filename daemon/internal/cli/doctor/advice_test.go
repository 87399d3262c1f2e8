package doctor

import (
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/daemon/internal/status"
)

func TestFirewallAdviceCanBeRunAsWritten(t *testing.T) {
	link, pod := &rulewalk.Link{}, netip.MustParseAddr("10.42.1.0")
	forwarded, incoming := rulewalk.Packet{In: link, Out: link, Dst: pod}, rulewalk.Packet{In: link, Dst: pod}
	firewalld := rulewalk.Drop{Tool: "nft", Table: "inet firewalld", Base: "filter_FORWARD", Chain: "filter_FORWARD", Rule: 5}
	policy := rulewalk.Drop{Tool: "nft", Table: "ip filter", Base: "INPUT", Chain: "INPUT"}
	for _, c := range []struct {
		blockage
		chains, cluster, peer, want string
	}{
		{blockage{Drop: firewalld, packet: forwarded}, "", "", "10.42.6.0/24", "--add-source=10.42.0.0/21, then"},
		{blockage{Drop: firewalld, packet: forwarded}, "", "10.42.0.0/16", "10.42.6.0/24", "--add-source=10.42.0.0/16, then"},
		{blockage{Drop: firewalld, packet: forwarded}, "", "", "172.16.0.0/24", "--add-source=10.42.1.0/24, then"},
		{blockage{Drop: policy, packet: incoming, port: 8472}, "ufw-user-input", "", "10.42.2.0/24", "ufw allow 8472/udp"},
		{blockage{Drop: policy, packet: incoming}, "ufw-user-input", "", "10.42.2.0/24", "ufw allow from 10.42.0.0/22;"},
		{blockage{Drop: policy, packet: incoming}, "", "", "10.42.2.0/24", "(see: iptables-nft -t filter -S INPUT)"},
	} {
		f := &facts{names: &c.chains, status: &status.Status{
			Node:  status.Self{PodCIDRs: []netip.Prefix{netip.PrefixFrom(pod, 24)}},
			Peers: []status.Peer{{Routes: []status.Route{{PodCIDR: netip.MustParsePrefix(c.peer)}}}},
		}}
		if c.cluster != "" {
			f.cfg.ClusterCIDRs = []netip.Prefix{netip.MustParsePrefix("fd00:42::/56"), netip.MustParsePrefix(c.cluster)}
		}
		if got := f.firewallFix(c.blockage); !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestStatusOfADualStackNode(t *testing.T) {
	route := func(cidr, path, endpoint, state string) status.Route {
		return status.Route{PodCIDR: netip.MustParsePrefix(cidr), Path: path, Endpoint: netip.MustParseAddr(endpoint), State: state}
	}
	var out strings.Builder
	err := PrintStatus(&out, &status.Status{
		Addresses: []status.Range{{PodCIDR: netip.MustParsePrefix("fd00:42:1::/64"), Used: 2, Free: 1<<64 - 5}},
		Peers: []status.Peer{
			{Name: "n2", State: "blocked", Reason: "its tunnel is silent", Routes: []status.Route{
				route("10.42.2.0/24", "vxlan", "192.0.2.2", "ok"), route("fd00:42:2::/64", "vxlan", "2001:db8::2", "blocked"),
			}},
			{Name: "n3", State: "ok", Reason: "on VXLAN: another link", Routes: []status.Route{
				route("10.42.3.0/24", "direct", "192.0.2.3", "ok"), route("fd00:42:3::/64", "vxlan", "2001:db8::3", "ok"),
			}},
			{Name: "n4", State: "ok", Reason: "on VXLAN: 2001:db8::4 is far", Routes: []status.Route{
				route("10.42.4.0/24", "vxlan", "192.0.2.4", "ok"), route("fd00:42:4::/64", "vxlan", "2001:db8::4", "ok"),
			}},
		},
	})
	for _, want := range []string{
		`2 used, billions free`, `::2 +blocked +its tunnel`, `::3 +ok +on VXLAN`, `::4 +ok +on VXLAN`, `0\.2\.2 +ok +-\n`,
	} {
		if err != nil || !regexp.MustCompile(want).MatchString(out.String()) {
			t.Errorf("no %q in (%v):\n%s", want, err, &out)
		}
	}
}
