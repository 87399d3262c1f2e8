package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Uplink is how the node reaches other nodes.
type Uplink struct {
	// Local has the node's address of each family, and Links its interface.
	Local inet.Pair
	Links [2]Link
	// Public is where peers send to, as far as flags and annotations say.
	Public inet.Pair
	MTU    int
	// Networks are those of the uplink's addresses. OnLink adds what else the
	// uplink reaches with no router.
	Networks []netip.Prefix
	OnLink   []netip.Prefix

	// egress has every route's MTU, most specific first. It is empty if none
	// is below the uplink's.
	egress []egress
}

type egress struct {
	dst netip.Prefix
	mtu int
}

// Link returns the interface of the first family that has one.
func (u *Uplink) Link() Link {
	if u.Local[inet.IPv4].IsValid() {
		return u.Links[inet.IPv4]
	}
	return u.Links[inet.IPv6]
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

// selectUplink picks the uplink: by the selector flags, else by the public address,
// else by the Node's InternalIP, else the interface named previous (whose
// address may have changed before the Node's), else by the default route.
func selectUplink(host Host, cfg config.Node, self *Node, previous string) (*Uplink, error) {
	u := &Uplink{Public: inet.PairOf(slices.Concat(self.Own.Public[:], []netip.Addr{cfg.PublicIP, cfg.PublicIPv6})...)}
	selectors := len(cfg.Interfaces) > 0 || len(cfg.InterfaceRegexps) > 0 || cfg.InterfaceCanReach.IsValid()
	switch {
	case selectors:
		if err := u.bySelectors(host, cfg); err != nil {
			return nil, err
		}
	case u.Public != inet.Pair{}:
		if !u.byAddresses(host, u.Public[:]) {
			return nil, fmt.Errorf("no interface has the public address %s; behind NAT, also name the interface with --iface (there are %s)",
				u.Public.List()[0], describe(host))
		}
	case u.byAddresses(host, self.Internal):
	case u.byName(host, previous):
	case hasUsedInternalIP(self, previous):
		// It may be on a VPN that is down. The default route would then carry
		// pod traffic over the Internet.
		return nil, fmt.Errorf("no interface has this node's addresses %v any more (there are %s)", self.Internal, describe(host))
	case u.byDefaultRoute(host):
	default:
		return nil, fmt.Errorf("no interface has this node's addresses %v and there is no default route; name one with --iface (there are %s)",
			self.Internal, describe(host))
	}
	u.complete(host, slices.Concat(u.Public[:], self.Internal))
	return u, nil
}

// uplinkCache keeps the last choice, which reads all of the host's routes.
type uplinkCache struct {
	host     *Host
	self     *Node
	previous string
	uplink   *Uplink
	err      error
}

func (c *uplinkCache) choose(host *Host, cfg config.Node, self *Node, previous string) (*Uplink, error) {
	if c.host != host || c.self != self || c.previous != previous {
		uplink, err := selectUplink(*host, cfg, self, previous)
		*c = uplinkCache{host, self, previous, uplink, err}
	}
	return c.uplink, c.err
}

func hasUsedInternalIP(self *Node, previous string) bool {
	if self.Listed {
		return previous != ""
	}
	return self.Offer != nil && !self.Offer.Flannel && slices.ContainsFunc(self.Offer.Local[:], func(a netip.Addr) bool { return slices.Contains(self.Internal, a) })
}

func (u *Uplink) bySelectors(host Host, cfg config.Node) error {
	var tried []string
	for _, name := range cfg.Interfaces {
		if a, err := netip.ParseAddr(name); err == nil && u.byAddresses(host, []netip.Addr{a}) || u.byName(host, name) {
			return nil
		}
		tried = append(tried, "--iface "+name)
	}
	for _, pattern := range cfg.InterfaceRegexps {
		re, err := regexp.Compile(pattern)
		if err != nil {
			return fmt.Errorf("--iface-regex: %w", err)
		}
		if u.byRegexp(host, re) {
			return nil
		}
		tried = append(tried, "--iface-regex "+pattern)
	}
	if cfg.InterfaceCanReach.IsValid() {
		link := host.link(host.ReachLink)
		// The kernel reaches the node's own addresses over loopback.
		if link.Index == 0 || link.Loopback {
			link = host.holder(host.ReachSource)
		}
		if host.ReachSource.Is4() && link.has(host.ReachSource) {
			u.take(link, host.ReachSource)
			return nil
		}
		if u.takeLink(link) {
			return nil
		}
		tried = append(tried, "--iface-can-reach "+cfg.InterfaceCanReach.String())
	}
	return errors.New("no interface with an address matches " + strings.Join(tried, " or ") + " (there are " + describe(host) + ")")
}

func (u *Uplink) byAddresses(host Host, addrs []netip.Addr) bool {
	for _, a := range addrs {
		if link := host.holder(a); link.Index != 0 {
			u.take(link, a)
		}
	}
	return u.Local != inet.Pair{}
}

func (u *Uplink) byName(host Host, name string) bool {
	return slices.ContainsFunc(host.Links, func(l Link) bool { return l.Name == name && u.takeLink(l) })
}

func (u *Uplink) byRegexp(host Host, re *regexp.Regexp) bool {
	for _, l := range host.Links {
		for _, p := range l.Addresses {
			if re.MatchString(p.Addr().String()) {
				u.take(l, p.Addr())
			}
		}
		if u.Local != (inet.Pair{}) {
			return true
		}
	}
	return slices.ContainsFunc(host.Links, func(l Link) bool { return re.MatchString(l.Name) && u.takeLink(l) })
}

func (u *Uplink) byDefaultRoute(host Host) bool {
	return slices.ContainsFunc(host.Routes, func(r HostRoute) bool { return r.Dst.Bits() == 0 && u.takeLink(host.link(r.Link)) })
}

// take uses a, unless its family has an address already.
func (u *Uplink) take(l Link, a netip.Addr) {
	if f := inet.FamilyOf(a); !u.Local[f].IsValid() {
		u.Local[f], u.Links[f] = a, l
	}
}

// takeLink settles on l and leaves the choice of addresses to complete.
func (u *Uplink) takeLink(l Link) bool {
	if len(l.Addresses) > 0 {
		u.Links = [2]Link{l, l}
	}
	return len(l.Addresses) > 0
}

// complete gives each family still without an address one of the chosen
// interface: a preferred one if it is there, else the best. Then it works out
// what follows from the choice.
func (u *Uplink) complete(host Host, preferred []netip.Addr) {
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
		if !u.Local[f].IsValid() {
			u.Links[f] = Link{}
			continue
		}
		l := u.Links[f]
		if l.Loopback {
			// Routed hosts keep their address here; its MTU means nothing.
			l.MTU = 1500
		}
		u.MTU = min(cmp.Or(u.MTU, l.MTU), l.MTU)
		for _, p := range l.Addresses {
			if inet.FamilyOf(p.Addr()) == f {
				u.Networks = append(u.Networks, p.Masked())
			}
		}
		for _, r := range host.Routes {
			if r.Link == l.Index && !r.Gateway.IsValid() && inet.FamilyOf(r.Dst.Addr()) == f {
				u.OnLink = append(u.OnLink, r.Dst)
			}
		}
	}
	// The addresses' own networks count even while the link is down and has no
	// routes, so that a flap does not change what the node publishes.
	u.OnLink = append(u.OnLink, u.Networks...)
	slices.SortFunc(u.OnLink, netip.Prefix.Compare)
	u.OnLink = slices.Compact(u.OnLink)

	narrow := false
	for _, r := range host.Routes {
		if mtu := cmp.Or(r.MTU, host.link(r.Link).MTU); mtu != 0 {
			u.egress = append(u.egress, egress{r.Dst, mtu})
			narrow = narrow || mtu < u.MTU
		}
	}
	if !narrow {
		u.egress = nil
	}
	slices.SortStableFunc(u.egress, func(a, b egress) int { return cmp.Compare(b.dst.Bits(), a.dst.Bits()) })
}

func (l Link) has(a netip.Addr) bool {
	return slices.ContainsFunc(l.Addresses, func(p netip.Prefix) bool { return p.Addr() == a })
}

func (h Host) link(index int) Link {
	return h.find(func(l Link) bool { return l.Index == index })
}

func (h Host) holder(a netip.Addr) Link {
	return h.find(func(l Link) bool { return l.has(a) })
}

func (h Host) find(match func(Link) bool) Link {
	if i := slices.IndexFunc(h.Links, match); i >= 0 {
		return h.Links[i]
	}
	return Link{}
}

func describe(host Host) string {
	var parts []string
	for _, l := range host.Links {
		if len(l.Addresses) > 0 && len(parts) < 8 {
			parts = append(parts, l.Name+" "+l.Addresses[0].Addr().String())
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "none with an address")
}
