package plan

import (
	"net/netip"
	"slices"
)

// Host is what the kernel says of the node's network. Its routes are answers to
// lookups, so they may be of any table, and there are no others.
type Host struct {
	// Links are those with a usable address, in kernel order, and then those that
	// only a route names.
	Links []Link
	// Defaults lead from each link to the outside, the best first.
	Defaults []HostRoute
	// ToOutside are the routes by which the node and its pods leave the cluster.
	ToOutside []HostRoute
	// ToNodes lead from the uplink's addresses to those of the other Nodes, and
	// Unrouted has the addresses that none leads to.
	ToNodes  []HostRoute
	Unrouted map[netip.Addr]bool
	// ReachLink and ReachSource are how the kernel would reach the target
	// of --iface-can-reach.
	ReachLink   int
	ReachSource netip.Addr
}

// Link is a network interface.
type Link struct {
	Index                     int
	Name                      string
	MTU                       int
	Loopback, Dummy, Ethernet bool
	// StrictRP is set if the kernel drops IPv4 packets that arrive here from a
	// source that it routes elsewhere.
	StrictRP bool
	// Addresses are the usable ones, the best first.
	Addresses []netip.Prefix
}

// HostRoute is one next hop of a route that is not k3snet's.
type HostRoute struct {
	Dst     netip.Prefix
	Gateway netip.Addr
	// Source is the preferred one, if the route names any.
	Source netip.Addr
	Link   int
	MTU    int
	// ByRule is set if it is not in table main.
	ByRule bool
}

func (l Link) has(a netip.Addr) bool {
	return slices.ContainsFunc(l.Addresses, func(p netip.Prefix) bool { return p.Addr() == a })
}

func (l Link) carries(routes []HostRoute) bool {
	return slices.ContainsFunc(routes, func(r HostRoute) bool { return r.Link == l.Index })
}

// Link returns the one with an index, or the zero Link.
func (h *Host) Link(index int) Link {
	if i := slices.IndexFunc(h.Links, func(l Link) bool { return l.Index == index }); i >= 0 {
		return h.Links[i]
	}
	return Link{}
}

// holder returns the link that has a. Of several, it is the one that packets take.
func (h *Host) holder(a netip.Addr) Link {
	for _, suits := range []func(Link) bool{
		func(l Link) bool { return l.carries(h.ToNodes) },
		func(l Link) bool { return l.carries(h.Defaults) },
		func(l Link) bool { return !l.Loopback },
		func(Link) bool { return true },
	} {
		if i := slices.IndexFunc(h.Links, func(l Link) bool { return l.has(a) && suits(l) }); i >= 0 {
			return h.Links[i]
		}
	}
	return Link{}
}

// podLinks names the links that the pods' traffic arrives on.
func (h *Host) podLinks(u *Uplink) (names []string) {
	for _, l := range h.Links {
		if u.uses(l.Index) || l.carries(h.ToNodes) || l.carries(h.ToOutside) {
			names = append(names, l.Name)
		}
	}
	slices.Sort(names)
	return names
}
