package firewall

import (
	"fmt"
	"net/netip"
	"testing"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
)

func TestSetsFollowThePeers(t *testing.T) {
	peer := func(name, cidr, address string) *plan.Peer {
		return &plan.Peer{
			Node: &plan.Node{Name: name}, Ranges: []netip.Prefix{netip.MustParsePrefix(cidr)}, Addresses: []netip.Addr{netip.MustParseAddr(address)},
		}
	}
	a, b := peer("a", "10.0.1.0/24", "192.0.2.1"), peer("b", "10.0.2.0/24", "192.0.2.1")
	m := members{}
	var last *plan.Network
	for _, step := range []struct {
		peers []*plan.Peer
		want  string
	}{
		{[]*plan.Peer{a}, "{[10.0.1.0/24] []} {[192.0.2.1/32] []}"},
		// An address that two share stays until both have gone.
		{[]*plan.Peer{a, b}, "{[10.0.2.0/24] []} {[] []}"},
		{[]*plan.Peer{b}, "{[] [10.0.1.0/24]} {[] []}"},
		// A range that passes to another node never leaves the set.
		{[]*plan.Peer{peer("c", "10.0.2.0/24", "192.0.2.3")}, "{[] []} {[192.0.2.3/32] [192.0.2.1/32]}"},
	} {
		n := &plan.Network{Peers: step.peers, Rules: &ruleset.Ruleset{}}
		changes := m.follow(last, n)
		pods, nodes := changes[setID{ruleset.Pods, inet.IPv4}], changes[setID{ruleset.Nodes, inet.IPv4}]
		if got := fmt.Sprintf("{%v %v} {%v %v}", pods.added, pods.removed, nodes.added, nodes.removed); got != step.want {
			t.Errorf("got %s, want %s", got, step.want)
		}
		last = n
	}
}
