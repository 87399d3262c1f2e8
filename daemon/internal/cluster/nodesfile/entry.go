// Package nodesfile reads the list of nodes for clusters without Kubernetes.
package nodesfile

import "net/netip"

// Entry is one node of the file.
type Entry struct {
	Name      string
	Addresses []netip.Addr
	PodCIDRs  []netip.Prefix
	// PublicAddresses are where peers send to, for a node behind NAT.
	PublicAddresses []netip.Addr
	// WireGuardKey is the node's public key, in base64.
	WireGuardKey string
	// WireGuardPort is zero for the reader's own port.
	WireGuardPort int
}
