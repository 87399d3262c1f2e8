package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// safestFirst breaks ties between paths that a pair of nodes wants equally.
var safestFirst = [...]Path{WireGuard, VXLAN, Direct, External}

// choose picks the path to a podCIDR. Both ends weigh the same two offers in
// the same way, so they agree without talking.
func (v *viewpoint) choose(peer *Offer, cidr netip.Prefix) (best Hop, problem error) {
	own := &v.offer
	bestRank, problemRank := -1, -1
	for _, path := range safestFirst {
		ours, theirs := slices.Index(own.Paths, path), slices.Index(peer.Paths, path)
		// Direct and external routes rest on the network, so someone must have
		// asked for them.
		if ours < 0 || theirs < 0 || path != VXLAN && ours > 0 && theirs > 0 {
			continue
		}
		rank := ours + theirs
		if bestRank >= 0 && rank >= bestRank {
			continue
		}
		h, why := v.hop(path, peer, cidr)
		if why == nil {
			best, bestRank = h, rank
		} else if problemRank < 0 || rank > problemRank {
			problem, problemRank = why, rank // the last resort's reason says most
		}
	}
	switch {
	case bestRank >= 0:
		return best, nil
	case problem != nil:
		return best, problem
	case own.encrypted():
		return best, disagreement{fmt.Errorf("its backend %s disagrees with this node's: this node requires WireGuard", peer.Paths[0])}
	}
	return best, disagreement{fmt.Errorf("its backend disagrees with this node's: it accepts %q, this node %q", peer.Paths, own.Paths)}
}

func (v *viewpoint) hop(path Path, peer *Offer, cidr netip.Prefix) (h Hop, problem error) {
	h = Hop{CIDR: cidr, Path: path}
	switch path {
	case WireGuard:
		problem = v.wireGuard(&h, peer)
	case VXLAN:
		problem = v.vxlan(&h, peer)
	case Direct:
		h.Endpoint, problem = v.direct(&h, peer)
	default:
		h.Endpoint = peer.Local[inet.FamilyOf(cidr.Addr())]
	}
	if problem == nil {
		h.MTU = v.pathMTU(h, peer.MTU)
	}
	return h, problem
}

// underlayFor returns the family that carries a podCIDR: its own if both nodes
// have that, else the other. flannel knows only the first case.
func underlayFor(cidr netip.Prefix, peer *Offer, shared func(inet.Family) bool) (inet.Family, error) {
	f := inet.FamilyOf(cidr.Addr())
	switch {
	case shared(f):
		return f, nil
	case peer.Flannel:
		return f, fmt.Errorf("it runs flannel, which needs an %s address on both nodes for %s pods", f, f)
	case shared(f.Other()):
		return f.Other(), nil
	}
	return f, errors.New("it has no address of an IP family in which this node has one")
}

// endpoint returns where a tunnel to the peer goes. Two nodes behind one NAT
// use their local addresses, since few NATs turn traffic around.
func (v *viewpoint) endpoint(peer *Offer, f inet.Family) netip.Addr {
	if peer.Public[f] == v.offer.Public[f] && peer.Local[f].IsValid() {
		return peer.Local[f]
	}
	return peer.Public[f]
}

func (v *viewpoint) vxlan(h *Hop, peer *Offer) error {
	own := &v.offer
	// flannel never reads a peer's VNI, so a missing one is no mismatch.
	if peer.VNI != 0 && peer.VNI != own.VNI {
		return disagreement{fmt.Errorf("its VNI %d disagrees with this node's %d", peer.VNI, own.VNI)}
	}
	if peer.VXLANPort != 0 && peer.VXLANPort != own.VXLANPort {
		return disagreement{fmt.Errorf("its VXLAN port %d disagrees with this node's %d", peer.VXLANPort, own.VXLANPort)}
	}
	shared := func(f inet.Family) bool {
		return own.MACs[f] != inet.MAC{} && peer.MACs[f] != inet.MAC{} && peer.Public[f].IsValid()
	}
	carries := func(f inet.Family) bool {
		to := v.endpoint(peer, f)
		tooSmall := f == inet.IPv6 && h.CIDR.Addr().Is6() && tooNarrow(v.underlayMTU(to, peer.MTU))
		return shared(f) && !v.uplink.unrouted[to] && !tooSmall
	}
	f, problem := underlayFor(h.CIDR, peer, shared)
	if !peer.Flannel && !carries(f) && carries(f.Other()) {
		f = f.Other()
	}
	h.Tunnel, h.MAC, h.Endpoint = v.vxlanNames[f], peer.MACs[f], v.endpoint(peer, f)
	return problem
}

// direct sets h's next hop on the uplink and returns the peer's address there.
func (v *viewpoint) direct(h *Hop, peer *Offer) (netip.Addr, error) {
	own := &v.offer
	f, problem := underlayFor(h.CIDR, peer, func(f inet.Family) bool { return own.Local[f].IsValid() && peer.Local[f].IsValid() })
	addr := peer.Local[f]
	switch {
	case problem != nil:
		return addr, problem
	case !inet.Contains(v.uplink.OnLink, addr), inet.Contains(v.uplink.routed, addr) && own.Accepts(VXLAN) && peer.Accepts(VXLAN):
		return addr, fmt.Errorf("its address %s is not on this node's link, as a direct route needs", addr)
	case len(peer.OnLink) > 0 && !inet.Contains(peer.OnLink, own.Local[f]):
		return addr, fmt.Errorf("this node's address %s is not on its link, as a direct route needs", own.Local[f])
	}
	h.Gateway, h.Link = addr, v.uplink.Links[f].Index
	if h.CIDR.Addr().Is6() && addr.Is4() {
		h.Gateway = StandIn(addr)
	}
	return addr, nil
}

func (v *viewpoint) wireGuard(h *Hop, peer *Offer) (problem error) {
	own, cfg := &v.offer, v.cfg.WireGuard
	if peer.WireGuardKey == "" {
		return errors.New("it has no WireGuard key; give it a wireguardKey in the nodes file")
	}
	shared := func(f inet.Family) bool { return own.Public[f].IsValid() && peer.Public[f].IsValid() }
	global6 := func(o *Offer) bool { return !o.Public[inet.IPv6].IsPrivate() }
	f, port := inet.IPv4, cfg.Port
	h.Tunnel = WireGuardName
	switch {
	case cfg.Mode == config.WireGuardSeparate && peer.Flannel:
		f, problem = underlayFor(h.CIDR, peer, shared)
		if f == inet.IPv6 {
			h.Tunnel, port = WireGuard6Name, cfg.PortV6
		}
	case cfg.Mode == config.WireGuardIPv4:
	case cfg.Mode == config.WireGuardIPv6, !shared(inet.IPv4):
		f = inet.IPv6
	case cfg.Mode == config.WireGuardAuto && peer.Public[inet.IPv4].IsPrivate() && shared(inet.IPv6) && global6(own) && global6(peer):
		f = inet.IPv6
	}
	if problem == nil && !shared(f) {
		problem = fmt.Errorf("WireGuard mode %s needs an %s address on both nodes", cfg.Mode, f)
	}
	h.Key, h.Endpoint, h.Port = peer.WireGuardKey, v.endpoint(peer, f), cmp.Or(peer.WireGuardPorts[f], port)
	return problem
}

// considerDirect makes a VXLAN hop a candidate for probing, or says why it is none.
func (v *viewpoint) considerDirect(h *Hop, peer *Offer) error {
	switch {
	case !v.offer.Accepts(Probed):
		return fmt.Errorf("rp_filter is strict on %s, which would drop packets during a switch", v.uplink.Link().Name)
	case !peer.Accepts(Probed):
		return errors.New("its backend is not auto, or its uplink's rp_filter is strict")
	}
	_, err := v.direct(h, peer)
	return err
}
