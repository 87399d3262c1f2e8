package plan

import (
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Route is a route that k3snet wants. One with no link rejects.
type Route struct {
	Dst     netip.Prefix
	Gateway netip.Addr
	Source  netip.Addr
	Link    int
	OnLink  bool
	Metric  uint32
	// MTU is zero where the link's own will do.
	MTU int
	// Silent makes a route that rejects drop the packet without an answer.
	Silent bool
}

// Neighbour is a peer on a VXLAN device: what is routed to Gateway gets MAC, and
// frames for MAC are sent to Endpoint. So nothing is learned or flooded.
type Neighbour struct {
	Link              int
	Gateway, Endpoint netip.Addr
	MAC               inet.MAC
}

func (n *Network) rejects(cfg *config.Config, external bool) (routes []Route) {
	for _, c := range n.PodsOnly {
		// Where the network routes for us, the default route is the way to pods.
		if external || !n.Has(inet.FamilyOf(c.Addr())) {
			continue
		}
		routes = append(routes, Route{Dst: c, Metric: LastResortMetric})
		if rt := n.deadEnd(c); rt.Link != 0 {
			routes = append(routes, rt)
		}
	}
	if cfg.BlackholeRoute {
		// These drop the node's own traffic while its bridge is missing.
		for _, c := range n.PodCIDRs {
			routes = append(routes, Route{Dst: c, Metric: LastResortMetric, Silent: true})
		}
	}
	return routes
}

// nowhere has a gateway for each family that no host may have.
var nowhere = inet.Pair{netip.MustParseAddr("169.254.255.107"), StandIn(netip.IPv4Unspecified())}

// deadEnd returns a route to a gateway that never answers. The node's own packets
// need a route before NAT sees them, and a Service may lie in a cluster CIDR. What
// NAT leaves as it is goes no further. The route has no link if there is none to take.
func (n *Network) deadEnd(c netip.Prefix) Route {
	f := inet.FamilyOf(c.Addr())
	rt := Route{Dst: c, Gateway: nowhere[f], Source: n.Uplink.Local[f], OnLink: f == inet.IPv4, Metric: DeadEndMetric}
	if len(n.Tunnels) > 0 {
		rt.Link = n.Tunnels[0].Device.Index
	} else if uplink := n.Uplink.linkFor(f); uplink.Ethernet {
		rt.Link = uplink.Index // another kind would not wait for the gateway
	}
	return rt
}

// Routes returns those of a hop: none if the network routes it, or while its
// tunnel is missing.
func (n *Network) Routes(h Hop) (routes []Route) {
	tunnel := n.Tunnel(h.Tunnel)
	rt, linkMTU := Route{Dst: h.CIDR, Metric: Metric(h.CIDR)}, tunnel.MTU
	switch h.Path {
	case VXLAN:
		rt.Link, rt.Gateway, rt.OnLink = tunnel.Device.Index, h.tunnelGateway(), h.CIDR.Addr().Is4()
	case WireGuard:
		rt.Link = tunnel.Device.Index
	case Direct:
		rt.Link, rt.Gateway, linkMTU = h.Link, h.Gateway, n.Uplink.Links[inet.FamilyOf(h.Endpoint)].MTU
	}
	if h.Path == Direct && h.CIDR.Addr().Is6() {
		// The bridge puts a pod's fragments together, and the peer may not cut IPv6 up again to fit its own pods.
		h.MTU = min(h.MTU, n.Pods.MTU)
	}
	if h.MTU < linkMTU {
		rt.MTU = h.MTU
	}
	if rt.Link != 0 {
		routes = append(routes, rt)
	}
	if h.Probe {
		// Only the probes, which are bound to the uplink, take this one.
		routes = append(routes, Route{Dst: h.CIDR, Link: h.Link, Gateway: h.Gateway, Metric: rt.Metric + probeMetric})
	}
	return routes
}

// Neighbour returns that of a hop which has a VXLAN device, in use or to fall back on.
func (n *Network) Neighbour(h Hop) (Neighbour, bool) {
	link := n.Tunnel(h.Tunnel).Device.Index
	return Neighbour{Link: link, Gateway: h.tunnelGateway(), Endpoint: h.Endpoint, MAC: h.MAC}, link != 0 && h.MAC != inet.MAC{}
}

// tunnelGateway returns the next hop of h on its VXLAN device. For IPv6 it is
// link-local: many kernels refuse a global on-link gateway that another route covers.
func (h Hop) tunnelGateway() netip.Addr {
	if h.CIDR.Addr().Is4() {
		return h.CIDR.Addr()
	}
	return h.MAC.LinkLocal()
}
