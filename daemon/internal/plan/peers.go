package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

type planner struct {
	Input
	plan *Plan
	// vxlanNames are by underlay family.
	vxlanNames [2]string
	// endpoints tells who is behind each tunnel MAC and WireGuard key.
	endpoints map[identity]owner
	// external is set if some pods are reached by the network's own routes.
	external bool
	// separateIPv6 is set if a flannel peer needs the second WireGuard device.
	separateIPv6 bool
}

type identity struct {
	tunnel string
	mac    inet.MAC
	key    string
}

type owner struct {
	node     *Node
	endpoint netip.Addr
}

// planPeers visits the Nodes by seniority, so that a newcomer with a bad claim
// costs only itself.
func (pl *planner) planPeers() {
	p := pl.plan
	pl.external = p.Offer.Paths[0] == External
	p.Peers = make([]Peer, 0, len(pl.Nodes))
	for _, n := range pl.Nodes {
		if n.Name != pl.Self.Name {
			p.Peers = append(p.Peers, Peer{Node: n})
		}
	}
	order := make([]*Peer, len(p.Peers))
	for i := range p.Peers {
		order[i] = &p.Peers[i]
	}
	slices.SortFunc(order, func(a, b *Peer) int { return seniority(a.Node, b.Node) })

	// Running pods keep their range even if the claim to it is lost.
	self := *pl.Self
	self.Offer = &p.Offer
	claims := newClaims(p.PodCIDRs, pl.Nodes)
	addressOwners := make(map[netip.Addr]*Peer, len(order))
	p.PodRanges, p.NodeAddresses = slices.Clone(p.PodCIDRs), outside(p.PodCIDRs, self.Addresses())
	claims.add(&self, p.PodCIDRs, p.NodeAddresses)

	for _, peer := range order {
		n := peer.Node
		ranges := inUse(pl.Config, n.Ranges())
		// Some kubelets report the bridge's address among the node's.
		addrs := outside(ranges, slices.Concat(n.Internal, n.External))
		if peer.Problem = checkRanges(pl.Input, ranges); peer.Problem != "" {
			continue
		}
		var rival *Node
		if rival, peer.Problem = claims.conflict(ranges, addrs); rival != nil {
			if rival == &self && seniority(n, pl.Self) < 0 && overlap(ranges, p.PodCIDRs) {
				p.Conflict = fmt.Sprintf("node %s had podCIDRs %v first, which overlap this node's %v", n.Name, ranges, p.PodCIDRs)
			}
			continue
		}
		claims.add(n, ranges, addrs)
		p.PodRanges = append(p.PodRanges, ranges...)
	}

	// Published addresses come after all podCIDRs: an annotation evicts nobody.
	for _, peer := range order {
		if peer.Problem != "" {
			continue
		}
		n := peer.Node
		ranges := inUse(pl.Config, n.Ranges())
		addrs := outside(ranges, n.Addresses())
		if _, peer.Problem = claims.conflict(nil, addrs); peer.Problem != "" {
			continue
		}
		p.NodeAddresses = append(p.NodeAddresses, addrs...)
		pl.planPeer(peer, ranges)
		for _, h := range peer.Hops {
			if h.Path == WireGuard || !h.Endpoint.IsValid() {
				continue // WireGuard tells nodes behind one address apart
			}
			if first := addressOwners[h.Endpoint]; first != nil && first != peer {
				peer.Duplicate, first.Duplicate = first.Node.Name, n.Name
			}
			addressOwners[h.Endpoint] = peer
		}
	}
}

func outside(ranges []netip.Prefix, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return contains(ranges, a) })
}

func contains(ranges []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(a) })
}

func overlap(a, b []netip.Prefix) bool {
	return slices.ContainsFunc(a, func(r netip.Prefix) bool { return slices.ContainsFunc(b, r.Overlaps) })
}

func (pl *planner) planPeer(peer *Peer, ranges []netip.Prefix) {
	n := peer.Node
	switch {
	case n.Junk != "":
		peer.Problem = n.Junk
		return
	case len(ranges) == 0:
		peer.Waiting, peer.Note = true, "it has no podCIDR yet"
		return
	case n.Offer == nil && pl.plan.Offer.Paths[0] != External:
		peer.Waiting, peer.Note = true, "it has published nothing yet; is its daemon running?"
		return
	}
	offer := pl.offerOf(n, ranges)
	for _, r := range ranges {
		if !pl.plan.Range(inet.FamilyOf(r.Addr())).IsValid() {
			continue // no pod here could use the route
		}
		h, problem := pl.choose(&offer, r)
		if problem == "" {
			problem = pl.checkEndpoint(peer, ranges, h)
		}
		if problem != "" {
			peer.Problem = problem
			continue
		}
		if pl.Config.Backend == config.BackendAuto && h.Path == VXLAN {
			peer.Note = cmp.Or(pl.offerProbe(&h, &offer), peer.Note)
		}
		pl.external = pl.external || h.Path == External
		pl.separateIPv6 = pl.separateIPv6 || h.Tunnel == WireGuard6Name
		peer.Hops = append(peer.Hops, h)
	}
}

// offerOf completes what a node has published with what it cannot say.
func (pl *planner) offerOf(n *Node, ranges []netip.Prefix) Offer {
	own := &pl.plan.Offer
	if n.Offer == nil {
		return Offer{Paths: own.Paths}
	}
	o := *n.Offer
	switch {
	case n.Listed:
		o.Paths, o.VNI, o.MACs = own.Paths, own.VNI, derivedMACs(ranges, o.Public)
	case o.Flannel && o.BackendType == "vxlan" && pl.Config.VXLAN.DirectRouting:
		// flannel does not publish the setting; a cluster shares it.
		o.Paths = []Path{Direct, VXLAN}
	}
	return o
}

// checkEndpoint refuses a hop that would take over another's tunnel entry, or
// that leads nowhere.
func (pl *planner) checkEndpoint(peer *Peer, ranges []netip.Prefix, h Hop) string {
	own := &pl.plan.Offer
	switch {
	case h.Path == External:
		return ""
	case contains(ranges, h.Endpoint):
		return fmt.Sprintf("its address %s lies in its own podCIDR", h.Endpoint)
	case contains(pl.Config.ClusterCIDRs, h.Endpoint):
		return fmt.Sprintf("its address %s lies in the cluster CIDRs, which must hold only pods", h.Endpoint)
	case h.Endpoint == own.Local[inet.FamilyOf(h.Endpoint)]:
		peer.Duplicate = pl.Self.Name
		return fmt.Sprintf("it has this node's address %s", h.Endpoint)
	case h.Path == Direct:
		return ""
	case h.Path == WireGuard && h.Key == own.WireGuardKey:
		return "it has this node's WireGuard key"
	case h.Path == VXLAN && h.MAC == own.MACs[inet.FamilyOf(h.Endpoint)]:
		return "it has this node's tunnel MAC"
	}
	id := identity{h.Tunnel, h.MAC, h.Key}
	first, taken := pl.endpoints[id]
	if !taken {
		pl.endpoints[id] = owner{peer.Node, h.Endpoint}
	} else if first.endpoint != h.Endpoint {
		return fmt.Sprintf("it has the tunnel MAC or WireGuard key of node %s", first.node.Name)
	}
	return ""
}
