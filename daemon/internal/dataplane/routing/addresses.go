package routing

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/internal/inet"
)

func address(p netip.Prefix) *netlink.Addr {
	a := &netlink.Addr{IPNet: netipx.PrefixIPNet(p)}
	if p.Addr().Is6() {
		a.Flags = unix.IFA_F_NODAD
	}
	return a
}

func single(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

// ensureAddresses gives a tunnel the network address of each podCIDR.
func (r *Router) ensureAddresses(p *plan.Plan, link netlink.Link) (changed bool, err error) {
	have, err := underlay.Retry(func() ([]netlink.Addr, error) { return r.links.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return false, err
	}
	// Add first: a link that loses its last IPv4 address loses its routes.
	for _, c := range p.PodCIDRs {
		want := single(c.Addr())
		if i := slices.IndexFunc(have, func(a netlink.Addr) bool { return underlay.Prefix(a.IPNet) == want }); i >= 0 {
			have = slices.Delete(have, i, i+1)
			continue
		}
		changed = true
		if err := r.links.AddrReplace(link, address(want)); err != nil {
			return changed, fmt.Errorf("adding %s: %w", want, err)
		}
		if want.Addr().Is4() {
			// Before Linux 5.14 the bridge's network address is a broadcast one,
			// and the earlier of the two entries wins. Mostly there is none.
			_ = r.links.RouteDel(&netlink.Route{Dst: netipx.PrefixIPNet(want), Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_BROADCAST, Scope: netlink.SCOPE_LINK})
		}
	}
	for _, a := range have {
		if a.IP.IsLinkLocalUnicast() && a.IP.To4() == nil {
			continue
		}
		changed = true
		if err := r.links.AddrDel(link, &a); err != nil {
			return changed, fmt.Errorf("removing %s: %w", a.IPNet, err)
		}
	}
	return changed, nil
}

// standIn is an address made by plan.StandIn, on a link.
type standIn struct {
	addr netip.Addr
	link int32
}

func (r *Router) findStandIns() (found []standIn, err error) {
	addrs, err := underlay.Retry(func() ([]netlink.Addr, error) { return r.links.AddrList(nil, netlink.FAMILY_V6) })
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	for _, a := range addrs {
		if addr := underlay.Addr(a.IP); plan.IsStandIn(addr) {
			found = append(found, standIn{addr, int32(a.LinkIndex)})
		}
	}
	return found, nil
}

// ensureStandIn keeps our stand-in on the uplink for as long as we use some
// peer's, which is when that peer uses ours.
func (r *Router) ensureStandIn(p *plan.Plan, audit bool) error {
	var want standIn
	if slices.ContainsFunc(p.Peers, func(peer plan.Peer) bool {
		return slices.ContainsFunc(peer.Hops, func(h plan.Hop) bool { return plan.IsStandIn(h.Gateway) })
	}) {
		want = standIn{plan.StandIn(p.Offer.Local[inet.IPv4]), p.Uplink.Links[inet.IPv4].Index}
	}
	if want == r.standIn && !audit {
		return nil
	}
	found, err := r.findStandIns()
	if err != nil {
		return err
	}
	link := func(s standIn) netlink.Link { return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(s.link)}} }
	for _, s := range found {
		if s != want {
			if err := r.links.AddrDel(link(s), address(single(s.addr))); err != nil {
				return fmt.Errorf("removing %s: %w", s.addr, err)
			}
		}
	}
	if want.link != 0 && !slices.Contains(found, want) {
		a := address(single(want.addr))
		a.Flags |= unix.IFA_F_NOPREFIXROUTE
		if err := r.links.AddrReplace(link(want), a); err != nil {
			return fmt.Errorf("direct routes for IPv6 pods need IPv6 turned on for %s: %w", p.Uplink.Link().Name, err)
		}
	}
	r.standIn = want
	return nil
}
