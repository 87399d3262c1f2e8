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
			return fmt.Errorf("podCIDR %s has no cluster CIDR of its IP family, which WireGuard needs; add one to clusterCIDRs", r)
		}
		if harm := v.uplink.harm(r); harm != "" {
			return fmt.Errorf("podCIDR %s overlaps this node's own network%s", r, harm)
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

// judge takes from each draft what a better claim has. all has their claims, and
// drafts must include all that any of them collides with. They are visited by
// seniority, so that a newcomer with a bad claim costs only itself.
func (v *viewpoint) judge(drafts []*Peer, all *claims) {
	slices.SortFunc(drafts, func(a, b *Peer) int { return seniority(a.Node, b.Node) })
	c := court{v, all, make(map[*Node]bool, len(drafts))}
	for _, peer := range drafts {
		n := peer.Node
		contests, err := c.tryRanges(peer.Ranges)
		for _, a := range peer.Addresses {
			if err == nil && n.reports(a) {
				err = c.tryAddress(a)
			}
		}
		if err != nil {
			*peer = Peer{Node: n, Problem: err, contests: contests}
		}
		c.stands[n] = err == nil
	}

	// Published addresses come after all podCIDRs: an annotation evicts nobody.
	holders := make(map[identity]holder, 2*len(drafts))
	for _, peer := range drafts {
		for _, a := range peer.Addresses {
			if peer.Node.reports(a) {
				continue
			}
			if err := c.tryAddress(a); err != nil {
				*peer = Peer{Node: peer.Node, Ranges: peer.Ranges, Problem: err}
				break
			}
		}
		judgeIdentities(peer, holders)
	}
}

// reports tells an address in the Node's status from one that is only in an annotation.
func (n *Node) reports(a netip.Addr) bool {
	return slices.Contains(n.Internal, a) || slices.Contains(n.External, a)
}

// court tries claims against those that stand. This node's always do: running
// pods keep their range even if the claim to it is lost.
type court struct {
	*viewpoint
	all    *claims
	stands map[*Node]bool
}

func (c court) rival(p netip.Prefix) (name string, found bool) {
	for other := range c.all.overlapping(p) {
		if c.stands[other.node] && (!other.prefix.IsSingleIP() || other.node.reports(other.prefix.Addr())) {
			return other.node.Name, true
		}
	}
	ours := slices.ContainsFunc(c.podCIDRs, p.Overlaps) || !p.IsSingleIP() && slices.ContainsFunc(c.addresses, p.Contains)
	return c.name, ours
}

// tryRanges also reports whether they lose to this node's podCIDRs, and to nothing before.
func (c court) tryRanges(ranges []netip.Prefix) (contests bool, _ error) {
	for _, r := range ranges {
		if name, found := c.rival(r); found {
			overlapsOurs := slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return slices.ContainsFunc(c.podCIDRs, r.Overlaps) })
			return name == c.name && overlapsOurs, fmt.Errorf("podCIDR %s overlaps the podCIDR or an address of node %s", r, name)
		}
	}
	return false, nil
}

func (c court) tryAddress(a netip.Addr) error {
	if name, found := c.rival(inet.Single(a)); found {
		return fmt.Errorf("address %s lies in the podCIDR of node %s", a, name)
	}
	return nil
}

// holder is a peer that has an identity, and where it has it.
type holder struct {
	peer     *Peer
	endpoint netip.Addr
}

// judgeIdentities drops the hops that would take over another's tunnel entry, and
// notes a shared address, which may be a mistake of either node.
func judgeIdentities(peer *Peer, holders map[identity]holder) {
	usurps := func(h Hop) bool {
		id := h.onTunnel()
		if id == 0 {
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
	}
	peer.Hops, peer.Trials = slices.DeleteFunc(peer.Hops, usurps), slices.DeleteFunc(peer.Trials, usurps)
	for _, h := range peer.Hops {
		id := h.onUnderlay()
		if id == 0 {
			continue
		}
		if other := holders[id].peer; other != nil && other != peer {
			peer.Duplicate, other.Duplicate = other.Node.Name, peer.Node.Name
		}
		holders[id] = holder{peer: peer}
	}
}
