package takeover

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Adopt makes flannel's tunnels and WireGuard key ours, and disturbs no packet.
// From then on they are kept, repaired or dropped like any that we made.
func (n Node) Adopt(self *plan.Node) error {
	if theirs := published(self); theirs != nil && theirs.BackendType == "wireguard" {
		if err := copyKey(flannelKeyFile, n.Config.WireGuard.KeyFile, theirs.WireGuardKey); err != nil {
			// Peers follow a new key, at the cost of a longer gap.
			slog.Warn("cannot keep flannel's WireGuard key", "error", err)
		}
	}
	flannels, _, err := n.tunnels()
	if err != nil {
		return err
	}
	for _, link := range flannels {
		ours, _ := names(link)
		if link.Type() != "vxlan" && link.Type() != "wireguard" {
			err = n.Links.LinkDel(link) // of a backend that flannel left long ago
		} else {
			err = n.Links.LinkSetAlias(link, ours)
		}
		if err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("adopting %s: %w", link.Attrs().Name, err)
		}
		slog.Info("took over flannel's device", "link", link.Attrs().Name)
	}
	return nil
}

// Adopted reports whether one of our VXLAN devices was flannel's, in which case
// flannel's pods may still run.
func (n Node) Adopted() (bool, error) {
	_, ours, err := n.tunnels()
	return slices.ContainsFunc(ours, func(l netlink.Link) bool { return l.Type() == "vxlan" && deviceName.MatchString(l.Attrs().Name) }), err
}

// Clear removes flannel's routes, rules and conflist. All of p must stand. An
// error says what is left.
func (n Node) Clear(p *plan.Plan) error {
	err := n.clearRoutes(p)
	if err == nil && n.Config.Mode == config.ModeK3snet {
		err = n.shelveConflists()
	}
	if err != nil {
		return err
	}
	// The rules go last: they tell the next daemon that work is left.
	removed, err := firewall.RemoveFlannel(false)
	if len(removed) > 0 && err == nil {
		slog.Info("removed flannel's rules", "removed", removed)
	}
	return err
}

// flannelMetric is what the kernel gives a route that names no metric.
func flannelMetric(dst netip.Prefix) uint32 {
	return [2]uint32{0, 1024}[inet.FamilyOf(dst.Addr())]
}

// clearRoutes deletes flannel's routes on the uplink, which beat ours. They bear
// no mark, so they are known by their form. Those on a tunnel go with adoption.
func (n Node) clearRoutes(p *plan.Plan) error {
	if n.Config.Backend == config.BackendExternal {
		return nil
	}
	routes, err := n.Conn.Routes(func(rt rtnl.Route) bool { return rt.Type == unix.RTN_UNICAST || rt.Type == unix.RTN_BLACKHOLE })
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	routed := map[netip.Prefix]bool{}
	for _, rt := range routes {
		routed[rt.Dst] = routed[rt.Dst] || rt.Protocol == rtnl.Protocol
	}
	peers := map[netip.Prefix]*plan.Peer{}
	for i, peer := range p.Peers {
		for _, r := range peer.Node.Ranges() {
			peers[r] = &p.Peers[i]
		}
	}
	var doomed []rtnl.Route
	var errs []error
	for _, rt := range routes {
		own := p.Range(inet.FamilyOf(rt.Dst.Addr()))
		if rt.Protocol != unix.RTPROT_BOOT || rt.Metric != flannelMetric(rt.Dst) {
			continue
		}
		switch peer := peers[rt.Dst]; {
		case rt.Type == unix.RTN_BLACKHOLE && rt.Dst == own, rt.Gateway.IsValid() && peer != nil && routed[rt.Dst]:
			doomed = append(doomed, rt)
		case !rt.Gateway.IsValid():
		case peer != nil && !peer.Waiting:
			errs = append(errs, fmt.Errorf("flannel's %s stays, as k3snet has none to node %s: %s", rt, peer.Node.Name, peer.Problem))
		case rt.Dst.Bits() == own.Bits() && slices.ContainsFunc(n.Config.ClusterCIDRs, rt.Dst.Overlaps):
			doomed = append(doomed, rt) // to a Node that was deleted while flannel was down
		}
	}
	refused, err := rtnl.Delete(n.Conn, doomed)
	for rt, err := range refused {
		errs = append(errs, fmt.Errorf("removing flannel's %s: %w", rt, err))
	}
	if len(doomed) > 0 {
		slog.Info("removed flannel's routes", "count", len(doomed))
	}
	return errors.Join(append(errs, err)...)
}
