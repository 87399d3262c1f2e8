package plan

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Peer is another node.
type Peer struct {
	Node *Node
	// Ranges are its podCIDRs and Addresses its own, as far as its claim to them stands.
	Ranges    []netip.Prefix
	Addresses []netip.Addr
	// Hops has one entry for each podCIDR that can be reached.
	Hops []Hop
	// Trials are WireGuard hops that are set up, and take the place of those in Hops after a handshake.
	Trials []Hop
	// Problem says why some or all of its pods cannot be.
	Problem error
	// Waiting is set if the node has no podCIDR or no daemon yet.
	Waiting bool
	// Note explains a choice or an oddity that does not stop traffic.
	Note string
	// Duplicate names another node with the same address.
	Duplicate string

	// contests is set if only this node's claim stands in the way of the peer's.
	contests bool
}

// Hop is how one podCIDR is reached.
type Hop struct {
	CIDR netip.Prefix
	Path Path
	// Endpoint is the peer's address on the underlay.
	Endpoint netip.Addr
	// MTU is the largest packet that fits this path.
	MTU int

	// Tunnel names the device. A Direct hop that rests on probes keeps it, and
	// its MAC, to fall back on.
	Tunnel string
	MAC    inet.MAC
	// Key and Port are the WireGuard peer's.
	Key  string
	Port int

	// Gateway and Link are the next hop on the uplink, if the path is Direct or
	// could become so. Probe is set if that is being tried.
	Gateway netip.Addr
	Link    int
	Probe   bool

	// amongPods is set if Endpoint lies in a cluster CIDR.
	amongPods bool
}

// Disagrees reports whether the peer's Problem is that the nodes' settings differ.
func (p *Peer) Disagrees() bool {
	_, ok := errors.AsType[disagreement](p.Problem)
	return ok
}

type disagreement struct{ error }

// draft plans a peer as if it were the only one.
func (v *viewpoint) draft(n *Node) *Peer {
	peer := &Peer{Node: n}
	ranges := inUse(v.cfg, n.Ranges())
	if err := v.checkRanges(ranges); err != nil {
		peer.Problem = err
		return peer
	}
	// Some kubelets report the bridge's address among the node's.
	peer.Ranges, peer.Addresses = ranges, outside(ranges, n.Addresses())
	if slices.Equal(peer.Addresses, n.Internal) {
		peer.Addresses = n.Internal // the usual case, which so takes no memory
	}
	switch {
	case len(v.offer.Paths) == 0: // with no uplink, only its claims matter
	case n.Junk != "":
		peer.Problem = errors.New(n.Junk)
	case len(ranges) == 0:
		peer.Waiting, peer.Note = true, "it has no podCIDR yet"
	case n.Offer == nil && v.offer.Paths[0] != External:
		peer.Waiting, peer.Note = true, "it has published nothing yet; is its daemon running?"
	default:
		v.draftHops(peer)
	}
	return peer
}

func (v *viewpoint) draftHops(peer *Peer) {
	offer := v.offerOf(peer)
	for _, r := range peer.Ranges {
		if !v.has(inet.FamilyOf(r.Addr())) {
			continue // no pod here could use the route
		}
		h, err := v.choose(&offer, r)
		h.amongPods = inet.Contains(v.cfg.ClusterCIDRs, h.Endpoint)
		if err == nil {
			err = v.checkEndpoint(peer, h)
		}
		if err != nil {
			peer.Problem = err
			continue
		}
		if v.cfg.Backend == config.BackendAuto && h.Path == VXLAN {
			if err := v.considerDirect(&h, &offer); err != nil {
				peer.Note = "on VXLAN: " + err.Error()
			}
		}
		if meanwhile, ok := v.untilHandshake(peer, h, &offer); ok {
			peer.Trials, h, peer.Note = append(peer.Trials, h), meanwhile, "on VXLAN until a WireGuard handshake succeeds"
		}
		peer.Hops = append(peer.Hops, h)
	}
}

// untilHandshake returns the hop that serves until h has carried a handshake. Both ends
// see that, so they move together. A peer that does not wait for it is followed at once.
func (v *viewpoint) untilHandshake(peer *Peer, h Hop, offer *Offer) (_ Hop, ok bool) {
	if h.Path != WireGuard || v.shaken[h.Key] || !v.offer.Accepts(Proving) || !offer.Accepts(Proving) {
		return h, false
	}
	meanwhile, err := v.hop(VXLAN, offer, h.CIDR)
	meanwhile.amongPods = inet.Contains(v.cfg.ClusterCIDRs, meanwhile.Endpoint)
	return meanwhile, err == nil && v.checkEndpoint(peer, meanwhile) == nil
}

// offerOf completes what a node has published with what it cannot say.
func (v *viewpoint) offerOf(peer *Peer) Offer {
	if peer.Node.Offer == nil {
		return Offer{Paths: v.offer.Paths}
	}
	o := *peer.Node.Offer
	switch {
	case peer.Node.Listed:
		o.Paths, o.VNI = v.offer.Paths, v.offer.VNI
		for f, used := range underlays(peer.Ranges, o.Public) {
			// It lends its other family to a node that has no other, or no room in IPv6.
			family := inet.Family(f)
			if used || !v.offer.Local[family.Other()].IsValid() || family == inet.IPv4 && tooNarrow(v.offer.MTU) {
				o.MACs[f] = derivedMAC(peer.Ranges, family)
			}
		}
	case o.Flannel && o.BackendType == "vxlan" && v.cfg.VXLAN.DirectRouting:
		// flannel does not publish the setting; a cluster shares it.
		o.Paths = []Path{Direct, VXLAN}
	}
	return o
}

// checkEndpoint refuses a hop that leads nowhere, or to this node.
func (v *viewpoint) checkEndpoint(peer *Peer, h Hop) error {
	f := inet.FamilyOf(h.Endpoint)
	switch {
	case h.Path == External:
		return nil
	case inet.Contains(peer.Ranges, h.Endpoint):
		return fmt.Errorf("its address %s lies in its own podCIDR", h.Endpoint)
	case h.amongPods && !v.mayLieAmongPods(peer.Node, h.Endpoint):
		return fmt.Errorf("its address %s lies in the cluster CIDRs, which must hold only pods", h.Endpoint)
	case h.Endpoint == v.offer.Local[f]:
		peer.Duplicate = v.name
		return fmt.Errorf("it has this node's address %s", h.Endpoint)
	case h.Path == WireGuard && h.Key == v.offer.WireGuardKey:
		return errors.New("it has this node's WireGuard key")
	case h.Path == VXLAN && h.MAC == v.offer.MACs[f]:
		return errors.New("it has this node's tunnel MAC")
	}
	return nil
}

// mayLieAmongPods lets no mere annotation take a cluster CIDR out of Network.PodsOnly.
func (v *viewpoint) mayLieAmongPods(n *Node, a netip.Addr) bool {
	sharedAnyway := slices.ContainsFunc(v.cfg.ClusterCIDRs, func(c netip.Prefix) bool { return c.Contains(a) && v.holdsHosts(c) })
	return v.cfg.Backend != config.BackendWireGuard && (sharedAnyway || n.reports(a))
}

// outside deletes the addresses that lie in ranges.
func outside(ranges []netip.Prefix, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return inet.Contains(ranges, a) })
}
