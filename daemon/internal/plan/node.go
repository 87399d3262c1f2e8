package plan

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// Node is what k3snet keeps of a Node. It is never changed once stored.
type Node struct {
	Name string
	UID  string
	// Created is in Unix seconds. Arrival orders Nodes that were created in
	// the same second, as far as this daemon saw them come.
	Created  int64
	Arrival  uint64
	Deleting bool

	// PodCIDRs are those of the spec.
	PodCIDRs []netip.Prefix
	Internal []netip.Addr
	External []netip.Addr

	// Offer is nil until the node has published one.
	Offer *Offer
	// Groups are the multicast groups that its pods are in.
	Groups []netip.Addr
	// Listed marks an entry of the nodes file. Its Offer has only what the
	// file can say; the rest is taken to be like this node's.
	Listed bool
	// Junk says why the Node's annotations cannot be used.
	Junk string

	// Own is set on this node alone.
	Own *Own

	// Digest covers the fields that we use, to pass over other updates.
	Digest uint64
}

// Own is what matters only on this daemon's Node.
type Own struct {
	// Annotations are those under flannel's prefix and ours.
	Annotations map[string]string
	// Labels are those under k3snet.io/.
	Labels map[string]string
	// Public and Overwrite are the operator's node-public-ip and
	// public-ip-overwrite annotations. Problem names one that is malformed.
	Public    inet.Pair
	Overwrite inet.Pair
	Problem   string
	// Unavailable and Reason are those of the NetworkUnavailable condition.
	Unavailable string
	Reason      string
}

// Path is a way for pod traffic to travel between two nodes.
type Path string

// The paths.
const (
	WireGuard Path = "wireguard"
	VXLAN     Path = "vxlan"
	Direct    Path = "direct"
	// External leaves routing to the network.
	External Path = "external"
	// Probed is Direct, for as long as probes show that it works.
	Probed Path = "probed"
	// Proving says that the node stays on VXLAN until WireGuard's handshake has succeeded.
	Proving Path = "proving"
)

// Untunnelled reports whether pod addresses travel over the underlay as they are.
func (p Path) Untunnelled() bool { return p == Direct || p == External }

// Offer is what a node tells its peers about how to reach its pods.
type Offer struct {
	// Paths are those that the node accepts, the most wanted first.
	Paths []Path
	// BackendType is flannel's name for the backend.
	BackendType string
	// Flannel is set if flannel published the offer. It says nothing on
	// ports, MTU or links, and has one tunnel for each pod family.
	Flannel bool

	// Public is where tunnels go; Local is on the node's uplink.
	Public inet.Pair
	Local  inet.Pair
	// Inherited is set if Local is flannel's choice, kept in place of the InternalIP.
	Inherited bool
	// OnLink is what the node reaches with no router. Empty means unknown.
	OnLink []netip.Prefix
	// MTU is the uplink's. Zero means unknown.
	MTU      int
	PodCIDRs []netip.Prefix

	VNI       int
	VXLANPort int
	MACs      [2]inet.MAC

	WireGuardKey   string
	WireGuardPorts [2]int
}

// Accepts reports whether the node takes traffic over p.
func (o *Offer) Accepts(p Path) bool { return slices.Contains(o.Paths, p) }

// encrypted reports whether pod traffic must never travel in clear.
func (o *Offer) encrypted() bool { return len(o.Paths) == 1 && o.Paths[0] == WireGuard }

// Ranges returns the Node's podCIDRs: the spec's, or else those that it
// published.
func (n *Node) Ranges() []netip.Prefix {
	if len(n.PodCIDRs) == 0 && n.Offer != nil {
		return n.Offer.PodCIDRs
	}
	return n.PodCIDRs
}

// Addresses returns every address that the node is known by.
func (n *Node) Addresses() []netip.Addr {
	all := append(append(make([]netip.Addr, 0, 4), n.Internal...), n.External...)
	if n.Offer != nil {
		for _, a := range [...]netip.Addr{n.Offer.Public[inet.IPv4], n.Offer.Public[inet.IPv6], n.Offer.Local[inet.IPv4], n.Offer.Local[inet.IPv6]} {
			if a.IsValid() && !slices.Contains(all, a) {
				all = append(all, a)
			}
		}
	}
	return all
}

// Endpoints returns the addresses that packets for the node's pods may be sent to.
func (n *Node) Endpoints() []netip.Addr {
	switch {
	case n.Offer == nil:
		return nil
	case n.Offer.Local == n.Offer.Public:
		return n.Offer.Public.List()
	}
	all := append(n.Offer.Public.List(), n.Offer.Local.List()...)
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}

// MaxOnLink bounds Offer.OnLink.
const MaxOnLink = 16
