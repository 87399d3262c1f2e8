package plan

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
)

func rules(facts Facts, n *Network, addresses []netip.Addr) *ruleset.Ruleset {
	cfg := new(*facts.Config)
	cfg.VXLAN.Conntrack = cfg.VXLAN.Conntrack || facts.TrackVXLAN
	// A cluster CIDR that holds hosts says nothing of who is a pod, but still that it is not the outside.
	shared := slices.DeleteFunc(slices.Clone(cfg.ClusterCIDRs), func(c netip.Prefix) bool { return slices.Contains(n.PodsOnly, c) })
	cfg.ClusterCIDRs, cfg.Masquerade.NonMasqueradeCIDRs = n.PodsOnly, slices.Concat(cfg.Masquerade.NonMasqueradeCIDRs, shared)
	in := ruleset.Subject{
		Config: cfg, PodCIDRs: n.PodCIDRs, Addresses: addresses, Local: n.Offer.Local, Public: n.Offer.Public,
		WireGuard: n.Offer.Accepts(WireGuard), Encrypted: n.Offer.encrypted(),
		Direct: n.Offer.Paths[0].Untunnelled() || n.Offer.Accepts(Probed), ByUplink: n.ByUplink, HostNAT: facts.HostNAT,
	}
	for _, f := range inet.Families {
		in.Uplinks[f], in.VXLAN[f] = n.Uplink.Links[f].Name, n.Offer.MACs[f] != inet.MAC{}
		in.Confined[f], in.Exits[f] = n.confined(facts, f), facts.Host.exits(f)
	}
	for _, t := range n.Tunnels {
		in.Tunnels = append(in.Tunnels, t.Device.Name)
	}
	return ruleset.Build(in)
}

// confined reports whether a family's outer packets may leave by the uplink only.
func (n *Network) confined(facts Facts, f inet.Family) bool {
	named := len(facts.Config.Node.Interfaces)+len(facts.Config.Node.InterfaceRegexps) > 0
	return named && !facts.Host.sendsPast(n.Uplink.Links[f], n.Offer.Public[f].IsValid() && n.Offer.Public[f] != n.Offer.Local[f])
}

// bindTunnels ties VXLAN to a confined uplink while the host routes a node by another
// link. The peer may well be on the uplink all the same, and the other link is closed to us.
func (n *Network) bindTunnels(facts Facts) {
	for i, t := range n.Tunnels {
		f := inet.FamilyOf(t.Local)
		uplink := n.Uplink.Links[f].Index
		strays := func(r HostRoute) bool { return r.Link != uplink && inet.FamilyOf(r.Dst.Addr()) == f }
		if t.Path == VXLAN && n.confined(facts, f) && slices.ContainsFunc(facts.Host.ToNodes, strays) {
			n.Tunnels[i].Via = uplink
		}
	}
}

// sendsPast reports whether the host is set up to reach other nodes by other links
// than the uplink. It is if that only holds its address. Beside a NIC it is also if
// nodes meet on public addresses, if a route says so, or if both lead outside.
func (h *Host) sendsPast(uplink Link, public bool) bool {
	byOtherLink := func(r HostRoute) bool {
		return r.Link != uplink.Index && (r.Dst.Bits() > 1 || uplink.carries(h.Defaults))
	}
	return uplink.Loopback || uplink.Dummy || uplink.Ethernet && (public || slices.ContainsFunc(h.ToNodes, byOtherLink))
}

// exits leaves out a link that has the preferred source itself. The kernel's choice
// works there, and partners may know the cluster by it.
func (h *Host) exits(f inet.Family) (exits []ruleset.Exit) {
	for _, route := range h.ToOutside {
		link := h.Link(route.Link)
		prefers := route.Source.IsValid() && inet.FamilyOf(route.Source) == f && !link.has(route.Source)
		if !prefers || slices.ContainsFunc(exits, func(e ruleset.Exit) bool { return e.Link == link.Name }) {
			continue
		}
		exit := ruleset.Exit{Link: link.Name, Source: route.Source}
		for _, p := range link.Addresses {
			if inet.FamilyOf(p.Addr()) == f && !p.IsSingleIP() && !inet.Covers(exit.OnLink, p.Masked()) {
				exit.OnLink = append(exit.OnLink, p.Masked())
			}
		}
		exits = append(exits, exit)
	}
	return exits
}
