package podnet

import (
	"net/netip"

	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
)

// Node is what the daemon tells the plugin, through /run/k3snet/node.json. The
// file may hold more.
type Node struct {
	// While Ready is false, ADD waits, and then fails with Reason.
	Ready  bool   `json:"ready"`
	Reason string `json:"reason,omitempty"`

	Bridge string `json:"bridge,omitempty"`
	MTU    int    `json:"mtu,omitempty"`
	// HairpinMode is hairpin-veth, promiscuous-bridge or none.
	HairpinMode string `json:"hairpinMode,omitempty"`
	// PodCIDRs holds at most one range of each family.
	PodCIDRs []netip.Prefix `json:"podCIDRs,omitempty"`

	// Firewall is nftables or iptables.
	Firewall string `json:"firewall,omitempty"`
	// HostPortCIDRs hold the local addresses where a host port with no hostIP
	// answers. 0.0.0.0/0 and ::/0 mean all but loopback.
	HostPortCIDRs []netip.Prefix `json:"hostPortCIDRs,omitempty"`
	// HostPortLoopback lets host ports answer on 127.0.0.0/8.
	HostPortLoopback bool `json:"hostPortLoopback,omitempty"`
	// PrimaryAddresses are the addresses that HostPortPackets does not count.
	PrimaryAddresses []netip.Addr `json:"primaryAddresses,omitempty"`

	BigTCP bool `json:"bigTCP,omitempty"`
	// Reclaim lets Repair free dead leases and take on another plugin's ports.
	// It must be false while that plugin's conflist is in force.
	Reclaim bool `json:"reclaim,omitempty"`
}

func (n Node) settings() layout.PodSettings {
	return layout.PodSettings{
		Ready: n.Ready, Reason: n.Reason, Bridge: n.Bridge, MTU: n.MTU, HairpinMode: n.HairpinMode, PodCIDRs: n.PodCIDRs,
		Firewall: n.Firewall, HostPortCIDRs: n.HostPortCIDRs, HostPortLoopback: n.HostPortLoopback,
		PrimaryAddresses: n.PrimaryAddresses, BigTCP: n.BigTCP, Reclaim: n.Reclaim,
	}
}

// ReadNode reads node.json. The error wraps fs.ErrNotExist if there is none.
func ReadNode() (Node, error) {
	s, err := pods.ReadSettings()
	return Node{
		Ready: s.Ready, Reason: s.Reason, Bridge: s.Bridge, MTU: s.MTU, HairpinMode: s.HairpinMode, PodCIDRs: s.PodCIDRs,
		Firewall: s.Firewall, HostPortCIDRs: s.HostPortCIDRs, HostPortLoopback: s.HostPortLoopback,
		PrimaryAddresses: s.PrimaryAddresses, BigTCP: s.BigTCP, Reclaim: s.Reclaim,
	}, err
}
