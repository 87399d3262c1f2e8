// Package plan works out what the node should be, from the configuration, the
// Nodes and the host's uplink. It touches nothing.
package plan

import (
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Input is all that a plan depends on.
type Input struct {
	Config *config.Config
	Self   *Node
	// Nodes are sorted by name. An entry with Self's name is passed over.
	Nodes  []*Node
	Uplink *Uplink
	// APIServer, if set, is an address that no podCIDR may cover.
	APIServer netip.Addr
	// WireGuardKey is this node's public key.
	WireGuardKey string
	// MACs, where set, are kept for the VXLAN devices.
	MACs [2]inet.MAC
	// Adopted is set while a VXLAN device of flannel's is in use.
	Adopted bool
	// Proven holds the podCIDRs whose direct path the probes vouch for.
	Proven map[netip.Prefix]bool
}

// Plan is the wanted state of the node. It is never changed once made.
type Plan struct {
	PodCIDRs []netip.Prefix
	// MTU is that of new pods.
	MTU    int
	Uplink *Uplink
	Offer  Offer

	Tunnels []Tunnel
	// Peers are all other Nodes, sorted by name.
	Peers []Peer
	// Unreachable ranges are rejected where no podCIDR is routed.
	Unreachable []netip.Prefix
	// Blackholes drop this node's own traffic while its bridge is missing.
	Blackholes []netip.Prefix

	// PodRanges are the podCIDRs of all nodes whose claim stands, this one's
	// too, and NodeAddresses are those nodes' addresses.
	PodRanges     []netip.Prefix
	NodeAddresses []netip.Addr

	// Conflict is set if another Node has the better claim to our podCIDR.
	Conflict string
	// MTUWarning is set if the underlay is too small for IPv6 pods.
	MTUWarning string
}

// Tunnel is a device that carries pod traffic. It has the network address of
// each of the node's podCIDRs, which is the source of the node's own traffic.
type Tunnel struct {
	// Name is ours. An adopted device has it as its alias.
	Name string
	// Path is VXLAN or WireGuard.
	Path Path
	Port int
	MTU  int

	// The rest is for VXLAN.
	Local netip.Addr
	VNI   int
	GBP   bool
	MAC   inet.MAC
}

// Peer is another node.
type Peer struct {
	Node *Node
	// Hops has one entry for each podCIDR that can be reached.
	Hops []Hop
	// Problem says why some or all of its pods cannot be.
	Problem string
	// Waiting is set if the node has no podCIDR or no daemon yet.
	Waiting bool
	// Note explains a choice or an oddity that does not stop traffic.
	Note string
	// Duplicate names another node with the same address.
	Duplicate string
}

// Hop is how one podCIDR is reached.
type Hop struct {
	CIDR netip.Prefix
	Path Path
	// Endpoint is the peer's address on the underlay.
	Endpoint netip.Addr
	// MTU is the largest packet that fits this path.
	MTU int

	// Tunnel names the device. A Direct hop that rests on probes keeps it, and
	// its MAC, to fall back on.
	Tunnel string
	MAC    inet.MAC
	// Key and Port are the WireGuard peer's.
	Key  string
	Port int

	// Gateway and Link are the next hop on the uplink, if the path is Direct
	// or, with Probe set, may become so.
	Gateway netip.Addr
	Link    int32
	Probe   bool
}

// Make returns the plan. An error means that this node cannot serve pods yet.
func Make(in Input) (*Plan, error) {
	podCIDRs, err := OwnRanges(in.Config, in.Self)
	if err != nil {
		return nil, err
	}
	if err := checkOwnRanges(in, podCIDRs); err != nil {
		return nil, err
	}
	p := &Plan{PodCIDRs: podCIDRs, Uplink: in.Uplink}
	if p.Offer, err = ownOffer(in, podCIDRs); err != nil {
		return nil, err
	}
	pl := planner{Input: in, plan: p, endpoints: make(map[identity]owner, len(in.Nodes))}
	for _, f := range inet.Families {
		pl.vxlanNames[f] = VXLANName(f, in.Config.VXLAN.VNI)
	}
	pl.planPeers()
	pl.limitProbes()
	pl.planTunnels()

	// Where the network routes for us, the default route is the way to pods.
	if !pl.external {
		for _, c := range in.Config.ClusterCIDRs {
			if p.Range(inet.FamilyOf(c.Addr())).IsValid() {
				p.Unreachable = append(p.Unreachable, c)
			}
		}
	}
	if in.Config.BlackholeRoute {
		p.Blackholes = podCIDRs
	}
	return p, nil
}

// Range returns this node's podCIDR of a family, or the zero Prefix.
func (p *Plan) Range(f inet.Family) netip.Prefix {
	return rangeOf(p.PodCIDRs, f)
}

// Tunnel returns the named tunnel, or the zero Tunnel.
func (p *Plan) Tunnel(name string) Tunnel {
	for _, t := range p.Tunnels {
		if t.Name == name {
			return t
		}
	}
	return Tunnel{}
}

// Encrypted reports whether pod traffic must never travel in clear.
func (p *Plan) Encrypted() bool {
	return len(p.Offer.Paths) == 1 && p.Offer.Paths[0] == WireGuard
}

func untunnelled(path Path) bool { return path == Direct || path == External }

// PrefersUplink reports whether a peer with the same settings may be reached
// without a tunnel.
func (p *Plan) PrefersUplink() bool {
	return untunnelled(p.Offer.Paths[0]) || p.Offer.Accepts(Probed)
}

// UntunnelledRanges returns the podCIDRs that are reached without a tunnel.
func (p *Plan) UntunnelledRanges() (ranges []netip.Prefix) {
	for i := range p.Peers {
		for _, h := range p.Peers[i].Hops {
			if untunnelled(h.Path) {
				ranges = append(ranges, h.CIDR)
			}
		}
	}
	return ranges
}

func rangeOf(ranges []netip.Prefix, f inet.Family) netip.Prefix {
	for _, r := range ranges {
		if inet.FamilyOf(r.Addr()) == f {
			return r
		}
	}
	return netip.Prefix{}
}
