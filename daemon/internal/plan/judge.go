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
func (v *viewpoint) checkRanges(ranges []netip.Prefix) error {
	for i, r := range ranges {
		f := inet.FamilyOf(r.Addr())
		// A family that no cluster CIDR mentions is not bounded.
		bounds := v.cfg.ClusterCIDRs
		bounded := inet.First(bounds, f).IsValid()
		switch {
		case !r.Addr().IsGlobalUnicast() || r.Addr().Is4In6() || r.Addr().Is4() && r.Addr().As4()[0] == 0:
			return fmt.Errorf("podCIDR %s is not a unicast network", r)
		case r.Bits() < shortestPodCIDR[f]:
			return fmt.Errorf("podCIDR %s is larger than a /%d", r, shortestPodCIDR[f])
		case r.Addr().BitLen()-r.Bits() < 2:
			return fmt.Errorf("podCIDR %s has no room for a pod", r)
		case inet.First(ranges[:i], f).IsValid():
			return fmt.Errorf("podCIDR %s is the second of its IP family", r)
		case r.Contains(v.apiServer):
			return fmt.Errorf("podCIDR %s covers the API server's address", r)
		case bounded && !inet.Covers(bounds, r):
			return fmt.Errorf("podCIDR %s is outside the cluster CIDRs %v", r, bounds)
		case !bounded && v.cfg.Backend == config.BackendWireGuard:
			return fmt.Errorf("podCIDR %s has no cluster CIDR of its IP family, which WireGuard needs; add one to --cluster-cidr", r)
		}
		if i := slices.IndexFunc(v.uplink.Networks, r.Overlaps); i >= 0 {
			return fmt.Errorf("podCIDR %s overlaps this node's own network %s", r, v.uplink.Networks[i])
		}
	}
	return nil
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

// judge takes from each draft what a better claim has. drafts must include all
// that any of them collides with. They are visited by seniority, so that a
// newcomer with a bad claim costs only itself.
func (v *viewpoint) judge(drafts []*Peer) {
	slices.SortFunc(drafts, func(a, b *Peer) int { return seniority(a.Node, b.Node) })
	// Running pods keep their range even if the claim to it is lost.
	self, standing := &Node{Name: v.name}, newClaims()
	standing.add(self, spaceClaims(v.podCIDRs, v.addresses))
	for _, peer := range drafts {
		if peer.Ranges == nil && peer.Addresses == nil {
			continue
		}
		n := peer.Node
		claimed := spaceClaims(peer.Ranges, outside(peer.Ranges, slices.Concat(n.Internal, n.External)))
		rival, err := standing.rival(claimed, self)
		if err == nil {
			standing.add(n, claimed)
			continue
		}
		overlapsOurs := slices.ContainsFunc(peer.Ranges, func(r netip.Prefix) bool { return slices.ContainsFunc(v.podCIDRs, r.Overlaps) })
		*peer = Peer{Node: n, Problem: err, contests: rival == self && overlapsOurs}
	}

	// Published addresses come after all podCIDRs: an annotation evicts nobody.
	holders := map[identity]holder{}
	for _, peer := range drafts {
		if _, err := standing.rival(spaceClaims(nil, peer.Addresses), self); err != nil {
			*peer = Peer{Node: peer.Node, Ranges: peer.Ranges, Problem: err}
		}
		judgeIdentities(peer, holders)
	}
}

// rival returns the Node that the first colliding claim collides with. It is self
// only if no other is in that claim's way.
func (cs *claims) rival(claimed []claim, self *Node) (rival *Node, _ error) {
	for _, c := range claimed {
		for rival = range cs.colliding(c) {
			if rival != self {
				break
			}
		}
		switch {
		case rival == nil:
		case c.isRange():
			return rival, fmt.Errorf("podCIDR %s overlaps the podCIDR or an address of node %s", c.prefix, rival.Name)
		default:
			return rival, fmt.Errorf("address %s lies in the podCIDR of node %s", c.prefix.Addr(), rival.Name)
		}
	}
	return nil, nil
}

// holder is a peer that has an identity, and where it has it.
type holder struct {
	peer     *Peer
	endpoint netip.Addr
}

// judgeIdentities drops the hops that would take over another's tunnel entry, and
// notes a shared address, which may be a mistake of either node.
func judgeIdentities(peer *Peer, holders map[identity]holder) {
	peer.Hops = slices.DeleteFunc(peer.Hops, func(h Hop) bool {
		id, ok := h.onTunnel()
		if !ok {
			return false
		}
		first, taken := holders[id]
		if !taken {
			holders[id] = holder{peer, h.Endpoint}
			return false
		}
		if first.endpoint != h.Endpoint {
			peer.Problem = fmt.Errorf("it has the tunnel MAC or WireGuard key of node %s", first.peer.Node.Name)
		}
		return first.endpoint != h.Endpoint
	})
	for _, h := range peer.Hops {
		id, ok := h.onUnderlay()
		if !ok {
			continue
		}
		if other := holders[id].peer; other != nil && other != peer {
			peer.Duplicate, other.Duplicate = other.Node.Name, peer.Node.Name
		}
		holders[id] = holder{peer: peer}
	}
}
