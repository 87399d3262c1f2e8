package plan

import (
	"net/netip"
	"reflect"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/layout"
)

// Network is the node's part of the pod network.
type Network struct {
	// Peers are all other Nodes, sorted by name. A peer whose plan has not changed
	// has the same pointer as in the network before: see Changes.
	Peers []*Peer
	// Probed are those with a hop whose direct path is probed.
	Probed []*Peer

	// Term grows whenever the node starts over: with other podCIDRs, or after it
	// was not ours.
	Term int
	// Self is this node as it was when it last had usable podCIDRs.
	Self     *Node
	PodCIDRs []netip.Prefix
	// PodsOnly are the cluster CIDRs that hold no node, gateway or API server.
	PodsOnly []netip.Prefix
	Uplink   *Uplink
	Offer    Offer
	// Links names the host's own links that pod traffic arrives on.
	Links []string
	// Overlap is set if a pod range hides a part of the uplink's network, and
	// Isolation if the uplink lacks the family that the peers need.
	Overlap, Isolation error

	Tunnels []Tunnel
	// DevicesKnown is set once the tunnels have been looked for in the kernel.
	DevicesKnown bool
	WireGuard    WireGuardSettings
	// Rejects are the routes that drop what no podCIDR's route takes.
	Rejects []Route
	// StandIn, if valid, belongs on the IPv4 uplink: see StandIn.
	StandIn netip.Addr
	// ByUplink is set if pods are reached without a tunnel, or may be at any time.
	ByUplink bool
	Rules    *ruleset.Ruleset

	// Pods is what the bridge and the plugin go by.
	Pods layout.PodSettings
	// MTUWarning is set if the underlay is too small for IPv6 pods. It wraps ErrLost if that costs packets.
	MTUWarning error
	// SubnetEnv is the content of flannel's subnet.env.
	SubnetEnv string
}

func makeNetwork(f Facts, self *Node, peers *peerTable) *Network {
	from, cfg, count := &peers.from, f.Config, peers.count
	n := &Network{
		Peers: peers.final, Probed: peers.probed, Self: self, PodCIDRs: from.podCIDRs, Uplink: from.uplink, Offer: from.offer,
		Tunnels:      from.tunnels(f.Devices, count.secondWireGuard > 0),
		DevicesKnown: f.Devices != nil,
		WireGuard:    WireGuardSettings{PrivateKey: f.WireGuardKey.Private, Keepalive: cfg.WireGuard.Keepalive},
	}
	n.PodsOnly = slices.DeleteFunc(slices.Clone(cfg.ClusterCIDRs), func(c netip.Prefix) bool {
		return from.holdsHosts(c) || count.amongPods[inet.FamilyOf(c.Addr())] > 0
	})
	n.Links, n.Overlap = f.Host.podLinks(n.Uplink), from.overlap(n.PodsOnly)
	n.bindTunnels(f)
	preferred := n.Offer.Paths[0]
	n.ByUplink = count.untunnelled > 0 || preferred.Untunnelled() || n.Offer.Accepts(Probed)
	// We use a peer's stand-in exactly when that peer uses ours.
	if count.standIns > 0 {
		n.StandIn = StandIn(n.Offer.Local[inet.IPv4])
	}
	n.Rejects = n.rejects(cfg, preferred == External || count.external > 0)
	n.Rules = rules(f, n, from.addresses)
	n.Pods = podSettings(f, n)
	n.Pods.MTU, n.MTUWarning = from.podMTU(n.Tunnels, f.Ownership.Adopted)
	n.SubnetEnv = layout.SubnetEnv(cfg.ClusterCIDRs, n.PodCIDRs, n.Pods.MTU, cfg.Masquerade.For(n.PodCIDRs[0].Addr()))
	return n
}

func podSettings(f Facts, n *Network) layout.PodSettings {
	cfg := f.Config
	s := layout.PodSettings{
		Ready: true, Bridge: cfg.Bridge, HairpinMode: cfg.HairpinMode, PodCIDRs: n.PodCIDRs, BigTCP: cfg.BigTCP,
		Firewall: string(f.Firewall), HostPortCIDRs: slices.Clone(cfg.HostPorts.CIDRs), HostPortLoopback: cfg.HostPorts.Loopback,
		PrimaryAddresses: n.Uplink.Local.List(), ClusterCIDRs: cfg.ClusterCIDRs, IPTables: f.PortsIn,
		Reclaim: f.Files != nil && (f.Files.CallsUs || f.Files.InForce == ""),
	}
	// A chained plugin could not add its ingress qdisc beside it.
	s.Clsact = cfg.FastPath && f.Files != nil && f.Files.Alone
	if cfg.HostPorts.Primary {
		for _, a := range s.PrimaryAddresses {
			s.HostPortCIDRs = append(s.HostPortCIDRs, inet.Single(a))
		}
	}
	return s
}

// equal compares the peers by their pointers, and so does not look into each.
func (n *Network) equal(m *Network) bool {
	return n == m || n != nil && m != nil && slices.Equal(n.Peers, m.Peers) && reflect.DeepEqual(n, m)
}

// Has reports whether the node has pods of a family.
func (n *Network) Has(f inet.Family) bool { return inet.First(n.PodCIDRs, f).IsValid() }

// Tunnel returns the named tunnel, or the zero Tunnel.
func (n *Network) Tunnel(name string) Tunnel {
	for _, t := range n.Tunnels {
		if t.Name == name {
			return t
		}
	}
	return Tunnel{}
}

// Sysctl is a setting below net/.
type Sysctl struct {
	Name, Value string
}

// Forwarding returns the settings that forward IPv4. It goes by the link that a
// packet arrives on, and those of a link that does not exist are passed over.
func (n *Network) Forwarding() []Sysctl {
	if !n.Has(inet.IPv4) {
		return nil
	}
	links := append([]string{n.Pods.Bridge}, n.Links...)
	for _, t := range n.Tunnels {
		links = append(links, t.Device.Name)
	}
	settings := []Sysctl{{"ipv4/ip_forward", "1"}}
	for _, name := range links {
		settings = append(settings, Sysctl{"ipv4/conf/" + name + "/forwarding", "1"})
	}
	return settings
}
