package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// safestFirst breaks ties between paths that a pair of nodes wants equally.
var safestFirst = [...]Path{WireGuard, VXLAN, Direct, External}

// choose picks the path to a podCIDR. Both ends weigh the same two offers in
// the same way, so they agree without talking.
func (pl *planner) choose(peer *Offer, cidr netip.Prefix) (best Hop, problem string) {
	own := &pl.plan.Offer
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
		h, why := pl.hop(path, peer, cidr)
		if why == "" {
			best, bestRank = h, rank
		} else if problemRank < 0 || rank > problemRank {
			problem, problemRank = why, rank // the last resort's reason says most
		}
	}
	switch {
	case bestRank >= 0:
		return best, ""
	case problem != "":
		return best, problem
	case pl.plan.Encrypted():
		return best, fmt.Sprintf("its backend %s disagrees with this node's: this node requires WireGuard", peer.Paths[0])
	}
	return best, fmt.Sprintf("its backend disagrees with this node's: it accepts %q, this node %q", peer.Paths, own.Paths)
}

// Disagrees reports whether a Peer's Problem is that the nodes' settings differ.
func Disagrees(problem string) bool { return strings.Contains(problem, " disagrees with this node's") }

func (pl *planner) hop(path Path, peer *Offer, cidr netip.Prefix) (h Hop, problem string) {
	h = Hop{CIDR: cidr, Path: path}
	switch path {
	case WireGuard:
		problem = pl.wireGuard(&h, peer)
	case VXLAN:
		problem = pl.vxlan(&h, peer)
	case Direct:
		h.Endpoint, problem = pl.direct(&h, peer)
	default:
		h.Endpoint = peer.Local[inet.FamilyOf(cidr.Addr())]
	}
	if problem == "" {
		h.MTU = pl.pathMTU(h, peer.MTU)
	}
	return h, problem
}

// underlayFor returns the family that carries a podCIDR: its own if both nodes
// have that, else the other. flannel knows only the first case.
func underlayFor(cidr netip.Prefix, peer *Offer, shared func(inet.Family) bool) (inet.Family, string) {
	f := inet.FamilyOf(cidr.Addr())
	switch {
	case shared(f):
		return f, ""
	case peer.Flannel:
		return f, fmt.Sprintf("it runs flannel, which needs an %s address on both nodes for %s pods", f, f)
	case shared(f.Other()):
		return f.Other(), ""
	}
	return f, "it has no address of an IP family in which this node has one"
}

// endpoint returns where a tunnel to the peer goes. Two nodes behind one NAT
// use their local addresses, since few NATs turn traffic around.
func (pl *planner) endpoint(peer *Offer, f inet.Family) netip.Addr {
	if peer.Public[f] == pl.plan.Offer.Public[f] && peer.Local[f].IsValid() {
		return peer.Local[f]
	}
	return peer.Public[f]
}

func (pl *planner) vxlan(h *Hop, peer *Offer) string {
	own := &pl.plan.Offer
	// flannel never reads a peer's VNI, so a missing one is no mismatch.
	if peer.VNI != 0 && peer.VNI != own.VNI {
		return fmt.Sprintf("its VNI %d disagrees with this node's %d", peer.VNI, own.VNI)
	}
	if peer.VXLANPort != 0 && peer.VXLANPort != own.VXLANPort {
		return fmt.Sprintf("its VXLAN port %d disagrees with this node's %d", peer.VXLANPort, own.VXLANPort)
	}
	f, problem := underlayFor(h.CIDR, peer, func(f inet.Family) bool {
		return own.MACs[f] != inet.MAC{} && peer.MACs[f] != inet.MAC{} && peer.Public[f].IsValid()
	})
	h.Tunnel, h.MAC, h.Endpoint = pl.vxlanNames[f], peer.MACs[f], pl.endpoint(peer, f)
	return problem
}

// direct sets h's next hop on the uplink and returns the peer's address there.
func (pl *planner) direct(h *Hop, peer *Offer) (netip.Addr, string) {
	own := &pl.plan.Offer
	f, problem := underlayFor(h.CIDR, peer, func(f inet.Family) bool { return own.Local[f].IsValid() && peer.Local[f].IsValid() })
	addr := peer.Local[f]
	switch {
	case problem != "":
		return addr, problem
	case !contains(pl.Uplink.OnLink, addr):
		return addr, fmt.Sprintf("its address %s is not on this node's link, as a direct route needs", addr)
	case len(peer.OnLink) > 0 && !contains(peer.OnLink, own.Local[f]):
		return addr, fmt.Sprintf("this node's address %s is not on its link, as a direct route needs", own.Local[f])
	}
	h.Gateway, h.Link = addr, pl.Uplink.Links[f].Index
	if h.CIDR.Addr().Is6() && addr.Is4() {
		h.Gateway = StandIn(addr)
	}
	return addr, ""
}

func (pl *planner) wireGuard(h *Hop, peer *Offer) (problem string) {
	own, cfg := &pl.plan.Offer, pl.Config.WireGuard
	if peer.WireGuardKey == "" {
		return "it has no WireGuard key; give it a wireguardKey in the nodes file"
	}
	shared := func(f inet.Family) bool { return own.Public[f].IsValid() && peer.Public[f].IsValid() }
	global6 := func(o *Offer) bool { return !o.Public[inet.IPv6].IsPrivate() }
	f, port := inet.IPv4, cfg.Port
	h.Tunnel = WireGuardName
	switch {
	case cfg.Mode == config.WireGuardSeparate && peer.Flannel:
		if f, problem = underlayFor(h.CIDR, peer, shared); f == inet.IPv6 {
			h.Tunnel, port = WireGuard6Name, cfg.PortV6
		}
	case cfg.Mode == config.WireGuardIPv4:
	case cfg.Mode == config.WireGuardIPv6, !shared(inet.IPv4):
		f = inet.IPv6
	case cfg.Mode == config.WireGuardAuto && peer.Public[inet.IPv4].IsPrivate() && shared(inet.IPv6) && global6(own) && global6(peer):
		f = inet.IPv6
	}
	if problem == "" && !shared(f) {
		problem = fmt.Sprintf("WireGuard mode %s needs an %s address on both nodes", cfg.Mode, f)
	}
	h.Key, h.Endpoint, h.Port = peer.WireGuardKey, pl.endpoint(peer, f), cmp.Or(peer.WireGuardPorts[f], port)
	return problem
}

// offerProbe marks a VXLAN hop for probing, or says why it stays as it is.
func (pl *planner) offerProbe(h *Hop, peer *Offer) string {
	switch {
	case !pl.plan.Offer.Accepts(Probed):
		return fmt.Sprintf("on VXLAN: rp_filter is strict on %s, which would drop packets during a switch", pl.Uplink.Link().Name)
	case !peer.Accepts(Probed):
		return "on VXLAN: its backend is not auto, or its uplink's rp_filter is strict"
	}
	if _, problem := pl.direct(h, peer); problem != "" {
		return "on VXLAN: " + problem
	}
	h.Probe = true
	if !pl.Proven[h.CIDR] {
		return "on VXLAN: probes with pod addresses do not cross the underlay both ways"
	}
	h.Path = Direct
	return ""
}

// MaxProbed bounds the peers whose direct path is probed, and so the rate of
// probes, each of which must be repeated every second.
const MaxProbed = 256

// limitProbes keeps the candidates nearest to this node in a ring ordered by
// name. Nearness is mutual, so both ends of a pair keep or drop it.
func (pl *planner) limitProbes() {
	var ring []*Peer
	before := 0
	for i := range pl.plan.Peers {
		if peer := &pl.plan.Peers[i]; slices.ContainsFunc(peer.Hops, func(h Hop) bool { return h.Probe }) {
			ring = append(ring, peer)
			if peer.Node.Name < pl.Self.Name {
				before++
			}
		}
	}
	for i := MaxProbed / 2; i < len(ring)-MaxProbed/2; i++ {
		peer := ring[(before+i)%len(ring)]
		peer.Note = fmt.Sprintf("on VXLAN: only %d peers are probed for a direct path", MaxProbed)
		for j := range peer.Hops {
			if h := &peer.Hops[j]; h.Probe {
				h.Path, h.Probe = VXLAN, false
			}
		}
	}
}
