package speed

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"k3snet.io/k3snet/daemon/internal/dataplane/speed/fastpath"
	"k3snet.io/k3snet/daemon/internal/plan"
)

func peer(i int, path plan.Path) *plan.Peer {
	cidr := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 0}), 24)
	return &plan.Peer{Node: &plan.Node{Name: fmt.Sprintf("n%04d", i)}, Hops: []plan.Hop{{CIDR: cidr, Path: path}}}
}

func TestOnlyChangedPeersAreWritten(t *testing.T) {
	before := &plan.Network{}
	for i := range 5000 {
		before.Peers = append(before.Peers, peer(i, plan.VXLAN))
	}
	after := &plan.Network{Peers: append(slices.Clone(before.Peers), peer(5000, plan.Direct))}
	after.Peers[1], after.Peers[2] = peer(1, plan.VXLAN), peer(2, plan.WireGuard)

	var added, removed []fastpath.Peer
	allocations := testing.AllocsPerRun(1, func() { added, removed = peerChanges(before, after) })
	if want := []fastpath.Peer{{PodCIDR: netip.MustParsePrefix("10.19.136.0/24"), Direct: true}}; !slices.Equal(added, want) {
		t.Errorf("added %v, want %v", added, want)
	}
	if want := []fastpath.Peer{{PodCIDR: netip.MustParsePrefix("10.0.2.0/24")}}; !slices.Equal(removed, want) {
		t.Errorf("removed %v, want %v", removed, want)
	}
	if allocations > 50 {
		t.Errorf("that took %v allocations", allocations)
	}
}
