package routing

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// Routes writes what leads to the peers' pods, and removes all of ours that the
// plan has no use for.
type Routes struct {
	// RulesBehind reports whether the routes of a network must wait for its rules.
	RulesBehind func(*plan.Network) bool

	conn    *rtnl.Conn
	tunnels *Tunnels
	secrets config.WireGuard

	wireGuard wireGuard
	standIn   rtnl.Address
	// sure is set while the kernel is known to hold the ledgers.
	sure bool

	// alone is set while no foreign route is known to be in the way of ours, and none can have come to be.
	alone atomic.Bool

	// The rest is read by other goroutines too.
	mu         sync.Mutex
	network    *plan.Network
	routes     ledger[rtnl.Route]
	neighbours ledger[rtnl.Neighbour]
	refused    map[netip.Prefix]error
	// lengths has those of all podCIDRs that were routed. A cluster has few.
	lengths []int
}

func routeSlot(rt rtnl.Route) slot { return slotOf(rtnl.Route{Dst: rt.Dst, Metric: rt.Metric}) }

func neighbourSlot(n rtnl.Neighbour) slot {
	if n.FDB {
		return slotOf(rtnl.Neighbour{Link: n.Link, MAC: n.MAC, FDB: true})
	}
	return slotOf(rtnl.Neighbour{Link: n.Link, Addr: n.Addr})
}

// Stop forgets what was written.
func (r *Routes) Stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.routes, r.neighbours = newLedger(routeSlot), newLedger(neighbourSlot)
	r.network, r.refused, r.sure, r.wireGuard = nil, nil, false, wireGuard{preshared: r.wireGuard.preshared}
}

// Apply writes only the entries of the peers that have changed, unless it audits.
func (r *Routes) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n, last := p.Network, r.network
	if r.RulesBehind(n) {
		r.sure = false
		return loop.Outcome{Waiting: true}
	}
	audit = audit || !r.sure
	// The ledgers come first, so that Expects knows the notifications of our own writes.
	r.follow(n)
	err := errors.Join(r.ensureStandIn(n, audit), r.ensureWireGuard(last, n, audit, &o))
	refused, failed := r.writeEntries(n, audit, &o)
	// Until all planned tunnels work, nothing is removed: the old path is the only one.
	if failed == nil && r.tunnels.complete {
		failed = r.tunnels.dropSurplus()
	}
	err = errors.Join(err, failed)

	r.mu.Lock()
	r.refused = refused
	r.mu.Unlock()
	r.sure = err == nil && len(refused) == 0 && r.tunnels.complete
	o.Tried(status.Routes, err, loop.Unready, "")
	o.Retry = o.Retry || len(refused) > 0
	return o
}

// follow brings the ledgers from the last network to n.
func (r *Routes) follow(n *plan.Network) {
	r.mu.Lock()
	defer r.mu.Unlock()
	last := r.network
	if last == n {
		return
	}
	r.alone.Store(false)
	gone, come := plan.Changes(last, n), plan.Changes(last, n)
	if last == nil || !slices.Equal(last.Tunnels, n.Tunnels) || last.Pods.MTU != n.Pods.MTU {
		gone, come = plan.Changes(last, nil), plan.Changes(nil, n)
	}
	// All that has gone comes first, since an entry may pass from one peer to another.
	if last != nil {
		r.countRoutes(last.Rejects, -1)
	}
	for was := range gone {
		r.countPeer(last, was, -1)
	}
	r.countRoutes(n.Rejects, 1)
	for _, is := range come {
		r.countPeer(n, is, 1)
	}
	r.network = n
}

func (r *Routes) countPeer(n *plan.Network, peer *plan.Peer, by int32) {
	for _, h := range peer.Hops {
		r.countRoutes(n.Routes(h), by)
		for _, e := range neighbours(n, h) {
			r.neighbours.count(e, by)
		}
	}
}

func (r *Routes) countRoutes(routes []plan.Route, by int32) {
	for _, rt := range routes {
		if rt.Link != 0 && !slices.Contains(r.lengths, rt.Dst.Bits()) {
			r.lengths = append(r.lengths, rt.Dst.Bits())
		}
		r.routes.count(inKernel(rt), by)
	}
}

// writeEntries returns the kernel's reason for each podCIDR whose entries it refused.
func (r *Routes) writeEntries(n *plan.Network, audit bool, o *loop.Outcome) (map[netip.Prefix]error, error) {
	var routes edit[rtnl.Route]
	var fixed edit[rtnl.Neighbour]
	if audit {
		var have found
		if err := r.read(n, &have); err != nil {
			return nil, err
		}
		var shadowed error
		if len(have.shadowing) > 0 {
			shadowed = errors.New("foreign routes take traffic that is meant for other nodes' pods: " + strings.Join(have.shadowing, ", "))
		}
		o.Found(status.ForeignRoutes, shadowed, loop.Degraded,
			"k3snet does not remove routes that it did not make. Delete them, and stop whatever adds them")
		routes, fixed = r.routes.settle(have.routes, allRoutes(n)), r.neighbours.settle(have.neighbours, ofAllHops(n, neighbours))
	} else {
		routes, fixed = r.routes.advance(), r.neighbours.advance()
	}

	// A route comes after the entries that it leads to, and goes before them.
	refusedFixed, err := rtnl.Replace(r.conn, fixed.write)
	if err != nil {
		return nil, err
	}
	refusedRoutes, err := rtnl.Replace(r.conn, routes.write)
	if err != nil {
		return nil, err
	}
	if r.tunnels.complete {
		if err := errors.Join(rtnl.DeleteAll(r.conn, routes.remove), rtnl.DeleteAll(r.conn, fixed.remove)); err != nil {
			return nil, err
		}
		o.RepairedIf(routes.repair && len(refusedRoutes) == 0, "route")
		o.RepairedIf(fixed.repair && len(refusedFixed) == 0, "neighbour")
	}

	refused := map[netip.Prefix]error{}
	for rt, err := range refusedRoutes {
		refused[rt.Dst] = fmt.Errorf("the kernel refused the %s: %w", rt, err)
	}
	for i := 0; i < len(n.Peers) && len(refusedFixed) > 0; i++ {
		for _, h := range n.Peers[i].Hops {
			for _, e := range neighbours(n, h) {
				if err := refusedFixed[e]; err != nil {
					refused[h.CIDR] = fmt.Errorf("the kernel refused the %s: %w", e, err)
				}
			}
		}
	}
	return refused, nil
}

// Refused returns the kernel's reasons for the podCIDRs that it would not route.
// Do not change it.
func (r *Routes) Refused() map[netip.Prefix]error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refused
}

// Owned lists our routes and stand-in addresses. Neighbours go with their tunnel.
func (r *Routes) Owned(context.Context) (items []kernel.Item, err error) {
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	routes, routesErr := conn.RoutesOf(layout.RouteProtocol)
	for _, rt := range routes {
		items = append(items, rtnl.Item(rt.String(), func(c *rtnl.Conn) error { return rtnl.DeleteAll(c, []rtnl.Route{rt}) }))
	}
	standIns, err := findStandIns(conn)
	for _, a := range standIns {
		items = append(items, rtnl.Item("address "+a.Prefix.Addr().String(), func(c *rtnl.Conn) error { return c.DeleteAddress(a) }))
	}
	return items, errors.Join(routesErr, err)
}

// Measure counts the work on the tables that grow with the cluster.
func (*Routes) Measure(_ context.Context, _ *plan.Network, m status.Metrics) {
	m.Counter("route_writes_total", "Routes, neighbours and forwarding entries written or deleted.", rtnl.Writes.Load())
	m.Counter("route_dumps_total", "Kernel tables of links, routes or neighbours that were read whole.", rtnl.Dumps.Load())
}
