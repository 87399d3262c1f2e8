package rtnl

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Route is a route of either family.
type Route struct {
	Dst netip.Prefix
	// Gateway may be of the other family than Dst.
	Gateway netip.Addr
	// Source is the preferred source address, if there is one.
	Source netip.Addr
	// Link is zero unless Type is unicast. A multipath route has its first.
	Link int
	// Table is zero for the main table.
	Table    uint32
	Metric   uint32
	MTU      uint32
	Type     uint8
	Protocol uint8
	OnLink   bool
}

func (r Route) String() string {
	if r.Gateway.IsValid() {
		return fmt.Sprintf("route to %s via %s", r.Dst, r.Gateway)
	}
	return fmt.Sprintf("route to %s", r.Dst)
}

func (r Route) encode(b []byte, remove bool) (netlink.HeaderType, []byte) {
	kind, scope := netlink.HeaderType(unix.RTM_NEWROUTE), uint8(unix.RT_SCOPE_UNIVERSE)
	switch {
	case remove:
		kind, scope = unix.RTM_DELROUTE, unix.RT_SCOPE_NOWHERE
	case r.Type == unix.RTN_UNICAST && !r.Gateway.IsValid():
		scope = unix.RT_SCOPE_LINK
	}
	var flags uint32
	if r.OnLink {
		flags = unix.RTNH_F_ONLINK
	}
	dst := r.Dst.Addr()
	b = append(b, family(dst), uint8(r.Dst.Bits()), 0, 0, unix.RT_TABLE_MAIN, r.Protocol, scope, r.Type)
	b = appendAttribute(native.AppendUint32(b, flags), unix.RTA_DST, dst.AsSlice())
	b = appendUint32(b, unix.RTA_PRIORITY, r.Metric)
	if r.Table != 0 {
		b = appendUint32(b, unix.RTA_TABLE, r.Table)
	}
	if r.Link != 0 {
		b = appendUint32(b, unix.RTA_OIF, uint32(r.Link))
	}
	if r.Source.IsValid() {
		b = appendAttribute(b, unix.RTA_PREFSRC, r.Source.AsSlice())
	}
	switch {
	case !r.Gateway.IsValid():
	case r.Gateway.Is4() == dst.Is4():
		b = appendAttribute(b, unix.RTA_GATEWAY, r.Gateway.AsSlice())
	default:
		b = appendAttribute(b, unix.RTA_VIA, append(native.AppendUint16(nil, uint16(family(r.Gateway))), r.Gateway.AsSlice()...))
	}
	if r.MTU != 0 && !remove {
		metrics := appendUint32(nil, unix.RTAX_MTU, r.MTU)
		if dst.Is6() {
			// Older kernels forward IPv6 by a route's MTU only if it is locked.
			metrics = appendUint32(metrics, unix.RTAX_LOCK, 1<<unix.RTAX_MTU)
		}
		b = appendAttribute(b, unix.RTA_METRICS, metrics)
	}
	return kind, b
}

// ParseRoute reads a route message. ok is false outside the main table.
func ParseRoute(body []byte) (r Route, ok bool) {
	if len(body) < unix.SizeofRtMsg || body[4] != unix.RT_TABLE_MAIN {
		return r, false
	}
	return ParseAnyRoute(body)
}

// ParseAnyRoute reads a route message of any table. ok is false for a cached path.
func ParseAnyRoute(body []byte) (r Route, ok bool) {
	r, ok = parseRoute(body)
	if r.Type != unix.RTN_UNICAST {
		r.Link = 0 // IPv6 reports the loopback device
	}
	return r, ok && u32(body[8:])&unix.RTM_F_CLONED == 0
}

func parseRoute(body []byte) (r Route, ok bool) {
	if len(body) < unix.SizeofRtMsg || body[0] != unix.AF_INET && body[0] != unix.AF_INET6 {
		return r, false
	}
	dst := netip.IPv4Unspecified()
	if body[0] == unix.AF_INET6 {
		dst = netip.IPv6Unspecified()
	}
	r = Route{Table: uint32(body[4]), Protocol: body[5], Type: body[7], OnLink: u32(body[8:])&unix.RTNH_F_ONLINK != 0}
	for kind, v := range kernel.Attributes(body, unix.SizeofRtMsg) {
		switch kind {
		case unix.RTA_DST:
			dst = addrOf(v)
		case unix.RTA_GATEWAY, unix.RTA_VIA:
			r.Gateway = gateway(kind, v)
		case unix.RTA_PREFSRC:
			r.Source = addrOf(v)
		case unix.RTA_OIF:
			r.Link = intOf(v)
		case unix.RTA_TABLE:
			r.Table = u32(v)
		case unix.RTA_PRIORITY:
			r.Metric = u32(v)
		case unix.RTA_METRICS:
			for kind, v := range kernel.Attributes(v, 0) {
				if kind == unix.RTAX_MTU {
					r.MTU = u32(v)
				}
			}
		case unix.RTA_MULTIPATH:
			r.Link, r.Gateway, _ = nextHop(v)
		}
	}
	if r.Table == unix.RT_TABLE_MAIN {
		r.Table = 0
	}
	r.Dst = netip.PrefixFrom(dst, int(body[1]))
	return r, true
}

func gateway(kind uint16, v []byte) netip.Addr {
	switch {
	case kind == unix.RTA_GATEWAY:
		return addrOf(v)
	case kind == unix.RTA_VIA && len(v) > 2:
		return addrOf(v[2:])
	}
	return netip.Addr{}
}

// Routes returns those routes of the main table that keep accepts. If the dump is
// interrupted, keep sees routes again.
func (c *Conn) Routes(keep func(Route) bool) ([]Route, error) { return c.routes(0, ParseRoute, keep) }

// AllRoutes is Routes for all tables.
func (c *Conn) AllRoutes(keep func(Route) bool) ([]Route, error) {
	return c.routes(0, ParseAnyRoute, keep)
}

// RoutesOf returns the main table's routes of one protocol. The kernel sends no others.
func (c *Conn) RoutesOf(protocol uint8) ([]Route, error) {
	return c.routes(protocol, ParseRoute, func(r Route) bool { return r.Protocol == protocol })
}

func (c *Conn) routes(protocol uint8, parse func([]byte) (Route, bool), keep func(Route) bool) ([]Route, error) {
	// With no family the kernel dumps each that it has.
	q := query{kind: unix.RTM_GETROUTE, body: make([]byte, unix.SizeofRtMsg), counted: true}
	q.body[5] = protocol
	return list(c, q, func(body []byte) (Route, bool) {
		r, ok := parse(body)
		return r, ok && keep(r)
	})
}

// AddRoute adds a route, unless there is one with its destination and metric.
func (c *Conn) AddRoute(r Route) (added bool, err error) { return c.addRoute(r, netlink.Excl) }

// AddRouteBeside adds a route even then. In IPv4 the new one wins; in IPv6 they share the traffic.
func (c *Conn) AddRouteBeside(r Route) error {
	_, err := c.addRoute(r, 0)
	return err
}

func (c *Conn) addRoute(r Route, flags netlink.HeaderFlags) (added bool, err error) {
	kind, body := r.encode(nil, false)
	err = c.change(kind, netlink.Create|flags, body)
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return false, fmt.Errorf("add the %s: %w", r, err)
	}
	return err == nil, nil
}

// DeleteBroadcastRoute stops a from being a broadcast address, if it is one.
// Before Linux 5.14 the first address of every subnet is.
func (c *Conn) DeleteBroadcastRoute(a netip.Addr) error {
	kind, body := Route{Dst: inet.Single(a), Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_BROADCAST}.encode(nil, true)
	if err := c.change(kind, 0, body); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("remove the broadcast route to %s: %w", a, err)
	}
	return nil
}
