package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// Uplink is how the node reaches other nodes.
type Uplink struct {
	// Local has the node's address of each family, and Links its interface.
	Local inet.Pair
	Links [2]Link
	// Public is where peers send to, as far as flags and annotations say.
	Public inet.Pair
	MTU    int
	// Networks are those of the uplink's addresses. OnLink adds where else the
	// uplink reaches a Node with no router.
	Networks []netip.Prefix
	OnLink   []netip.Prefix

	// inherited is the Offer's.
	inherited bool
	// vital are the addresses and gateways that no pod range may hold.
	vital []netip.Addr
	// routed are the parts of Networks that the host reaches through a router.
	routed []netip.Prefix
	// unrouted repeats the host's, if there is a second family to turn to.
	unrouted map[netip.Addr]bool
	// egress has the MTU of each route to a Node, most specific first. It is empty
	// if none is below the uplink's.
	egress []egress
}

type egress struct {
	dst netip.Prefix
	mtu int
}

// Link returns the interface of the first family that has one.
func (u *Uplink) Link() Link { return u.linkFor(inet.IPv4) }

// linkFor returns the interface of a family, or else that of the other.
func (u *Uplink) linkFor(f inet.Family) Link {
	if u.Links[f].Index != 0 {
		return u.Links[f]
	}
	return u.Links[f.Other()]
}

func (u *Uplink) uses(link int) bool {
	return u.Links[inet.IPv4].Index == link || u.Links[inet.IPv6].Index == link
}

// harm completes a sentence on a pod range that holds one of the uplink's
// addresses or gateways. It is empty for any other.
func (u *Uplink) harm(r netip.Prefix) string {
	i := slices.IndexFunc(u.vital, r.Contains)
	if i < 0 {
		return ""
	}
	if n := slices.IndexFunc(u.Networks, r.Overlaps); n >= 0 {
		return fmt.Sprintf(" %s, and holds %s", u.Networks[n], u.vital[i])
	}
	return fmt.Sprintf(", and holds its gateway %s", u.vital[i])
}

// MTUTowards returns the MTU of the route to a, at most the uplink's.
func (u *Uplink) MTUTowards(a netip.Addr) int {
	for _, e := range u.egress {
		if e.dst.Contains(a) {
			return min(e.mtu, u.MTU)
		}
	}
	return u.MTU
}

// take uses a, unless its family has an address already.
func (u *Uplink) take(l Link, a netip.Addr) {
	if f := inet.FamilyOf(a); !u.Local[f].IsValid() {
		u.Local[f], u.Links[f] = a, l
	}
}

// complete gives each family still without an address one of the chosen
// interface: a preferred one if it is there, else the best. Then it works out
// what follows from the choice.
func (u *Uplink) complete(host *Host, preferred []netip.Addr) {
	link := u.Link()
	for _, a := range preferred {
		if link.has(a) {
			u.take(link, a)
		}
	}
	for _, p := range link.Addresses {
		u.take(link, p.Addr())
	}

	for _, f := range inet.Families {
		if u.Local[f].IsValid() {
			u.addFamily(host, f)
		} else {
			u.Links[f] = Link{}
		}
	}
	slices.SortFunc(u.OnLink, netip.Prefix.Compare)
	slices.SortFunc(u.routed, netip.Prefix.Compare)
	slices.SortFunc(u.vital, netip.Addr.Compare)
	u.OnLink, u.vital = slices.Compact(u.OnLink), slices.Compact(u.vital)
	if len(u.Local.List()) == 2 {
		u.unrouted = host.Unrouted
	}
	u.findNarrowRoutes(host)
}

func (u *Uplink) addFamily(host *Host, f inet.Family) {
	l := u.Links[f]
	if l.Loopback {
		// Routed hosts keep their address here; its MTU means nothing.
		l.MTU = 1500
	}
	u.MTU = min(cmp.Or(u.MTU, l.MTU), l.MTU)
	for _, p := range l.Addresses {
		if inet.FamilyOf(p.Addr()) != f {
			continue
		}
		// These count even while the link is down and has no routes, so that a
		// flap does not change what the node publishes.
		u.Networks, u.OnLink = append(u.Networks, p.Masked()), append(u.OnLink, p.Masked())
		// A further single address is a virtual one, such as a Service's.
		if p.Addr() == u.Local[f] || !p.IsSingleIP() {
			u.vital = append(u.vital, p.Addr())
		}
	}
	for _, r := range slices.Concat(host.Defaults, host.ToNodes) {
		if r.Link == l.Index && r.Gateway.IsValid() {
			u.vital = append(u.vital, r.Gateway)
		}
	}
	for _, r := range host.ToNodes {
		switch inNetworks := inet.Covers(u.Networks, r.Dst); {
		case inet.FamilyOf(r.Dst.Addr()) != f:
		case inNetworks && r.Gateway.IsValid():
			u.routed = append(u.routed, r.Dst)
		case r.ByRule && !l.Ethernet:
			// A VPN has a route to each node, and carries no other address there.
		case !inNetworks && !r.Gateway.IsValid() && r.Link == l.Index:
			u.OnLink = append(u.OnLink, r.Dst)
		}
	}
}

func (u *Uplink) findNarrowRoutes(host *Host) {
	narrow := false
	for _, r := range host.ToNodes {
		mtu := cmp.Or(r.MTU, host.Link(r.Link).MTU, u.MTU)
		u.egress = append(u.egress, egress{r.Dst, mtu})
		narrow = narrow || mtu < u.MTU
	}
	if !narrow {
		u.egress = nil
	}
	slices.SortFunc(u.egress, func(a, b egress) int { return cmp.Or(b.dst.Bits()-a.dst.Bits(), a.dst.Compare(b.dst), a.mtu-b.mtu) })
}
