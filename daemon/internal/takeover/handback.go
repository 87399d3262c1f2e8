package takeover

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/internal/inet"
)

// Release puts tunnels, routes and the WireGuard key in the form that flanneld
// expects to find when it starts. Traffic goes on.
func (n Node) Release(self *plan.Node) error {
	var backend string
	if self.Offer != nil {
		backend = self.Offer.BackendType
	}
	if backend == "wireguard" {
		if err := copyKey(n.Config.WireGuard.KeyFile, flannelKeyFile, self.Offer.WireGuardKey); err != nil {
			slog.Debug("cannot give flannel the WireGuard key", "error", err)
		}
	}
	if err := n.releaseRoutes(); err != nil {
		return err
	}
	_, ours, err := n.tunnels()
	if err != nil {
		return err
	}
	for _, link := range ours {
		if _, flannels := names(link); link.Attrs().Name != flannels {
			err = n.rename(link, flannels)
		}
		if err == nil && link.Attrs().Alias != "" {
			err = n.Links.LinkSetAlias(link, "")
		}
		if err != nil {
			return fmt.Errorf("handing back %s: %w", link.Attrs().Name, err)
		}
	}
	return nil
}

// releaseRoutes rewrites our routes as flannel's. With host-gw, flanneld would
// take one of ours for its own and miss it once we had deleted it.
func (n Node) releaseRoutes() error {
	all, err := n.Conn.Routes(func(rt rtnl.Route) bool { return rt.Type == unix.RTN_UNICAST })
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	var ours, theirs []rtnl.Route
	taken := map[netip.Prefix]bool{}
	for _, rt := range all {
		if rt.Protocol == rtnl.Protocol {
			ours = append(ours, rt)
		} else if rt.Metric == flannelMetric(rt.Dst) {
			taken[rt.Dst] = true
		}
	}
	slices.SortFunc(ours, func(a, b rtnl.Route) int { return cmp.Compare(a.Metric, b.Metric) })
	for _, rt := range ours {
		if !taken[rt.Dst] {
			taken[rt.Dst] = true
			rt.Protocol, rt.Metric = unix.RTPROT_BOOT, flannelMetric(rt.Dst)
			theirs = append(theirs, rt)
		}
	}
	if err := firstRefusal(rtnl.Replace(n.Conn, theirs)); err != nil {
		return err
	}
	return firstRefusal(rtnl.Delete(n.Conn, ours))
}

func firstRefusal[E rtnl.Entry](refused map[E]error, err error) error {
	for e, err := range refused {
		return fmt.Errorf("the %s: %w", e, err)
	}
	return err
}

// rename keeps the link up where the kernel allows that, which is from 6.2.
// Otherwise it puts back what the link loses by going down.
func (n Node) rename(link netlink.Link, name string) error {
	if err := n.Links.LinkSetName(link, name); !errors.Is(err, unix.EBUSY) {
		if err != nil {
			return err
		}
		return n.Links.LinkSetUp(link)
	}
	index := int32(link.Attrs().Index)
	routes, routesErr := n.Conn.Routes(func(rt rtnl.Route) bool { return rt.Link == index && rt.Protocol != unix.RTPROT_KERNEL })
	neighbours, neighboursErr := n.Conn.Neighbours(index)
	addrs, addrsErr := underlay.Retry(func() ([]netlink.Addr, error) { return n.Links.AddrList(link, netlink.FAMILY_V6) })
	if err := errors.Join(routesErr, neighboursErr, addrsErr); err != nil {
		return err
	}
	errs := []error{n.Links.LinkSetDown(link), n.Links.LinkSetName(link, name), n.Links.LinkSetUp(link)}
	for _, a := range addrs {
		if !a.IP.IsLinkLocalUnicast() {
			errs = append(errs, n.Links.AddrReplace(link, &netlink.Addr{IPNet: a.IPNet, Flags: unix.IFA_F_NODAD}))
		}
	}
	neighbours = slices.DeleteFunc(neighbours, func(e rtnl.Neighbour) bool { return !e.Permanent })
	return errors.Join(append(errs, firstRefusal(rtnl.Replace(n.Conn, neighbours)), firstRefusal(rtnl.Replace(n.Conn, routes)))...)
}

// FlannelServes returns nil once flanneld's rules and files can stand in for
// ours. The takeover removed its rules, so any that exist are new.
func (n Node) FlannelServes() error {
	env, err := readSubnetFile()
	if err != nil {
		return fmt.Errorf("waiting for flanneld to write %s", subnetFile)
	}
	for f, key := range [2]string{"FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"} {
		if env[key] == "" {
			continue
		}
		masquerades, forwards := firewall.FlannelRules(inet.Family(f))
		// flanneld writes its forward rules last. They can be turned off, and
		// k3s masquerades IPv6 only on request.
		switch masquerading := strings.EqualFold(env["FLANNEL_IPMASQ"], "true"); {
		case forwards && (masquerades || !masquerading || inet.Family(f) == inet.IPv6):
		case !n.Config.Firewall.AcceptForward && (masquerades || !masquerading && len(n.conflists()) > 0):
		default:
			return fmt.Errorf("waiting for flanneld to install its %s rules", inet.Family(f))
		}
	}
	return nil
}

// DisownBridge takes our mark off the bridge, so that an uninstall leaves it.
func (n Node) DisownBridge() error {
	link, err := n.Links.LinkByName(n.Config.Bridge)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil
	}
	if err != nil || !strings.HasPrefix(link.Attrs().Alias, "k3snet") {
		return err
	}
	return n.Links.LinkSetAlias(link, "")
}
