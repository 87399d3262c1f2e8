package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Anything larger than these is a slip of the hand, not one node's pods.
var shortestPodCIDR = [2]int{8, 32}

// checkRanges finds what is wrong with a node's podCIDRs whatever the other
// Nodes claim.
func checkRanges(in Input, ranges []netip.Prefix) string {
	for i, r := range ranges {
		f := inet.FamilyOf(r.Addr())
		switch {
		case !r.Addr().IsGlobalUnicast() || r.Addr().Is4In6() || r.Addr().Is4() && r.Addr().As4()[0] == 0:
			return fmt.Sprintf("podCIDR %s is not a unicast network", r)
		case r.Bits() < shortestPodCIDR[f]:
			return fmt.Sprintf("podCIDR %s is larger than a /%d", r, shortestPodCIDR[f])
		case r.Addr().BitLen()-r.Bits() < 2:
			return fmt.Sprintf("podCIDR %s has no room for a pod", r)
		case rangeOf(ranges[:i], f).IsValid():
			return fmt.Sprintf("podCIDR %s is the second of its IP family", r)
		case r.Contains(in.APIServer):
			return fmt.Sprintf("podCIDR %s covers the API server's address", r)
		}
		// A family that no cluster CIDR mentions is not bounded.
		bounds := in.Config.ClusterCIDRs
		if rangeOf(bounds, f).IsValid() && !slices.ContainsFunc(bounds, func(c netip.Prefix) bool { return c.Bits() <= r.Bits() && c.Contains(r.Addr()) }) {
			return fmt.Sprintf("podCIDR %s is outside the cluster CIDRs %v", r, bounds)
		}
		if in.Config.Backend == config.BackendWireGuard && !rangeOf(bounds, f).IsValid() {
			return fmt.Sprintf("podCIDR %s has no cluster CIDR of its IP family, which WireGuard needs; add one to --cluster-cidr", r)
		}
		for _, network := range in.Uplink.Networks {
			if r.Overlaps(network) {
				return fmt.Sprintf("podCIDR %s overlaps this node's own network %s", r, network)
			}
		}
	}
	return ""
}

// seniority orders the claims of two Nodes: the first stands.
func seniority(a, b *Node) int {
	last := func(b bool) int {
		if b {
			return 1
		}
		return 0
	}
	size := func(n *Node) int {
		if r := n.Ranges(); len(r) > 0 {
			return r[0].Addr().BitLen() - r[0].Bits()
		}
		return 0
	}
	if c := cmp.Or(
		last(len(a.PodCIDRs) == 0)-last(len(b.PodCIDRs) == 0),
		last(a.Deleting)-last(b.Deleting),
		cmp.Compare(a.Created, b.Created),
		cmp.Compare(a.Arrival, b.Arrival),
	); c != 0 {
		return c
	}
	// A daemon that has lost its claim publishes nothing, so one that has
	// published was not contradicted when it started.
	silent := func(n *Node) bool { return n.Offer == nil || n.Offer.Flannel }
	return cmp.Or(last(silent(a))-last(silent(b)), size(a)-size(b), cmp.Compare(a.Name, b.Name))
}

// claims finds overlaps in time linear in the number of Nodes. Two prefixes
// overlap only if one holds the other, and a cluster has few prefix lengths.
type claims struct {
	lengths [2][]int
	// ranges has each podCIDR that stands. within has, at each of lengths, the
	// prefix around each podCIDR and node address that stands.
	ranges map[netip.Prefix]*Node
	within map[netip.Prefix]*Node
}

func newClaims(own []netip.Prefix, nodes []*Node) *claims {
	c := &claims{ranges: make(map[netip.Prefix]*Node, len(nodes)), within: make(map[netip.Prefix]*Node, len(nodes))}
	note := func(ranges []netip.Prefix) {
		for _, r := range ranges {
			if f := inet.FamilyOf(r.Addr()); !slices.Contains(c.lengths[f], r.Bits()) {
				c.lengths[f] = append(c.lengths[f], r.Bits())
			}
		}
	}
	note(own)
	for _, n := range nodes {
		note(n.Ranges())
	}
	return c
}

func (c *claims) around(a netip.Addr, bits int, each func(netip.Prefix)) {
	for _, length := range c.lengths[inet.FamilyOf(a)] {
		if length <= bits {
			p, _ := a.Prefix(length)
			each(p)
		}
	}
}

// holder returns the node whose podCIDR holds the prefix a/bits.
func (c *claims) holder(a netip.Addr, bits int) (n *Node) {
	c.around(a, bits, func(p netip.Prefix) { n = cmp.Or(n, c.ranges[p]) })
	return n
}

// conflict returns a standing claim that these would collide with.
func (c *claims) conflict(ranges []netip.Prefix, addrs []netip.Addr) (*Node, string) {
	for _, r := range ranges {
		if n := cmp.Or(c.holder(r.Addr(), r.Bits()), c.within[r]); n != nil {
			return n, fmt.Sprintf("podCIDR %s overlaps the podCIDR or an address of node %s", r, n.Name)
		}
	}
	for _, a := range addrs {
		if n := c.holder(a, a.BitLen()); n != nil {
			return n, fmt.Sprintf("address %s lies in the podCIDR of node %s", a, n.Name)
		}
	}
	return nil, ""
}

func (c *claims) add(n *Node, ranges []netip.Prefix, addrs []netip.Addr) {
	mark := func(p netip.Prefix) { c.within[p] = n }
	for _, r := range ranges {
		c.ranges[r] = n
		c.around(r.Addr(), r.Bits(), mark)
	}
	for _, a := range addrs {
		c.around(a, a.BitLen(), mark)
	}
}
