package handover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/flannel/rules"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// adopt makes flannel's tunnels and WireGuard key ours, and disturbs no packet.
// From then on they are kept, repaired or dropped like any that we made.
func (h site) adopt(self *plan.Node) error {
	if theirs := published(self); theirs != nil && theirs.BackendType == "wireguard" {
		if err := copyKey(flannel.KeyFile, h.cfg.WireGuard.KeyFile, theirs.WireGuardKey); err != nil {
			// Peers follow a new key, at the cost of a longer gap.
			slog.Warn("cannot keep flannel's WireGuard key", "error", err)
		}
	}
	flannels, _, err := h.tunnels()
	if err != nil {
		return err
	}
	for _, link := range flannels {
		ours, _ := names(link)
		if link.Kind != "vxlan" && link.Kind != "wireguard" {
			err = h.conn.DeleteLink(link) // of a backend that flannel left long ago
		} else {
			err = h.conn.SetLink(link, rtnl.Alias(ours))
		}
		if err != nil && !rtnl.IsGone(err) {
			return fmt.Errorf("adopting %s: %w", link.Name, err)
		}
		slog.Info("took over flannel's device", "link", link.Name)
	}
	return nil
}

// clear removes flannel's routes, rules and conflist. All of n must stand. An
// error says what is left.
func (h site) clear(ctx context.Context, n *plan.Network) error {
	err := h.clearRoutes(n)
	if err == nil && h.cfg.Mode == config.ModeK3snet {
		err = h.shelveConflists()
	}
	if err != nil {
		return err
	}
	// The rules go last: they tell the next daemon that work is left.
	items, err := rules.Owned(ctx)
	if err := errors.Join(err, kernel.Remove(items)); err != nil {
		return err
	}
	if removed := kernel.Names(items); len(removed) > 0 {
		slog.Info("removed flannel's rules", "removed", removed)
	}
	return nil
}

// clearRoutes deletes flannel's routes on the uplink, which beat ours. They bear
// no mark, so they are known by their form. Those on a tunnel go with adoption.
func (h site) clearRoutes(n *plan.Network) error {
	if h.cfg.Backend == config.BackendExternal {
		return nil
	}
	routes, err := h.conn.Routes(func(rt rtnl.Route) bool { return rt.Type == unix.RTN_UNICAST || rt.Type == unix.RTN_BLACKHOLE })
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	routed := map[netip.Prefix]bool{}
	for _, rt := range routes {
		routed[rt.Dst] = routed[rt.Dst] || rt.Protocol == layout.RouteProtocol
	}
	peers := map[netip.Prefix]*plan.Peer{}
	for _, peer := range n.Peers {
		for _, r := range peer.Node.Ranges() {
			peers[r] = peer
		}
	}
	var doomed []rtnl.Route
	var errs []error
	for _, rt := range routes {
		own := inet.First(n.PodCIDRs, inet.FamilyOf(rt.Dst.Addr()))
		if rt.Protocol != unix.RTPROT_BOOT || rt.Metric != flannel.RouteMetric(rt.Dst) {
			continue
		}
		switch peer := peers[rt.Dst]; {
		case rt.Type == unix.RTN_BLACKHOLE && rt.Dst == own:
			doomed = append(doomed, rt)
		case !rt.Gateway.IsValid():
		case peer != nil && routed[rt.Dst]:
			doomed = append(doomed, rt)
		case peer != nil && !peer.Waiting:
			errs = append(errs, fmt.Errorf("flannel's %s stays, as k3snet has none to node %s: %s", rt, peer.Node.Name, fmt.Sprint(peer.Problem)))
		case rt.Dst.Bits() == own.Bits() && slices.ContainsFunc(n.PodsOnly, rt.Dst.Overlaps):
			doomed = append(doomed, rt) // to a Node that was deleted while flannel was down
		}
	}
	err = rtnl.DeleteAll(h.conn, doomed)
	if len(doomed) > 0 {
		slog.Info("removed flannel's routes", "count", len(doomed))
	}
	return errors.Join(append(errs, err)...)
}
