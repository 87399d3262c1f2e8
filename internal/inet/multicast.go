package inet

import "net/netip"

// GroupMAC returns where a multicast group's frames are addressed to.
func GroupMAC(group netip.Addr) MAC {
	b := group.As16()
	if group.Is4() {
		return MAC{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	}
	return MAC{0x33, 0x33, b[12], b[13], b[14], b[15]}
}

// Multicast has all groups, by family.
var Multicast = [2]netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

// NodeGroups stay on their node: those that bridges do not follow, and those of neighbour discovery and of routers.
var NodeGroups = []netip.Prefix{
	netip.MustParsePrefix("224.0.0.0/24"), netip.MustParsePrefix("ff02::/121"), netip.MustParsePrefix("ff02::1:ff00:0/104"),
	netip.MustParsePrefix("ff00::/15"),
}

// IsClusterGroup reports whether a is a group that is carried between nodes.
func IsClusterGroup(a netip.Addr) bool {
	return Multicast[FamilyOf(a)].Contains(a) && !Contains(NodeGroups, a)
}
