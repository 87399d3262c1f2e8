package plan

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
)

func rules(facts Facts, n *Network, addresses []netip.Addr) *ruleset.Ruleset {
	cfg := facts.Config
	in := ruleset.Subject{
		Config: cfg, PodCIDRs: n.PodCIDRs, Addresses: addresses, Local: n.Offer.Local, Public: n.Offer.Public,
		WireGuard: n.Offer.Accepts(WireGuard), Encrypted: n.Offer.encrypted(),
		Direct: n.Offer.Paths[0].Untunnelled() || n.Offer.Accepts(Probed), ByUplink: n.ByUplink, HostNAT: facts.HostNAT,
	}
	named := len(cfg.Node.Interfaces)+len(cfg.Node.InterfaceRegexps) > 0
	for _, f := range inet.Families {
		uplink := n.Uplink.Links[f]
		in.Uplinks[f], in.VXLAN[f] = uplink.Name, n.Offer.MACs[f] != inet.MAC{}
		in.Confined[f] = named && !facts.Host.sendsPast(uplink, n.Offer.Public[f].IsValid() && n.Offer.Public[f] != n.Offer.Local[f])
		in.Exits[f] = facts.Host.exits(f)
	}
	for _, t := range n.Tunnels {
		in.Tunnels = append(in.Tunnels, t.Device.Name)
	}
	return ruleset.Build(in)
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
