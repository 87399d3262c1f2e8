package daemon

import (
	"context"
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
)

// hostChange is the work after a change to the node's own links or routes. A
// link that goes down takes its IPv4 routes along without a notification.
const hostChange = readHost | checkRoutes | checkSysctls | checkPods

// watchError ends the daemon: without notifications it would be blind.
type watchError struct{ error }

// watchKernel turns the kernel's notifications into work until ctx ends.
func (d *daemon) watchKernel(ctx context.Context, fail context.CancelCauseFunc) error {
	watch := func(classify func(rtnl.Message) work, lost work, protocol int, groups ...int) error {
		l, err := rtnl.Listen(protocol, groups...)
		if err != nil {
			return err
		}
		d.tasks.Go(func() {
			if err := l.Run(ctx, func(m rtnl.Message) { d.queue.repair(classify(m)) }, func() { d.queue.repair(lost) }); err != nil {
				fail(watchError{err})
			}
		})
		return nil
	}
	// A kernel without nftables has nothing to tell about it.
	_ = watch(func(m rtnl.Message) work { return ruleWork(d.firewall.Classify(m)) },
		checkRules|checkForward|checkPods, unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	return watch(d.routingWork, hostChange, unix.NETLINK_ROUTE,
		unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_NETCONF,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_NETCONF)
}

func ruleWork(t firewall.Touched) (w work) {
	if t.Rules {
		w |= checkRules
	}
	if t.Forward {
		w |= checkForward
	}
	if t.HostPorts {
		w |= checkPods
	}
	return w
}

func (d *daemon) routingWork(m rtnl.Message) work {
	switch m.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		l, _ := rtnl.ParseLink(m.Body)
		// A bridge's messages about its ports have no kind.
		podSide := l.Kind == "veth" || l.Kind == "ifb" || l.Name == d.cfg.Bridge || len(m.Body) > 0 && m.Body[0] == unix.AF_BRIDGE
		if podSide && !d.shown.Load().watched[l.Index] {
			return checkPods
		}
		return hostChange
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		for typ, value := range rtnl.Attributes(m.Body, unix.SizeofIfAddrmsg) {
			if a, _ := netip.AddrFromSlice(value); typ == unix.IFA_ADDRESS && linkLocal6(a) && !plan.IsStandIn(a) {
				return 0 // every pod's port gets one
			}
		}
		return hostChange
	case unix.RTM_NEWNETCONF:
		const header, ifindex = 4, 1 // netconfmsg, NETCONFA_IFINDEX
		for typ, value := range rtnl.Attributes(m.Body, header) {
			// A negative index stands for "all" or "default".
			if typ == ifindex && len(value) == 4 {
				if index := int32(binary.NativeEndian.Uint32(value)); index < 0 || d.shown.Load().watched[index] {
					d.queue.repairs.add(checkSysctls) // forwarding cannot wait behind the pods
					return hostChange
				}
			}
		}
		return checkSysctls
	}
	switch expected, ours := d.router.Expects(m); {
	case !expected:
		return checkRoutes
	case ours || m.Type != unix.RTM_NEWROUTE && m.Type != unix.RTM_DELROUTE:
		return 0
	}
	if r, ok := rtnl.ParseRoute(m.Body); ok && r.Protocol != rtnl.Protocol && !linkLocal6(r.Dst.Addr()) {
		return hostChange
	}
	return 0
}

func linkLocal6(a netip.Addr) bool { return a.Is6() && a.IsLinkLocalUnicast() }
