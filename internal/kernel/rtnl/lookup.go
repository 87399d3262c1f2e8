package rtnl

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Flow is a packet to ask the kernel about. Only To must be set.
type Flow struct {
	From, To netip.Addr
	// In is the link that a forwarded packet arrives on.
	In int
	// Out passes over the routes of all other links.
	Out int
}

// PathTo asks how a packet to a would leave: by which link and gateway, and from
// which source. It fails if there is no way.
func (c *Conn) PathTo(a netip.Addr) (Route, error) {
	path, _, err := c.lookUp(Flow{To: a}, 0)
	return path, err
}

// RouteTo returns the route that a packet to a would match. It is cheaper than
// PathTo, where IPv6 picks a source from among all links.
func (c *Conn) RouteTo(a netip.Addr) (Route, error) {
	r, _, err := c.lookUp(Flow{To: a}, unix.RTM_F_FIB_MATCH)
	return r, err
}

// Match returns the route that a flow would match, in whichever table the rules
// lead to, once for each of its next hops. It fails if there is no way.
func (c *Conn) Match(f Flow) (hops []Route, _ error) {
	r, reply, err := c.lookUp(f, unix.RTM_F_FIB_MATCH)
	if err != nil {
		return nil, err
	}
	const nexthopID = 30 // RTA_NH_ID
	for kind, v := range kernel.Attributes(reply, unix.SizeofRtMsg) {
		// With nexthop_compat_mode off, a route names only its nexthop object.
		if kind == nexthopID && r.Link == 0 {
			return c.hopsOfObject(r, u32(v))
		}
		for kind == unix.RTA_MULTIPATH && len(v) > 0 {
			r.Link, r.Gateway, v = nextHop(v)
			hops = append(hops, r)
		}
	}
	if len(hops) == 0 {
		hops = append(hops, r)
	}
	return hops, nil
}

// hopsOfObject returns r by way of a nexthop object, or of each member of a group.
func (c *Conn) hopsOfObject(r Route, id uint32) (hops []Route, _ error) {
	reply, err := c.ask(unix.RTM_GETNEXTHOP, 0, appendUint32(make([]byte, unix.SizeofNhmsg), unix.NHA_ID, id))
	if err != nil {
		return nil, fmt.Errorf("look up the next hop %d: %w", id, err)
	}
	var members []uint32
	for kind, v := range kernel.Attributes(reply, unix.SizeofNhmsg) {
		switch kind {
		case unix.NHA_OIF:
			r.Link = intOf(v)
		case unix.NHA_GATEWAY:
			r.Gateway = addrOf(v)
		case unix.NHA_GROUP:
			for member := range slices.Chunk(v, unix.SizeofNexthopGrp) {
				members = append(members, u32(member))
			}
		}
	}
	if members == nil {
		return []Route{r}, nil
	}
	for _, member := range members { // the kernel lets no group hold another
		hop, err := c.hopsOfObject(r, member)
		if err != nil {
			return nil, err
		}
		hops = append(hops, hop...)
	}
	return hops, nil
}

func (c *Conn) lookUp(f Flow, flags uint32) (_ Route, reply []byte, _ error) {
	if f.To.Is4() {
		flags |= unix.RTM_F_LOOKUP_TABLE // else each route passes for the main table's
	}
	b := native.AppendUint32([]byte{family(f.To), uint8(f.To.BitLen()), uint8(f.From.BitLen()), 0, 0, 0, 0, 0}, flags)
	b = appendAttribute(b, unix.RTA_DST, f.To.AsSlice())
	if f.From.IsValid() {
		b = appendAttribute(b, unix.RTA_SRC, f.From.AsSlice())
	}
	b = appendUint32(appendUint32(b, unix.RTA_IIF, uint32(f.In)), unix.RTA_OIF, uint32(f.Out))
	reply, err := c.ask(unix.RTM_GETROUTE, 0, b)
	if err != nil {
		return Route{}, nil, fmt.Errorf("look up the route to %s: %w", f.To, err)
	}
	r, ok := parseRoute(reply)
	if !ok {
		return Route{}, nil, kernel.ErrMalformed
	}
	return r, reply, nil
}

// Rule is a rule of policy routing, as far as is needed to name one.
type Rule struct {
	Priority uint32
	// Table is zero unless the rule looks one up. Rejects is set if it ends the search.
	Table   uint32
	Rejects bool
	// From and To are zero if any address will do.
	From, To netip.Prefix
	// Marked is set if it is only for packets with a mark, and Inverted for "not".
	Marked, Inverted bool
}

// MayMatch reports whether the rule's addresses admit a flow that has no mark.
func (r Rule) MayMatch(f Flow) bool {
	admits := func(p netip.Prefix, a netip.Addr) bool { return !p.IsValid() || p.Contains(a) }
	return r.Inverted || admits(r.From, f.From) && admits(r.To, f.To) && !r.Marked
}

// Rules returns a family's in their order. A kernel without policy routing has none.
func (c *Conn) Rules(f inet.Family) ([]Rule, error) {
	header := make([]byte, unix.SizeofRtMsg)
	header[0] = [2]uint8{unix.AF_INET, unix.AF_INET6}[f]
	rules, err := list(c, query{kind: unix.RTM_GETRULE, body: header}, parseRule)
	if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) && !errors.Is(err, unix.EOPNOTSUPP) {
		return nil, fmt.Errorf("list the routing rules: %w", err)
	}
	return rules, nil
}

// parseRule reads a struct fib_rule_hdr, which is laid out like a route's.
func parseRule(body []byte) (r Rule, ok bool) {
	if len(body) < unix.SizeofRtMsg {
		return r, false
	}
	r = Rule{Rejects: body[7] >= unix.FR_ACT_BLACKHOLE, Inverted: u32(body[8:])&unix.FIB_RULE_INVERT != 0}
	for kind, v := range kernel.Attributes(body, unix.SizeofRtMsg) {
		switch kind {
		case unix.FRA_PRIORITY:
			r.Priority = u32(v)
		case unix.FRA_TABLE:
			r.Table = u32(v)
		case unix.FRA_DST:
			r.To = netip.PrefixFrom(addrOf(v), int(body[1]))
		case unix.FRA_SRC:
			r.From = netip.PrefixFrom(addrOf(v), int(body[2]))
		case unix.FRA_FWMARK:
			r.Marked = u32(v) != 0
		}
	}
	return r, true
}

// nextHop reads the first of a list of struct rtnexthop.
func nextHop(hops []byte) (link int, via netip.Addr, rest []byte) {
	if len(hops) < unix.SizeofRtNexthop {
		return 0, via, nil
	}
	size := min(max(int(native.Uint16(hops)), unix.SizeofRtNexthop), len(hops))
	for kind, v := range kernel.Attributes(hops[:size], unix.SizeofRtNexthop) {
		via = cmp.Or(gateway(kind, v), via)
	}
	return intOf(hops[4:]), via, hops[size:]
}
