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

// findUplinks returns the candidates, the most wanted first: those of the selector
// flags, else that of the public address, else that of the Node's InternalIP, else
// the interface named previous (whose address may have changed before the Node's),
// else those with a default route.
func findUplinks(host *Host, cfg config.Node, self *Node, previous string) (found []*Uplink, err error) {
	public := inet.PairOf(slices.Concat(self.Own.Public[:], []netip.Addr{cfg.PublicIP, cfg.PublicIPv6})...)
	switch {
	case len(cfg.Interfaces) > 0 || len(cfg.InterfaceRegexps) > 0 || cfg.InterfaceCanReach.IsValid():
		found, err = host.bySelectors(cfg)
	case public != inet.Pair{}:
		found = host.byAddresses(public.List()...)
		err = fmt.Errorf("no interface has the public address %s; behind NAT, also name the interface with --iface", public.List()[0])
	default:
		found, err = host.byNode(self, previous)
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("%w (there are %s)", err, host.describe())
	}
	for _, u := range found {
		u.Public = public
		u.complete(host, slices.Concat(public[:], self.Internal))
	}
	return found, nil
}

// uplinkCache keeps the last candidates, so that a join does not look for them again.
type uplinkCache struct {
	host     *Host
	self     *Node
	previous string
	found    []*Uplink
	err      error
}

func (c *uplinkCache) find(host *Host, cfg config.Node, self *Node, previous string) ([]*Uplink, error) {
	if c.host != host || c.self != self || c.previous != previous {
		found, err := findUplinks(host, cfg, self, previous)
		*c = uplinkCache{host, self, previous, found, err}
	}
	return c.found, c.err
}

func (h *Host) byNode(self *Node, previous string) (found []*Uplink, _ error) {
	if kept := h.byAddresses(h.inherited(self)...); kept != nil {
		kept[0].inherited = true
		return kept, nil
	}
	if known := slices.Concat(h.byAddresses(self.Internal...), h.byName(previous)); len(known) > 0 {
		return known[:1], nil
	}
	if hasUsedInternalIP(self, previous) {
		// It may be on a VPN that is down. The default route would then carry
		// pod traffic over the Internet.
		return nil, fmt.Errorf("no interface has this node's addresses %v any more", self.Internal)
	}
	for _, r := range h.Defaults {
		found = append(found, byLink(h.Link(r.Link))...)
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("no interface has this node's addresses %v and there is no default route; name one with --iface",
			self.Internal)
	}
	return found, nil
}

// inherited returns the addresses that flannel took from a default route's link,
// where they are not the InternalIPs. They hold for as long as the node has them.
// A link that flannel was told to use, such as a VPN, has to be named here too.
func (h *Host) inherited(self *Node) []netip.Addr {
	o := self.Offer
	if o == nil || self.Listed {
		return nil
	}
	addrs := o.Local.List()
	holdsOne := func(r HostRoute) bool { return slices.ContainsFunc(addrs, h.Link(r.Link).has) }
	flannels := o.Flannel && self.Own.Overwrite == inet.Pair{} && slices.ContainsFunc(h.Defaults, holdsOne)
	other := func(a netip.Addr) bool { return !slices.Contains(self.Internal, a) }
	if (flannels || o.Inherited) && slices.ContainsFunc(addrs, other) {
		return addrs
	}
	return nil
}

func hasUsedInternalIP(self *Node, previous string) bool {
	if self.Listed {
		return previous != ""
	}
	internal := func(a netip.Addr) bool { return slices.Contains(self.Internal, a) }
	return self.Offer != nil && !self.Offer.Flannel && slices.ContainsFunc(self.Offer.Local[:], internal)
}

func (h *Host) bySelectors(cfg config.Node) (found []*Uplink, _ error) {
	var tried []string
	for _, name := range cfg.Interfaces {
		if a, err := netip.ParseAddr(name); err == nil {
			found = append(found, h.byAddresses(a)...)
		}
		found, tried = append(found, h.byName(name)...), append(tried, "--iface "+name)
	}
	for _, pattern := range cfg.InterfaceRegexps {
		re, err := regexp.Compile(pattern)
		if err != nil {
			return nil, fmt.Errorf("--iface-regex: %w", err)
		}
		found, tried = append(found, h.byRegexp(re)...), append(tried, "--iface-regex "+pattern)
	}
	if cfg.InterfaceCanReach.IsValid() {
		found, tried = append(found, h.byReach()...), append(tried, "--iface-can-reach "+cfg.InterfaceCanReach.String())
	}
	if len(found) == 0 {
		return nil, errors.New("no interface with an address matches " + strings.Join(tried, " or "))
	}
	return found, nil
}

// byAddresses returns one candidate, if the host has any of addrs.
func (h *Host) byAddresses(addrs ...netip.Addr) []*Uplink {
	u := &Uplink{}
	for _, a := range addrs {
		if link := h.holder(a); link.Index != 0 {
			u.take(link, a)
		}
	}
	if u.Local == (inet.Pair{}) {
		return nil
	}
	return []*Uplink{u}
}

// byLink leaves the choice of addresses to complete.
func byLink(l Link) []*Uplink {
	if len(l.Addresses) == 0 {
		return nil
	}
	return []*Uplink{{Links: [2]Link{l, l}}}
}

func (h *Host) byName(name string) []*Uplink {
	if i := slices.IndexFunc(h.Links, func(l Link) bool { return l.Name == name }); i >= 0 {
		return byLink(h.Links[i])
	}
	return nil
}

func (h *Host) byRegexp(re *regexp.Regexp) []*Uplink {
	var addressed, named []*Uplink
	for _, l := range h.Links {
		var matching []netip.Addr
		for _, p := range l.Addresses {
			if re.MatchString(p.Addr().String()) {
				matching = append(matching, p.Addr())
			}
		}
		addressed = append(addressed, h.byAddresses(inet.PairOf(matching...).List()...)...)
		if re.MatchString(l.Name) {
			named = append(named, byLink(l)...)
		}
	}
	return append(addressed, named...)
}

func (h *Host) byReach() []*Uplink {
	link := h.Link(h.ReachLink)
	// The kernel reaches the node's own addresses over loopback, and a link
	// with no address borrows one.
	if link.Loopback || len(link.Addresses) == 0 {
		link = h.holder(h.ReachSource)
	}
	found := byLink(link)
	if h.ReachSource.Is4() && link.has(h.ReachSource) {
		found[0].take(link, h.ReachSource)
	}
	return found
}

func (h *Host) describe() string {
	var parts []string
	for _, l := range h.Links {
		if len(l.Addresses) > 0 && len(parts) < 8 {
			parts = append(parts, l.Name+" "+l.Addresses[0].Addr().String())
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "none with an address")
}
