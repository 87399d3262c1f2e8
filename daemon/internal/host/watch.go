package host

import (
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// hostChange follows a change to the node's own links or routes. A link that
// goes down takes its IPv4 routes along without a notification.
const hostChange = loop.Host | loop.Routes | loop.Sysctls | loop.Pods

// Watch turns the kernel's notifications into topics.
func (h *Part) Watch(ctx context.Context, e loop.Events) error {
	listener, err := kernel.Listen(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_NETCONF,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_NETCONF,
		unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_NEXTHOP)
	if err != nil {
		return err
	}
	// Those of a large start would overrun the socket. That costs only an audit, so a refusal is no error.
	_ = listener.Ignore(h.Conn.Port(), unix.RTM_NEWROUTE, unix.RTM_NEWNEIGH)
	h.plan.Store(&plan.Plan{})
	lost := func() {
		h.Missed()
		h.moved.Store(true)
		e.Raise(hostChange)
	}
	each := func(m kernel.Message) {
		t := h.topic(m)
		if t&loop.Host != 0 && !h.leavesWays(m) {
			h.moved.Store(true)
		}
		e.Raise(t)
	}
	e.Go(func() error { return listener.Run(ctx, each, lost) })
	return nil
}

func (h *Part) topic(m kernel.Message) loop.Topic {
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		l, _ := rtnl.ParseLink(m.Data)
		podSide := l.Kind == "veth" || l.Kind == "ifb" || l.Name == h.Config.Bridge || l.FromBridge
		if podSide && !h.concerns(l.Index) {
			return loop.Pods
		}
		return hostChange
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		a, _ := rtnl.ParseAddress(m.Data)
		if addr := a.Prefix.Addr(); inet.IsLinkLocal6(addr) && !plan.IsStandIn(addr) {
			return 0 // every pod's port gets one
		}
		return hostChange
	case unix.RTM_NEWNETCONF:
		if index, ok := rtnl.ParseNetconf(m.Data); ok && (index < 0 || h.concerns(index)) {
			return hostChange | loop.Forwarding
		}
		return loop.Sysctls
	case unix.RTM_NEWRULE, unix.RTM_DELRULE, unix.RTM_NEWNEXTHOP, unix.RTM_DELNEXTHOP:
		return loop.Host
	}

	expected, ours := h.Expects(m)
	if !expected {
		return loop.Routes
	}
	isRoute := m.Header.Type == unix.RTM_NEWROUTE || m.Header.Type == unix.RTM_DELROUTE
	if ours || !isRoute {
		return 0
	}
	switch r, ok := rtnl.ParseAnyRoute(m.Data); {
	case !ok, r.Protocol == layout.RouteProtocol, r.Table == unix.RT_TABLE_LOCAL, inet.IsLinkLocal6(r.Dst.Addr()):
		return 0
	case !h.isTunnel(r.Link) && !h.interest.overlaps(r.Dst, h.Config, h.plan.Load()):
		return 0
	case r.Table != 0:
		return loop.Host
	}
	return hostChange
}

// leavesWays tells the changes that our own start makes, which move no way to a peer.
func (h *Part) leavesWays(m kernel.Message) bool {
	n := h.plan.Load().Network
	amongOwnPods := func(p netip.Prefix) bool { return n != nil && inet.Covers(n.PodCIDRs, p.Masked()) }
	switch m.Header.Type {
	case unix.RTM_NEWLINK:
		l, _ := rtnl.ParseLink(m.Data)
		return plan.CarriesPods(h.Config.Bridge, l.Name, l.Alias)
	case unix.RTM_NEWADDR:
		a, _ := rtnl.ParseAddress(m.Data)
		return amongOwnPods(a.Prefix)
	case unix.RTM_NEWROUTE:
		r, _ := rtnl.ParseAnyRoute(m.Data)
		return amongOwnPods(r.Dst)
	}
	return m.Header.Type == unix.RTM_NEWNETCONF
}

// concerns reports whether a link is one of the host's own, or a tunnel.
func (h *Part) concerns(index int) bool {
	host := h.host.Load()
	return host != nil && slices.ContainsFunc(host.Links, func(l plan.Link) bool { return l.Index == index }) || h.isTunnel(index)
}

func (h *Part) isTunnel(index int) bool {
	n := h.plan.Load().Network
	return n != nil && index != 0 && slices.ContainsFunc(n.Tunnels, func(t plan.Tunnel) bool { return t.Device.Index == index })
}
