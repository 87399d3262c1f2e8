package routing

import (
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// found is what the kernel has that is ours to keep or remove.
type found struct {
	routes     []rtnl.Route
	neighbours []rtnl.Neighbour
	// shadowing describes some foreign routes that win over ours, and stay.
	shadowing []string
}

// ownNeighbour leaves out what the kernel adds to a tunnel by itself, such as the
// entries for multicast addresses, and what the multicast part keeps.
func ownNeighbour(n rtnl.Neighbour) bool { return (n.FDB || n.Permanent) && !n.IsFlooding() }

func tunnelAt(n *plan.Network, link int) plan.Tunnel {
	for _, t := range n.Tunnels {
		if t.Device.Index == link && link != 0 {
			return t
		}
	}
	return plan.Tunnel{}
}

// readRoutes goes through the host's other routes, of which there may be a million,
// only if one may be in the way.
func (r *Routes) readRoutes(n *plan.Network, have *found) (err error) {
	if r.alone.Swap(true) {
		have.routes, err = r.conn.RoutesOf(layout.RouteProtocol)
		return err
	}
	have.routes, err = r.conn.Routes(func(rt rtnl.Route) bool {
		t := tunnelAt(n, rt.Link)
		adopted := t.Device.Name != t.Name
		switch {
		case rt.Protocol == layout.RouteProtocol, adopted && isFlannels(rt, n):
			return true
		case !r.shadows(rt):
			return false
		case t.Name != "":
			return true // whoever made it, it is on our tunnel
		case len(have.shadowing) < 10 && !slices.Contains(have.shadowing, rt.String()):
			have.shadowing = append(have.shadowing, rt.String())
		}
		return false
	})
	foreign := func(rt rtnl.Route) bool { return rt.Protocol != layout.RouteProtocol }
	if err != nil || len(have.shadowing) > 0 || slices.ContainsFunc(have.routes, foreign) {
		r.alone.Store(false)
	}
	return err
}

func (r *Routes) read(n *plan.Network, have *found) error {
	if err := r.readRoutes(n, have); err != nil {
		return err
	}
	for _, t := range n.Tunnels {
		if t.Path != plan.VXLAN || t.Device.Index == 0 {
			continue
		}
		for _, list := range []func(int) ([]rtnl.Neighbour, error){r.conn.Neighbours, r.conn.FDB} {
			all, err := list(t.Device.Index)
			if err != nil {
				return err
			}
			have.neighbours = append(have.neighbours, slices.DeleteFunc(all, func(e rtnl.Neighbour) bool { return !ownNeighbour(e) })...)
		}
	}
	return nil
}

// isFlannels knows flannel's routes on a tunnel by their form: to a peer's range
// via its network address, or under WireGuard to the whole pod network.
func isFlannels(rt rtnl.Route, n *plan.Network) bool {
	toPeer := rt.Gateway == rt.Dst.Addr()
	toAll := !rt.Gateway.IsValid() && slices.ContainsFunc(n.PodCIDRs, rt.Dst.Overlaps)
	return rt.Protocol == unix.RTPROT_BOOT && (toPeer || toAll)
}

// shadows reports whether a route wins over one of ours to a podCIDR: by being more
// specific, or by a lower metric.
func (r *Routes) shadows(rt rtnl.Route) bool {
	return slices.ContainsFunc(r.lengths, func(bits int) bool {
		dst, err := rt.Dst.Addr().Prefix(bits)
		if err != nil || bits > rt.Dst.Bits() {
			return false
		}
		ours := rtnl.Route{Dst: dst, Metric: plan.Metric(dst)}
		_, planned := r.routes.entries[routeSlot(ours)]
		return planned && (rt.Dst != dst || rt.Metric < ours.Metric)
	})
}

// Missed takes in that notifications were lost.
func (r *Routes) Missed() { r.alone.Store(false) }

// Expects reports whether a route or neighbour notification agrees with the
// plan, and whether it is about an entry of ours at all.
func (r *Routes) Expects(m kernel.Message) (expected, ours bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch kind := m.Header.Type; kind {
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		rt, ok := rtnl.ParseRoute(m.Data)
		if !ok {
			break
		}
		marked := rt.Protocol == layout.RouteProtocol
		if !marked && r.network != nil && (r.shadows(rt) || tunnelAt(r.network, rt.Link).Name != "") {
			r.alone.Store(false)
		}
		return r.routes.agrees(rt, kind == unix.RTM_DELROUTE, marked)
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		if e, ok := rtnl.ParseNeighbour(m.Data); ok && r.network != nil && tunnelAt(r.network, e.Link).Path == plan.VXLAN {
			return r.neighbours.agrees(e, kind == unix.RTM_DELNEIGH, ownNeighbour(e))
		}
	}
	return true, false
}
