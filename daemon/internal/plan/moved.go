package plan

import (
	"net/netip"
	"reflect"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// maxMoved bounds the routes that are held against each Node. Beyond it, planning all anew is quicker.
const maxMoved = 64

// unmoved returns the Nodes that are planned from another viewpoint as they are from
// the table's. It fails unless the two differ only in a few routes to Nodes, as they do
// at each join on a host with a route for each peer, and in handshakes.
func (t *peerTable) unmoved(from viewpoint) (_ []*Node, ok bool) {
	if t.from.uplink == nil || !reflect.DeepEqual(t.from.withoutWays(), from.withoutWays()) {
		return nil, false
	}
	sides := map[way]uint8{}
	for side, u := range []*Uplink{t.from.uplink, from.uplink} {
		u.eachWay(func(w way) { sides[w] |= 1 << side })
	}
	var moved []netip.Prefix
	for w, in := range sides {
		if in != 0b11 {
			moved = append(moved, w.dst)
		}
	}
	overlaps := func(p netip.Prefix) bool { return slices.ContainsFunc(moved, p.Overlaps) }
	if len(moved) > maxMoved || slices.ContainsFunc(from.cfg.ClusterCIDRs, overlaps) {
		return nil, false
	}
	holds := func(a netip.Addr) bool { return inet.Contains(moved, a) }
	return slices.DeleteFunc(slices.Clone(t.nodes), func(n *Node) bool {
		byAddress := n.Offer != nil && (slices.ContainsFunc(n.Offer.Local[:], holds) || slices.ContainsFunc(n.Offer.Public[:], holds))
		byKey := n.Offer != nil && t.from.shaken[n.Offer.WireGuardKey] != from.shaken[n.Offer.WireGuardKey]
		return byAddress || byKey || slices.ContainsFunc(n.Ranges(), overlaps)
	}), true
}

// way is one thing that the routes to Nodes tell of some addresses.
type way struct {
	dst  netip.Prefix
	kind string
	mtu  int
}

func (u *Uplink) eachWay(yield func(way)) {
	for _, p := range u.OnLink {
		yield(way{dst: p, kind: "on link"})
	}
	for _, p := range u.routed {
		yield(way{dst: p, kind: "routed"})
	}
	for _, a := range u.vital {
		yield(way{dst: inet.Single(a), kind: "vital"})
	}
	for a := range u.unrouted {
		yield(way{dst: inet.Single(a), kind: "unrouted"})
	}
	for _, e := range u.egress {
		yield(way{dst: e.dst, kind: "egress", mtu: e.mtu})
	}
}

// withoutWays leaves out all that eachWay yields, and the handshakes.
func (v viewpoint) withoutWays() viewpoint {
	u := *v.uplink
	u.OnLink, u.routed, u.vital, u.unrouted, u.egress = nil, nil, nil, nil, nil
	v.uplink, v.shaken = &u, nil
	return v
}
