package handover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/flannel/rules"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// release puts tunnels, routes and the WireGuard key in the form that flanneld
// expects to find when it starts. Traffic goes on.
func (h site) release(self *plan.Node) error {
	var backend string
	if self.Offer != nil {
		backend = self.Offer.BackendType
	}
	if backend == "wireguard" {
		if err := copyKey(h.cfg.WireGuard.KeyFile, flannel.KeyFile, self.Offer.WireGuardKey); err != nil {
			slog.Debug("cannot give flannel the WireGuard key", "error", err)
		}
	}
	if err := h.releaseRoutes(); err != nil {
		return err
	}
	_, ours, err := h.tunnels()
	if err != nil {
		return err
	}
	for _, link := range ours {
		if _, flannels := names(link); link.Name != flannels {
			err = h.rename(link, flannels)
		}
		if err == nil && link.Alias != "" {
			err = h.conn.SetLink(link, rtnl.Alias(""))
		}
		if err != nil {
			return fmt.Errorf("handing back %s: %w", link.Name, err)
		}
	}
	return nil
}

// releaseRoutes rewrites our routes as flannel's. With host-gw, flanneld would
// take one of ours for its own and miss it once we had deleted it.
func (h site) releaseRoutes() error {
	all, err := h.conn.Routes(func(rt rtnl.Route) bool { return rt.Type == unix.RTN_UNICAST })
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	var ours, theirs []rtnl.Route
	taken := map[netip.Prefix]bool{}
	for _, rt := range all {
		if rt.Protocol == layout.RouteProtocol {
			ours = append(ours, rt)
		} else if rt.Metric == flannel.RouteMetric(rt.Dst) {
			taken[rt.Dst] = true
		}
	}
	slices.SortFunc(ours, func(a, b rtnl.Route) int { return cmp.Compare(a.Metric, b.Metric) })
	for _, rt := range ours {
		if !taken[rt.Dst] && rt.Metric != plan.DeadEndMetric {
			taken[rt.Dst] = true
			rt.Protocol, rt.Metric = unix.RTPROT_BOOT, flannel.RouteMetric(rt.Dst)
			theirs = append(theirs, rt)
		}
	}
	if err := rtnl.ReplaceAll(h.conn, theirs); err != nil {
		return err
	}
	return rtnl.DeleteAll(h.conn, ours)
}

// rename keeps the link up where the kernel allows that, which is from 6.2.
// Otherwise it puts back what the link loses by going down.
func (h site) rename(link rtnl.Link, name string) error {
	if err := h.conn.SetLink(link, rtnl.Name(name), rtnl.Up(true)); !errors.Is(err, unix.EBUSY) {
		return err
	}
	routes, routesErr := h.conn.Routes(func(rt rtnl.Route) bool { return rt.Link == link.Index && rt.Protocol != unix.RTPROT_KERNEL })
	neighbours, neighboursErr := h.conn.Neighbours(link.Index)
	addrs, addrsErr := h.conn.Addresses(link.Index)
	if err := errors.Join(routesErr, neighboursErr, addrsErr); err != nil {
		return err
	}
	errs := []error{h.conn.SetLink(link, rtnl.Up(false)), h.conn.SetLink(link, rtnl.Name(name)), h.conn.SetLink(link, rtnl.Up(true))}
	for _, a := range addrs {
		if addr := a.Prefix.Addr(); addr.Is6() && !inet.IsLinkLocal6(addr) {
			errs = append(errs, h.conn.AddAddress(rtnl.Address{Prefix: a.Prefix, Link: link.Index}))
		}
	}
	neighbours = slices.DeleteFunc(neighbours, func(e rtnl.Neighbour) bool { return !e.Permanent })
	return errors.Join(append(errs, rtnl.ReplaceAll(h.conn, neighbours), rtnl.ReplaceAll(h.conn, routes))...)
}

// flannelServes returns nil once flanneld's rules and files can stand in for
// ours. The takeover removed its rules, so any that exist are new.
func (h site) flannelServes(ctx context.Context) error {
	env, err := readSubnetFile()
	if err != nil {
		return fmt.Errorf("waiting for flanneld to write %s", flannel.SubnetFile)
	}
	for f, key := range [2]string{"FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"} {
		if env[key] == "" {
			continue
		}
		masquerades, forwards := rules.InForce(ctx, inet.Family(f))
		// flanneld writes its forward rules last. They can be turned off, and
		// k3s masquerades IPv6 only on request.
		switch masquerading := strings.EqualFold(env["FLANNEL_IPMASQ"], "true"); {
		case forwards && (masquerades || !masquerading || inet.Family(f) == inet.IPv6):
		case !h.cfg.Firewall.AcceptForward && (masquerades || !masquerading && len(h.conflists()) > 0):
		default:
			return fmt.Errorf("waiting for flanneld to install its %s rules", inet.Family(f))
		}
	}
	return nil
}
