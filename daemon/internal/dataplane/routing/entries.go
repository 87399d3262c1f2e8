package routing

import (
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/internal/inet"
)

// entries are the kernel's tables as the plan wants them, keyed as the kernel
// keys them.
type entries struct {
	routes     map[rtnl.Route]rtnl.Route
	neighbours map[rtnl.Neighbour]rtnl.Neighbour
	// vxlans are the links whose neighbours are all ours.
	vxlans map[int32]bool
}

func routeKey(r rtnl.Route) rtnl.Route { return rtnl.Route{Dst: r.Dst, Metric: r.Metric} }

func neighbourKey(n rtnl.Neighbour) rtnl.Neighbour {
	if n.FDB {
		return rtnl.Neighbour{Link: n.Link, MAC: n.MAC, FDB: true}
	}
	return rtnl.Neighbour{Link: n.Link, Addr: n.Addr}
}

// ownNeighbour leaves out what the kernel adds by itself, such as the entries
// for multicast addresses.
func ownNeighbour(n rtnl.Neighbour) bool { return n.FDB || n.Permanent }

func (r *Router) plannedEntries(p *plan.Plan) *entries {
	e := &entries{
		routes:     make(map[rtnl.Route]rtnl.Route, len(p.Peers)),
		neighbours: make(map[rtnl.Neighbour]rtnl.Neighbour, len(r.wanted.Load().neighbours)),
		vxlans:     map[int32]bool{},
	}
	add := func(rt rtnl.Route) {
		rt.Protocol = rtnl.Protocol
		e.routes[routeKey(rt)] = rt
	}
	for _, t := range p.Tunnels {
		if dev, ok := r.devices[t.Name]; ok && t.Path == plan.VXLAN {
			e.vxlans[dev.Index] = true
		}
	}
	for _, c := range p.Unreachable {
		add(rtnl.Route{Dst: c, Type: unix.RTN_UNREACHABLE, Metric: plan.LastResortMetric})
	}
	for _, c := range p.Blackholes {
		add(rtnl.Route{Dst: c, Type: unix.RTN_BLACKHOLE, Metric: plan.LastResortMetric})
	}
	for _, peer := range p.Peers {
		for _, h := range peer.Hops {
			for _, n := range r.hopNeighbours(h) {
				e.neighbours[neighbourKey(n)] = n
			}
			if rt := r.hopRoute(p, h); rt.Link != 0 {
				add(rt)
			}
			if h.Probe {
				// Only the probes, which are bound to the uplink, take this one.
				add(rtnl.Route{Dst: h.CIDR, Type: unix.RTN_UNICAST, Link: h.Link, Gateway: h.Gateway, Metric: plan.Metric(h.CIDR) + plan.ProbeMetric})
			}
		}
	}
	return e
}

// hopRoute has no link if the hop needs no route or its tunnel is missing.
func (r *Router) hopRoute(p *plan.Plan, h plan.Hop) rtnl.Route {
	rt := rtnl.Route{Dst: h.CIDR, Type: unix.RTN_UNICAST, Metric: plan.Metric(h.CIDR)}
	linkMTU := p.Tunnel(h.Tunnel).MTU
	switch h.Path {
	case plan.VXLAN:
		rt.Link, rt.Gateway, rt.OnLink = r.devices[h.Tunnel].Index, h.TunnelGateway(), h.CIDR.Addr().Is4()
	case plan.WireGuard:
		rt.Link = r.devices[h.Tunnel].Index
	case plan.Direct:
		rt.Link, rt.Gateway, linkMTU = h.Link, h.Gateway, p.Uplink.Links[inet.FamilyOf(h.Endpoint)].MTU
	}
	if h.MTU < linkMTU {
		rt.MTU = uint32(h.MTU)
	}
	return rt
}

func (r *Router) hopNeighbours(h plan.Hop) []rtnl.Neighbour {
	dev, ok := r.devices[h.Tunnel]
	if !ok || h.MAC == (inet.MAC{}) {
		return nil
	}
	return []rtnl.Neighbour{
		{Link: dev.Index, Addr: h.TunnelGateway(), MAC: h.MAC, Permanent: true},
		{Link: dev.Index, Addr: h.Endpoint, MAC: h.MAC, Permanent: true, FDB: true},
	}
}

// difference returns what to write and what to delete to get from have to
// want. An entry that a write replaces is not deleted.
func difference[E comparable](want map[E]E, have iter.Seq[E], key func(E) E) (write, remove []E) {
	present := make(map[E]struct{}, len(want))
	for e := range have {
		if planned, ok := want[key(e)]; ok && planned == e {
			present[e] = struct{}{}
		} else {
			remove = append(remove, e)
		}
	}
	missing := func(e E) bool { _, ok := present[e]; return !ok }
	for _, e := range want {
		if missing(e) {
			write = append(write, e)
		}
	}
	return write, slices.DeleteFunc(remove, func(e E) bool {
		planned, ok := want[key(e)]
		return ok && missing(planned)
	})
}

// drifted reports whether some change is not explained by the step from the
// last plan to this one.
func drifted[E comparable](last map[E]E, write, remove []E, key func(E) E) bool {
	return last != nil && (slices.ContainsFunc(write, func(e E) bool { return last[key(e)] == e }) ||
		slices.ContainsFunc(remove, func(e E) bool { return last[key(e)] != e }))
}

func (r *Router) writeEntries(p *plan.Plan, audit bool) (map[netip.Prefix]error, error) {
	last, want := r.wanted.Load(), r.plannedEntries(p)
	haveRoutes, haveNeighbours := maps.Values(last.routes), maps.Values(last.neighbours)
	if audit {
		routes, neighbours, err := r.readEntries(p, want)
		if err != nil {
			return nil, err
		}
		haveRoutes, haveNeighbours = slices.Values(routes), slices.Values(neighbours)
	}
	newRoutes, oldRoutes := difference(want.routes, haveRoutes, routeKey)
	newNeighbours, oldNeighbours := difference(want.neighbours, haveNeighbours, neighbourKey)
	if !r.complete() {
		oldRoutes, oldNeighbours = nil, nil
	}
	r.wanted.Store(want)

	// A route comes after the entries that it leads to, and goes before them.
	refusedNeighbours, err := rtnl.Replace(r.conn, newNeighbours)
	if err != nil {
		return nil, err
	}
	refusedRoutes, err := rtnl.Replace(r.conn, newRoutes)
	if err != nil {
		return nil, err
	}
	if err := deleteAll(r.conn, oldRoutes); err != nil {
		return nil, err
	}
	if err := deleteAll(r.conn, oldNeighbours); err != nil {
		return nil, err
	}
	if len(refusedRoutes) == 0 && drifted(last.routes, newRoutes, oldRoutes, routeKey) {
		r.repaired("route")
	}
	if len(refusedNeighbours) == 0 && drifted(last.neighbours, newNeighbours, oldNeighbours, neighbourKey) {
		r.repaired("neighbour")
	}

	refused := map[netip.Prefix]error{}
	for rt, err := range refusedRoutes {
		refused[rt.Dst] = fmt.Errorf("the kernel refused the %s: %w", rt, err)
	}
	for i := 0; i < len(p.Peers) && len(refusedNeighbours) > 0; i++ {
		for _, h := range p.Peers[i].Hops {
			for _, n := range r.hopNeighbours(h) {
				if err := refusedNeighbours[n]; err != nil {
					refused[h.CIDR] = fmt.Errorf("the kernel refused the %s: %w", n, err)
				}
			}
		}
	}
	return refused, nil
}

func deleteAll[E rtnl.Entry](conn *rtnl.Conn, entries []E) error {
	refused, err := rtnl.Delete(conn, entries)
	for e, err := range refused {
		return fmt.Errorf("removing the %s: %w", e, err)
	}
	return err
}

// readEntries returns the kernel's entries that are ours, and notes foreign
// routes that win over the wanted ones.
func (r *Router) readEntries(p *plan.Plan, want *entries) (routes []rtnl.Route, neighbours []rtnl.Neighbour, err error) {
	var lengths []int
	for _, rt := range want.routes {
		if rt.Link != 0 && !slices.Contains(lengths, rt.Dst.Bits()) {
			lengths = append(lengths, rt.Dst.Bits())
		}
	}
	shadows := func(rt rtnl.Route) bool {
		return slices.ContainsFunc(lengths, func(bits int) bool {
			dst, err := rt.Dst.Addr().Prefix(bits)
			if err != nil || bits > rt.Dst.Bits() {
				return false
			}
			planned, ok := want.routes[rtnl.Route{Dst: dst, Metric: plan.Metric(dst)}]
			return ok && (rt.Dst != dst || rt.Metric < planned.Metric)
		})
	}
	// Whether each tunnel was adopted, and so may have its last owner's routes.
	adopted := map[int32]bool{}
	for name, dev := range r.devices {
		adopted[dev.Index] = dev.Name != name
	}

	// flannel routes a peer's range via its network address, or under WireGuard
	// the whole pod network with no gateway.
	flannels := func(rt rtnl.Route) bool {
		return rt.Protocol == unix.RTPROT_BOOT && (rt.Gateway == rt.Dst.Addr() || !rt.Gateway.IsValid() && slices.ContainsFunc(p.PodCIDRs, rt.Dst.Overlaps))
	}

	var shadowed []string
	routes, err = r.conn.Routes(func(rt rtnl.Route) bool {
		inherited, onTunnel := adopted[rt.Link]
		switch {
		case rt.Protocol == rtnl.Protocol, inherited && flannels(rt):
			return true
		case !shadows(rt):
			return false
		case !onTunnel && len(shadowed) < 10 && !slices.Contains(shadowed, rt.String()):
			shadowed = append(shadowed, rt.String())
		}
		return onTunnel
	})
	if err != nil {
		return nil, nil, fmt.Errorf("listing routes: %w", err)
	}
	r.shadowed = shadowed
	for link := range want.vxlans {
		for _, list := range []func(int32) ([]rtnl.Neighbour, error){r.conn.Neighbours, r.conn.FDB} {
			found, err := list(link)
			if err != nil {
				return nil, nil, fmt.Errorf("listing the tunnel's neighbours: %w", err)
			}
			neighbours = append(neighbours, slices.DeleteFunc(found, func(n rtnl.Neighbour) bool { return !ownNeighbour(n) })...)
		}
	}
	return routes, neighbours, nil
}
