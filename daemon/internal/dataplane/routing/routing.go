// Package routing makes the kernel carry pod traffic as the plan says: tunnel
// devices, routes, neighbours, forwarding entries and WireGuard peers.
//
// VXLAN needs no learning and no flooding. A peer's podCIDR is routed to a
// gateway on the tunnel, a fixed neighbour entry gives that gateway the peer's
// MAC, and a forwarding entry sends that MAC to the peer's address.
package routing

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

// Router writes plans to the kernel. Only Expects may be called concurrently.
type Router struct {
	cfg   *config.Config
	links *netlink.Handle
	conn  *rtnl.Conn
	// repaired is told the kind of each thing that was found changed.
	repaired func(kind string)

	// tunnelPlan is the last plan whose tunnels were all set up.
	tunnelPlan *plan.Plan
	devices    map[string]Device
	// surplus devices go once their routes have moved.
	surplus []Device
	standIn standIn
	// advertised is the uplink, if it is known to take router advertisements.
	advertised string
	wg         wireGuard

	// wanted is published before it is written, so that Expects knows the
	// notifications of our own writes.
	wanted atomic.Pointer[entries]
	// unsure is set while the kernel may differ from wanted.
	unsure   bool
	shadowed []string
}

// Device is a tunnel as the kernel has it.
type Device struct {
	Index int32
	// Name differs from the plan's if the device was adopted.
	Name string
}

// New returns a Router that has changed nothing yet.
func New(cfg *config.Config, links *netlink.Handle, conn *rtnl.Conn, repaired func(kind string)) *Router {
	r := &Router{cfg: cfg, links: links, conn: conn, repaired: repaired, unsure: true}
	r.wanted.Store(&entries{})
	return r
}

// Close stops userspace WireGuard. Kernel state stays as it is.
func (r *Router) Close() { r.wg.close() }

// Devices returns the tunnels by their name in the plan, or nil if the links
// have never been listed. Do not change it.
func (r *Router) Devices() map[string]Device { return r.devices }

// Result tells what keeps single podCIDRs from working.
type Result struct {
	// Refused holds the kernel's reasons.
	Refused map[netip.Prefix]error
	// Shadowed describes foreign routes that win over ours.
	Shadowed []string
}

// Routes writes the entries of p's peers and removes all that p has no use
// for. Tunnels must have been called with p. With audit set it compares with
// the kernel, otherwise with what it wrote last.
func (r *Router) Routes(p *plan.Plan, audit bool) (Result, error) {
	audit = audit || r.unsure
	r.unsure = true
	errs := []error{r.ensureStandIn(p, audit), r.wireGuardPeers(p, audit)}
	refused, err := r.writeEntries(p, audit)
	if errs = append(errs, err); err == nil && r.complete() {
		errs = append(errs, r.dropSurplus())
	}
	err = errors.Join(errs...)
	r.unsure = err != nil || len(refused) > 0 || !r.complete()
	return Result{Refused: refused, Shadowed: r.shadowed}, err
}

// complete reports whether all planned tunnels work. Until they do, nothing is
// removed: the old path is the only one.
func (r *Router) complete() bool { return r.tunnelPlan != nil }

// DropOldRejections removes the unreachable routes of cluster CIDRs that are no
// longer configured. One that was too wide may be what hides the API server, so
// this cannot wait for the list of Nodes.
func (r *Router) DropOldRejections() error {
	old, err := r.conn.Routes(func(rt rtnl.Route) bool {
		return rt.Protocol == rtnl.Protocol && rt.Type == unix.RTN_UNREACHABLE && !slices.Contains(r.cfg.ClusterCIDRs, rt.Dst)
	})
	if err != nil {
		return err
	}
	return deleteAll(r.conn, old)
}

// Remove deletes every route, tunnel and address of ours, and lists them.
func (r *Router) Remove(dryRun bool) (removed []string, err error) {
	routes, err := r.conn.Routes(func(rt rtnl.Route) bool { return rt.Protocol == rtnl.Protocol })
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	found, _, err := r.findTunnels()
	if err != nil {
		return nil, err
	}
	standIns, err := r.findStandIns()
	if err != nil {
		return nil, err
	}
	for _, rt := range routes {
		removed = append(removed, rt.String())
	}
	r.surplus = nil
	for _, l := range found {
		r.surplus = append(r.surplus, Device{l.Index, l.Name})
		removed = append(removed, "link "+l.Name)
	}
	for _, a := range standIns {
		removed = append(removed, "address "+a.addr.String())
	}
	if dryRun {
		return removed, nil
	}
	r.wanted.Store(&entries{})
	r.tunnelPlan, r.devices, r.unsure = nil, nil, true
	refused, err := rtnl.Delete(r.conn, routes)
	errs := []error{err, r.dropSurplus(), r.ensureStandIn(&plan.Plan{}, true), removeStaleSockets()}
	for rt, err := range refused {
		errs = append(errs, fmt.Errorf("removing the %s: %w", rt, err))
	}
	return removed, errors.Join(errs...)
}

// Expects reports whether a route or neighbour notification agrees with the
// plan, and whether it is about an entry of ours at all.
func (r *Router) Expects(m rtnl.Message) (expected, ours bool) {
	want := r.wanted.Load()
	switch m.Type {
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		if rt, ok := rtnl.ParseRoute(m.Body); ok {
			return agrees(want.routes, routeKey(rt), rt, m.Type == unix.RTM_DELROUTE, rt.Protocol == rtnl.Protocol)
		}
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		if n, ok := rtnl.ParseNeighbour(m.Body); ok && want.vxlans[n.Link] {
			return agrees(want.neighbours, neighbourKey(n), n, m.Type == unix.RTM_DELNEIGH, ownNeighbour(n))
		}
	}
	return true, false
}

func agrees[E comparable](want map[E]E, key, e E, deleted, marked bool) (expected, ours bool) {
	if planned, ok := want[key]; ok {
		return !deleted && planned == e, true
	}
	return deleted || !marked, marked
}
