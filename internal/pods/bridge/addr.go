package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

func family(a netip.Addr) byte {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// addrHeader is a struct ifaddrmsg.
func addrHeader(family, bits, flags byte, index int) []byte {
	return native.AppendUint32([]byte{family, bits, flags, 0}, uint32(index))
}

func parseAddr(b []byte) netip.Prefix {
	var a netip.Addr
	for kind, v := range attrs(b, unix.SizeofIfAddrmsg) {
		if kind == unix.IFA_LOCAL || kind == unix.IFA_ADDRESS && !a.IsValid() {
			a, _ = netip.AddrFromSlice(v)
		}
	}
	return netip.PrefixFrom(a, int(b[1]))
}

func (c *Conn) addresses(index int, filter []byte) ([]netip.Prefix, error) {
	var all []netip.Prefix
	// One family at a time: a dump of all of them drops the filters' errors.
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		list, err := dump(c, unix.RTM_GETADDR, parseAddr, addrHeader(family, 0, 0, index), filter)
		// The kernel flags a change on any link, but one link's few addresses
		// fit in one message, which is consistent.
		if family == unix.AF_INET6 && errors.Is(err, unix.EOPNOTSUPP) {
			break // a kernel without IPv6
		} else if err != nil && !errors.Is(err, errInterrupted) {
			return nil, err
		}
		for _, p := range list {
			if p.IsValid() && (p.Addr().Is4() == (family == unix.AF_INET)) && !slices.Contains(all, p) {
				all = append(all, p)
			}
		}
	}
	return all, nil
}

// Addresses returns a link's addresses; those of all links for the zero Link.
func (c *Conn) Addresses(l Link) ([]netip.Prefix, error) {
	list, err := c.addresses(l.Index, nil)
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", l.Name, err)
	}
	return list, nil
}

// FarAddresses returns the addresses at the pod's end of a veth, but for IPv6
// link-local ones. It does not enter the pod's namespace.
func (c *Conn) FarAddresses(veth Link) ([]netip.Addr, error) {
	var filter []byte
	if veth.NetNSID >= 0 {
		filter = attrInt(unix.IFA_TARGET_NETNSID, veth.NetNSID)
	}
	list, err := c.addresses(veth.Peer, filter)
	if err != nil {
		return nil, fmt.Errorf("list the addresses behind %s: %w", veth.Name, err)
	}
	var addrs []netip.Addr
	for _, p := range list {
		if !isLinkLocal6(p) {
			addrs = append(addrs, p.Addr())
		}
	}
	return addrs, nil
}

func isLinkLocal6(p netip.Prefix) bool { return p.Addr().Is6() && p.Addr().IsLinkLocalUnicast() }

// linkLocal returns the address that the kernel would derive from mac.
func linkLocal(mac net.HardwareAddr) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom16([16]byte{0: 0xfe, 0x80,
		8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}), 64)
}

func (c *Conn) addAddress(l Link, p netip.Prefix) error {
	var flags byte
	var broadcast []byte
	if p.Addr().Is4() {
		b := p.Addr().AsSlice()
		for i, mask := range net.CIDRMask(p.Bits(), 32) {
			b[i] |= ^mask
		}
		broadcast = attr(unix.IFA_BROADCAST, b)
	} else {
		flags = unix.IFA_F_NODAD
	}
	err := c.change(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_EXCL,
		addrHeader(family(p.Addr()), byte(p.Bits()), flags, l.Index), attr(unix.IFA_LOCAL, p.Addr().AsSlice()), broadcast)
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add address %s to %s: %w", p, l.Name, err)
	}
	return nil
}

func (c *Conn) deleteAddress(l Link, p netip.Prefix) error {
	err := c.change(unix.RTM_DELADDR, 0, addrHeader(family(p.Addr()), byte(p.Bits()), 0, l.Index),
		attr(unix.IFA_LOCAL, p.Addr().AsSlice()), attr(unix.IFA_ADDRESS, p.Addr().AsSlice()))
	if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove address %s from %s: %w", p, l.Name, err)
	}
	return nil
}

// Route is a route as the kernel reports it.
type Route struct {
	To    netip.Prefix
	Via   netip.Addr
	Index int
	local bool
}

// routeHeader is a struct rtmsg.
func routeHeader(to netip.Prefix, table, protocol, scope, kind byte) []byte {
	return []byte{family(to.Addr()), byte(to.Bits()), 0, 0, table, protocol, scope, kind, 0, 0, 0, 0}
}

// DefaultRoute returns the prefix that holds every address of a's family.
func DefaultRoute(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, 0).Masked() }

func parseRoute(b []byte) Route {
	r := Route{local: b[7] == unix.RTN_LOCAL}
	to := netip.IPv6Unspecified()
	if b[0] == unix.AF_INET {
		to = netip.IPv4Unspecified()
	}
	for kind, v := range attrs(b, unix.SizeofRtMsg) {
		switch kind {
		case unix.RTA_DST:
			to, _ = netip.AddrFromSlice(v)
		case unix.RTA_GATEWAY:
			r.Via, _ = netip.AddrFromSlice(v)
		case unix.RTA_OIF:
			r.Index = int(u32(v))
		}
	}
	r.To = netip.PrefixFrom(to, int(b[1]))
	return r
}

// routeTo returns the route that a packet to a takes; zero if there is none.
func (c *Conn) routeTo(a netip.Addr) (r Route) {
	header := routeHeader(netip.PrefixFrom(a, a.BitLen()), 0, 0, 0, 0)
	// Otherwise IPv6 also picks a source address, from among all links.
	native.PutUint32(header[8:], unix.RTM_F_FIB_MATCH)
	_ = c.query(unix.RTM_GETROUTE, 0, func(b []byte) { r = parseRoute(b) }, header, attr(unix.RTA_DST, a.AsSlice()))
	return r
}

// Routes returns the routes of all tables and families.
func (c *Conn) Routes() ([]Route, error) {
	routes, err := dump(c, unix.RTM_GETROUTE, parseRoute, make([]byte, unix.SizeofRtMsg))
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	return routes, nil
}

// addDefaultRoute reports false if there is a default route already.
func (c *Conn) addDefaultRoute(l Link, via netip.Addr) (bool, error) {
	return c.addRoute(l, DefaultRoute(via), unix.RTPROT_BOOT, unix.RT_SCOPE_UNIVERSE, attr(unix.RTA_GATEWAY, via.AsSlice()))
}

// addSubnetRoute puts back the route that the kernel made for an address.
func (c *Conn) addSubnetRoute(l Link, p netip.Prefix) (bool, error) {
	if p.Addr().Is4() {
		return c.addRoute(l, p.Masked(), unix.RTPROT_KERNEL, unix.RT_SCOPE_LINK, attr(unix.RTA_PREFSRC, p.Addr().AsSlice()))
	}
	return c.addRoute(l, p.Masked(), unix.RTPROT_KERNEL, unix.RT_SCOPE_UNIVERSE, attrInt(unix.RTA_PRIORITY, 256))
}

func (c *Conn) addRoute(l Link, to netip.Prefix, protocol, scope byte, more []byte) (bool, error) {
	err := c.change(unix.RTM_NEWROUTE, unix.NLM_F_CREATE|unix.NLM_F_EXCL,
		routeHeader(to, unix.RT_TABLE_MAIN, protocol, scope, unix.RTN_UNICAST),
		attr(unix.RTA_DST, to.Addr().AsSlice()), attrInt(unix.RTA_OIF, l.Index), more)
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return false, fmt.Errorf("add route %s on %s: %w", to, l.Name, err)
	}
	return err == nil, nil
}

// seedNeighbour tells the kernel a MAC that it would otherwise ask every port
// of the bridge for. The entry is checked and aged like a learnt one, and
// losing it costs only that broadcast.
func (c *Conn) seedNeighbour(l Link, a netip.Addr, mac net.HardwareAddr) {
	_ = c.change(unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_REPLACE, neighbourHeader(family(a), l, unix.NUD_STALE, 0),
		attr(unix.NDA_DST, a.AsSlice()), attr(unix.NDA_LLADDR, mac))
}

// seedPort likewise tells the bridge which port a MAC is behind.
func (c *Conn) seedPort(port Link, mac net.HardwareAddr) {
	_ = c.change(unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_EXCL, neighbourHeader(unix.AF_BRIDGE, port, unix.NUD_REACHABLE, unix.NTF_MASTER),
		attr(unix.NDA_LLADDR, mac))
}

// neighbourHeader is a struct ndmsg.
func neighbourHeader(family byte, l Link, state uint16, flags byte) []byte {
	header := native.AppendUint32([]byte{family, 0, 0, 0}, uint32(l.Index))
	return append(native.AppendUint16(header, state), flags, 0)
}
