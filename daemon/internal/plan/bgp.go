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

// BGP is what the node tells the routers. It needs no Network, so that the routes outlast a restart while the API is away.
type BGP struct {
	Routers []Router
	// Ranges is empty if all must be withdrawn.
	Ranges []netip.Prefix
	// Links are those that next hops are taken from.
	Links []Link
	// Problem says why a router that was asked for is missing.
	Problem error
}

// Router is the other end of a session. A link-local address has its link as its zone.
type Router struct {
	Address netip.Addr
	// Peer is the setting that it comes from.
	Peer config.BGPPeer
}

func (b *BGP) routerFor(peer config.BGPPeer) Router {
	for i := 0; b != nil && i < len(b.Routers); i++ {
		if b.Routers[i].Peer == peer {
			return b.Routers[i]
		}
	}
	return Router{}
}

// planBGP returns nil while there must be no session. One that began too early would make the routers drop what they have
// kept for a restart.
func planBGP(f Facts, p *Plan) *BGP {
	owner := f.Ownership.Owner
	if f.Config.BGP.ASN == 0 || f.Host == nil || owner != Ours && owner != Undecided {
		return nil
	}
	b := &BGP{Links: f.Host.Links}
	switch settings := cmp.Or(p.Gate.Settings, &p.Files.Settings); {
	case p.Withheld != nil:
	case p.Gate.Publish:
		b.Ranges = p.Network.PodCIDRs
	case settings.Ready:
		b.Ranges = settings.PodCIDRs
	case f.Last.BGP == nil:
		return nil
	}
	b.Ranges = slices.Clone(b.Ranges)
	for _, r := range f.Config.BGP.ServiceCIDRs {
		if inet.First(b.Ranges, inet.FamilyOf(r.Addr())).IsValid() {
			b.Ranges = append(b.Ranges, r)
		}
	}
	for _, peer := range f.Config.BGP.Peers {
		inRack := func(l Link) bool {
			return slices.ContainsFunc(l.Addresses, func(a netip.Prefix) bool { return peer.Nodes.Contains(a.Addr()) })
		}
		if peer.Nodes.IsValid() && !slices.ContainsFunc(f.Host.Links, inRack) {
			continue
		}
		router := Router{f.Host.router(peer), peer}
		if !router.Address.IsValid() {
			b.Problem = fmt.Errorf("the peer %s needs a default route with a gateway, and the node has none", peer)
			// A DHCP client takes the route away for a moment, and that must not withdraw the ranges.
			router = f.Last.BGP.routerFor(peer)
		}
		if router.Address.IsValid() && !slices.ContainsFunc(b.Routers, func(r Router) bool { return r.Address == router.Address }) {
			b.Routers = append(b.Routers, router)
		}
	}
	if len(b.Routers) == 0 && b.Problem == nil {
		b.Problem = errors.New("each peer is for other nodes than this")
	}
	return b
}

func (h *Host) router(peer config.BGPPeer) netip.Addr {
	if !peer.Address.IsUnspecified() {
		return peer.Address
	}
	for _, family := range inet.Families[inet.FamilyOf(peer.Address):] {
		for _, route := range h.Defaults {
			switch gateway := route.Gateway; {
			case !gateway.IsValid() || inet.FamilyOf(route.Dst.Addr()) != family:
			case inet.IsLinkLocal6(gateway):
				return gateway.WithZone(h.Link(route.Link).Name)
			default:
				return gateway
			}
		}
	}
	return netip.Addr{}
}

// NextHops returns the addresses that routes lead to in a session from local: that itself, and the best of the other family on its link.
func (b *BGP) NextHops(local netip.Addr) inet.Pair {
	var addresses []netip.Addr
	if !inet.IsLinkLocal6(local) {
		addresses = append(addresses, local)
	}
	for _, l := range b.Links {
		if l.has(local) || l.Name == local.Zone() {
			for _, a := range l.Addresses {
				addresses = append(addresses, a.Addr())
			}
		}
	}
	return inet.PairOf(addresses...)
}
