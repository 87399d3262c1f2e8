// Package routing makes the kernel carry pod traffic as the plan says: tunnel
// devices, routes, neighbours, forwarding entries and WireGuard peers.
//
// VXLAN needs no learning and no flooding. A peer's podCIDR is routed to a
// gateway on the tunnel, a fixed neighbour entry gives that gateway the peer's
// MAC, and a forwarding entry sends that MAC to the peer's address.
package routing

import (
	"context"
	"log/slog"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// New returns the two parts between which the firewall goes: its rules name the
// tunnels, and a range must not be routed while it would still be masqueraded.
func New(conn *rtnl.Conn, secrets config.WireGuard) (*Tunnels, *Routes) {
	t := &Tunnels{conn: conn}
	t.routes = &Routes{conn: conn, tunnels: t, secrets: secrets}
	t.routes.Stop()
	return t, t.routes
}

// Rejections removes the unreachable routes of cluster CIDRs that are no longer
// configured, while they may be what keeps the list of Nodes from arriving.
type Rejections struct {
	loop.OwnsNothing
	Conn *rtnl.Conn
}

// Apply does nothing once the Nodes have been listed: Routes sees to it then.
func (r *Rejections) Apply(_ context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	if !p.CutOff {
		return o
	}
	ours, err := r.Conn.RoutesOf(layout.RouteProtocol)
	old := slices.DeleteFunc(ours, func(rt rtnl.Route) bool {
		rejects := rt.Type == unix.RTN_UNREACHABLE || rt.Metric == plan.DeadEndMetric
		return !rejects || slices.Contains(p.ClusterCIDRs, rt.Dst)
	})
	if err == nil {
		err = rtnl.DeleteAll(r.Conn, old)
	}
	if err != nil {
		slog.Warn("cannot remove the routes of earlier cluster CIDRs", "error", err)
		o.Retry = true
	}
	return o
}
