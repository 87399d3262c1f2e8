package rtnl

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Protocol marks the routes that k3snet owns.
const Protocol = 107

// Route is a route of the main table.
type Route struct {
	Dst netip.Prefix
	// Gateway may be of the other family than Dst.
	Gateway netip.Addr
	// Link is zero for a route that rejects. A multipath route has its first.
	Link     int32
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

func (Route) types() (add, remove uint16) { return unix.RTM_NEWROUTE, unix.RTM_DELROUTE }

func family(a netip.Addr) uint8 {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func (r Route) encode(b []byte, remove bool) []byte {
	scope := uint8(unix.RT_SCOPE_UNIVERSE)
	switch {
	case remove:
		scope = unix.RT_SCOPE_NOWHERE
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
	if r.Link != 0 {
		b = appendUint32(b, unix.RTA_OIF, uint32(r.Link))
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
	return b
}

// ParseRoute reads a route message. ok is false outside the main table.
func ParseRoute(body []byte) (r Route, ok bool) {
	if len(body) < unix.SizeofRtMsg || body[4] != unix.RT_TABLE_MAIN {
		return r, false
	}
	flags := native.Uint32(body[8:])
	dst := netip.IPv4Unspecified()
	switch {
	case flags&unix.RTM_F_CLONED != 0:
		return r, false
	case body[0] == unix.AF_INET6:
		dst = netip.IPv6Unspecified()
	case body[0] != unix.AF_INET:
		return r, false
	}
	r = Route{Protocol: body[5], Type: body[7], OnLink: flags&unix.RTNH_F_ONLINK != 0}
	for typ, value := range Attributes(body, unix.SizeofRtMsg) {
		switch typ {
		case unix.RTA_DST:
			dst, _ = netip.AddrFromSlice(value)
		case unix.RTA_GATEWAY, unix.RTA_VIA:
			r.Gateway = gateway(typ, value)
		case unix.RTA_OIF:
			r.Link = int32(native.Uint32(value))
		case unix.RTA_PRIORITY:
			r.Metric = native.Uint32(value)
		case unix.RTA_METRICS:
			for typ, value := range Attributes(value, 0) {
				if typ == unix.RTAX_MTU {
					r.MTU = native.Uint32(value)
				}
			}
		case unix.RTA_MULTIPATH:
			r.Link = int32(native.Uint32(value[4:]))
			for typ, value := range Attributes(value[:native.Uint16(value)], unix.SizeofRtNexthop) {
				if typ == unix.RTA_GATEWAY || typ == unix.RTA_VIA {
					r.Gateway = gateway(typ, value)
				}
			}
		}
	}
	if r.Type != unix.RTN_UNICAST {
		r.Link = 0 // IPv6 reports the loopback device
	}
	r.Dst = netip.PrefixFrom(dst, int(body[1]))
	return r, true
}

func gateway(typ uint16, value []byte) netip.Addr {
	if typ == unix.RTA_VIA {
		value = value[2:]
	}
	a, _ := netip.AddrFromSlice(value)
	return a
}

// Routes returns those routes of the main table that keep accepts.
func (c *Conn) Routes(keep func(Route) bool) ([]Route, error) {
	// With no family the kernel dumps each that it has.
	return collect(c, unix.RTM_GETROUTE, make([]byte, unix.SizeofRtMsg), ParseRoute, keep)
}

// collect dumps a table, again if it changed meanwhile.
func collect[E any](c *Conn, typ uint16, header []byte, parse func([]byte) (E, bool), keep func(E) bool) ([]E, error) {
	for range 5 {
		var all []E
		err := c.dump(typ, header, func(body []byte) {
			if e, ok := parse(body); ok && keep(e) {
				all = append(all, e)
			}
		})
		if !errors.Is(err, ErrInterrupted) {
			return all, err
		}
	}
	return nil, ErrInterrupted
}
