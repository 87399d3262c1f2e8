package plan

import "net/netip"

// Host is what the kernel says of the node's network.
type Host struct {
	// Links are those with a usable address or a route, in kernel order.
	Links []Link
	// Routes are the main table's unicast routes that are not k3snet's.
	Routes []Route
	// ReachLink and ReachSource are how the kernel would reach the target
	// of --iface-can-reach.
	ReachLink   int32
	ReachSource netip.Addr
}

// Link is a network interface.
type Link struct {
	Index    int32
	Name     string
	MTU      int
	Loopback bool
	// StrictRP is set if the kernel drops IPv4 packets that arrive here from a
	// source that it routes elsewhere.
	StrictRP bool
	// Addresses are the usable ones, the best first.
	Addresses []netip.Prefix
}

// Route is a route of the host's.
type Route struct {
	Dst     netip.Prefix
	Gateway netip.Addr
	Link    int32
	MTU     uint32
}
