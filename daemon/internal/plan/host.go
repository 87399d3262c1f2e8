package plan

import "net/netip"

// Host is what the kernel says of the node's network.
type Host struct {
	// Links are those with a usable address or a route, in kernel order.
	Links []Link
	// Routes are the main table's unicast ones.
	Routes []HostRoute
	// ReachLink and ReachSource are how the kernel would reach the target
	// of --iface-can-reach.
	ReachLink   int
	ReachSource netip.Addr
}

// Link is a network interface.
type Link struct {
	Index    int
	Name     string
	MTU      int
	Loopback bool
	// StrictRP is set if the kernel drops IPv4 packets that arrive here from a
	// source that it routes elsewhere.
	StrictRP bool
	// Addresses are the usable ones, the best first.
	Addresses []netip.Prefix
}

// HostRoute is a route that is not k3snet's.
type HostRoute struct {
	Dst     netip.Prefix
	Gateway netip.Addr
	Link    int
	MTU     int
}
