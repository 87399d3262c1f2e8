package layout

import "net/netip"

// PodSettings is what the daemon tells the plugin, through /run/k3snet/node.json.
type PodSettings struct {
	// While Ready is false, ADD waits, and then fails with Reason.
	Ready  bool   `json:"ready"`
	Reason string `json:"reason,omitempty"`
	// WasReady is set while Ready is false on a node that has been open since it started.
	WasReady bool `json:"wasReady,omitempty"`

	Bridge string `json:"bridge,omitempty"`
	MTU    int    `json:"mtu,omitempty"`
	// HairpinMode is hairpin-veth, promiscuous-bridge or none.
	HairpinMode string `json:"hairpinMode,omitempty"`
	// PodCIDRs holds at most one range of each family.
	PodCIDRs []netip.Prefix `json:"podCIDRs,omitempty"`
	// ClusterCIDRs each get a route in a new pod, which outlasts a change of its default route.
	ClusterCIDRs []netip.Prefix `json:"clusterCIDRs,omitempty"`

	// Firewall is nftables or iptables.
	Firewall string `json:"firewall,omitempty"`
	// IPTables is nft or legacy, if host ports belong in that flavour of iptables
	// whatever the firewall.
	IPTables string `json:"iptables,omitempty"`
	// HostPortCIDRs hold the local addresses where a host port with no hostIP
	// answers. 0.0.0.0/0 and ::/0 mean all but loopback.
	HostPortCIDRs []netip.Prefix `json:"hostPortCIDRs,omitempty"`
	// HostPortLoopback lets host ports answer on 127.0.0.0/8.
	HostPortLoopback bool `json:"hostPortLoopback,omitempty"`
	// PrimaryAddresses are the addresses that HostPortPackets does not count.
	PrimaryAddresses []netip.Addr `json:"primaryAddresses,omitempty"`

	BigTCP bool `json:"bigTCP,omitempty"`
	// Clsact gives a new port that qdisc, for the fast path. Adding it to a running pod can lose packets.
	Clsact bool `json:"clsact,omitempty"`
	// Reclaim lets Repair free dead leases and take on another plugin's ports.
	// It must be false while that plugin's conflist is in force.
	Reclaim bool `json:"reclaim,omitempty"`
}
