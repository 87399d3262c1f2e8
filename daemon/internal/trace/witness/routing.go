package witness

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// unrangedFix is for an address in no peer's range.
const unrangedFix = "check the address. If it is a pod's, kubectl k3snet status says why this node skips that pod's node"

// addRouting adds the route and the tunnel that a packet took, or what kept it from one.
func (w *witness) addRouting(ctx context.Context, v *trace.Visit) {
	_, stopped := v.Stopped()
	last := v.Last()
	if last.Hook == trace.Prerouting && last.End && !stopped {
		v.Obstacle = w.unrouted(last)
		return
	}
	routed, found := v.At(trace.Place{Hook: trace.Postrouting})
	if !found || v.Delivered() {
		return
	}
	to := routed.Packet.To.Addr()
	_, left := v.At(trace.Place{Hook: trace.Postrouting, End: true})
	if routed.Out == w.settings.Bridge {
		if left && !stopped {
			v.Obstacle = noPod(to)
		}
		return
	}
	out, _ := w.routing.LinkByName(routed.Out)
	route := w.routeOf(*v, routed, out)
	v.Route = &trace.Route{Text: describe(route, out.Name), Ours: route.Protocol == layout.RouteProtocol}
	if !left {
		return
	}
	next := to
	if route.Gateway.IsValid() {
		next = route.Gateway
	}
	mac, resolved := w.macOf(out, next)
	v.Tunnel = w.tunnel(ctx, out, mac, to)
	deadEnd := v.Route.Ours && route.Metric == plan.DeadEndMetric && !resolved
	peerless := v.Tunnel != nil && !v.Tunnel.Endpoint.IsValid()
	switch {
	case stopped:
	case deadEnd, peerless:
		v.Tunnel, v.Obstacle = nil, &trace.Cause{
			Name: trace.NoRoute, Text: fmt.Sprintf("no route leads to a node that has %s", to),
			Fix: unrangedFix,
		}
	case !resolved && route.Dst.IsValid():
		v.Obstacle = silentHop(next, out)
	case v.Tunnel != nil:
		v.Obstacle = w.underlayObstacle(v.Tunnel.Endpoint.Addr(), last)
	}
}

// routeOf asks which route the packet matches. It returns none if the answer is not the
// link that the packet took, as happens under a routing rule for marked packets.
func (w *witness) routeOf(v trace.Visit, routed trace.Sighting, out rtnl.Link) rtnl.Route {
	flow := rtnl.Flow{From: routed.Packet.From.Addr(), To: routed.Packet.To.Addr()}
	if forwarded, found := v.At(trace.Place{Hook: trace.Forward}); found {
		in, _ := w.routing.LinkByName(forwarded.In)
		flow.In = in.Index
	} else if own, _ := w.routing.RouteTo(flow.From); own.Type != unix.RTN_LOCAL {
		flow.From = netip.Addr{} // IPVS sends a pod's packet as the node's, and routes it with no source
	}
	hops, _ := w.routing.Match(flow)
	if i := slices.IndexFunc(hops, func(r rtnl.Route) bool { return r.Link == out.Index }); i >= 0 {
		return hops[i]
	}
	return rtnl.Route{}
}

// describe words a route as "ip route" does.
func describe(r rtnl.Route, link string) string {
	text := map[uint8]string{unix.RTN_BLACKHOLE: "blackhole ", unix.RTN_UNREACHABLE: "unreachable ", unix.RTN_PROHIBIT: "prohibit "}[r.Type]
	switch {
	case !r.Dst.IsValid():
		return "dev " + link
	case r.Dst.Bits() == 0:
		text += "default"
	default:
		text += r.Dst.String()
	}
	if r.Gateway.IsValid() {
		text += " via " + r.Gateway.String()
	}
	if link != "" {
		text += " dev " + link
	}
	if r.Table != 0 {
		text += fmt.Sprint(" table ", r.Table)
	}
	return text
}

// macOf reports false only if the kernel has asked for the neighbour in vain.
func (w *witness) macOf(link rtnl.Link, a netip.Addr) (_ inet.MAC, resolved bool) {
	neighbours, _ := w.routing.Neighbours(link.Index)
	i := slices.IndexFunc(neighbours, func(n rtnl.Neighbour) bool { return n.Addr == a })
	if i < 0 || !link.Ethernet {
		return inet.MAC{}, true
	}
	return neighbours[i].MAC, neighbours[i].MAC != inet.MAC{}
}

func silentHop(a netip.Addr, link rtnl.Link) *trace.Cause {
	return &trace.Cause{
		Name: trace.NoNeighbour, Text: fmt.Sprintf("the next hop, %s, does not answer on %s", a, link.Name),
		Fix: fmt.Sprintf("check that %s is up, and on the network of %s", a, link.Name),
	}
}

// tunnel returns nil if the link is none of the pod network's tunnels, and no endpoint if it has no peer for the address.
func (w *witness) tunnel(ctx context.Context, link rtnl.Link, mac inet.MAC, to netip.Addr) *trace.Tunnel {
	switch link.Kind {
	case "vxlan":
		entries, _ := w.routing.FDB(link.Index)
		if i := slices.IndexFunc(entries, func(n rtnl.Neighbour) bool { return n.MAC == mac }); i >= 0 {
			return &trace.Tunnel{Endpoint: netip.AddrPortFrom(entries[i].Addr, uint16(link.VXLAN.Port))}
		}
	case "wireguard", "tun":
		// Only the daemon knows the peers of a device in userspace.
		return wireGuard(daemonStatus(ctx), link.Name, to)
	}
	return nil
}

func wireGuard(s *status.Status, link string, to netip.Addr) *trace.Tunnel {
	i := slices.IndexFunc(s.Node.Tunnels, func(t status.Tunnel) bool { return t.Name == link })
	if i < 0 {
		return nil
	}
	t := &trace.Tunnel{Encrypted: true}
	for _, peer := range s.Peers {
		for _, r := range peer.Routes {
			if r.PodCIDR.Contains(to) {
				t.Endpoint = netip.AddrPortFrom(r.Endpoint, uint16(s.Node.Tunnels[i].Port))
			}
		}
	}
	return t
}

// underlayObstacle returns what keeps a tunnel's packets on this node, if anything does.
func (w *witness) underlayObstacle(endpoint netip.Addr, last trace.Sighting) *trace.Cause {
	path, err := w.routing.PathTo(endpoint)
	if err != nil && !last.Wrapped {
		return w.noRoute(endpoint)
	}
	if path.Gateway.IsValid() {
		endpoint = path.Gateway
	}
	link, _ := w.routing.LinkByIndex(path.Link)
	if _, resolved := w.macOf(link, endpoint); !resolved {
		return silentHop(endpoint, link)
	}
	return nil
}

// unrouted is for a packet that has passed prerouting, and reached no other hook.
func (w *witness) unrouted(s trace.Sighting) *trace.Cause {
	from, to := s.Packet.From.Addr(), s.Packet.To.Addr()
	in, _ := w.routing.LinkByName(s.In)
	route, err := w.routing.RouteTo(to)
	if err != nil {
		return w.noRoute(to)
	}
	if f := inet.FamilyOf(to); route.Type != unix.RTN_LOCAL && !in.Sysctls.Forwards[f] {
		return &trace.Cause{
			Name: trace.NoForwarding, Text: fmt.Sprintf("%s forwarding is off on %s", f, in.Name),
			Fix: "turn it on; kubectl k3snet doctor says why k3snet has not",
		}
	}
	if _, err := w.routing.Match(rtnl.Flow{From: from, To: to, In: in.Index}); err == nil {
		return nil
	}
	if back, err := w.routing.PathTo(from); from.Is4() && (err != nil || back.Link != in.Index) {
		return &trace.Cause{
			Name: trace.NoRoute, Text: fmt.Sprintf("it comes in on %s, which is not the way back to %s, and rp_filter drops it", in.Name, from),
			Fix: fmt.Sprintf("mend the route to %s (kubectl k3snet doctor), or set net.ipv4.conf.all.rp_filter to 2", from),
		}
	}
	return &trace.Cause{
		Name: trace.NoRoute, Text: fmt.Sprintf("a routing rule leaves packets from %s on %s no way to %s", from, in.Name, to),
		Fix: "look at ip rule, and at the tables that it names",
	}
}

// noRoute is for an address whose lookup fails. The kernel does not say on which route.
func (w *witness) noRoute(to netip.Addr) *trace.Cause {
	c := &trace.Cause{
		Name: trace.NoRoute, Text: fmt.Sprintf("there is no route to %s", to),
		Fix: "give the node a route to it, or a default route; if it has one, look at ip rule",
	}
	routes, _ := w.routing.AllRoutes(func(r rtnl.Route) bool {
		return r.Dst.Contains(to) && slices.Contains([]uint8{unix.RTN_BLACKHOLE, unix.RTN_UNREACHABLE, unix.RTN_PROHIBIT}, r.Type)
	})
	if len(routes) == 0 {
		return c
	}
	r := slices.MaxFunc(routes, func(a, b rtnl.Route) int { return a.Dst.Bits() - b.Dst.Bits() })
	if r.Protocol == layout.RouteProtocol {
		c.Fix = unrangedFix
		return c
	}
	c.Text, c.Fix = fmt.Sprintf("the route %q ends what is for %s", describe(r, ""), to), "ip route del "+describe(r, "")
	return c
}
