package routing

import (
	"iter"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

// inKernel returns a planned route as the kernel has it.
func inKernel(rt plan.Route) rtnl.Route {
	kind := uint8(unix.RTN_UNICAST)
	if rt.Link == 0 {
		kind = unix.RTN_UNREACHABLE
	}
	if rt.Silent {
		kind = unix.RTN_BLACKHOLE
	}
	return rtnl.Route{
		Dst: rt.Dst, Gateway: rt.Gateway, Source: rt.Source, Link: rt.Link, OnLink: rt.OnLink, Metric: rt.Metric, MTU: uint32(rt.MTU),
		Type: kind, Protocol: layout.RouteProtocol,
	}
}

func neighbours(n *plan.Network, h plan.Hop) []rtnl.Neighbour {
	e, ok := n.Neighbour(h)
	if !ok {
		return nil
	}
	return []rtnl.Neighbour{
		{Link: e.Link, Addr: e.Gateway, MAC: e.MAC, Permanent: true},
		{Link: e.Link, Addr: e.Endpoint, MAC: e.MAC, Permanent: true, FDB: true, Via: n.Tunnel(h.Tunnel).Via},
	}
}

func allRoutes(n *plan.Network) iter.Seq[rtnl.Route] {
	return func(yield func(rtnl.Route) bool) {
		for _, rt := range n.Rejects {
			if !yield(inKernel(rt)) {
				return
			}
		}
		for rt := range ofAllHops(n, (*plan.Network).Routes) {
			if !yield(inKernel(rt)) {
				return
			}
		}
	}
}

func ofAllHops[E any](n *plan.Network, entries func(*plan.Network, plan.Hop) []E) iter.Seq[E] {
	return func(yield func(E) bool) {
		for _, peer := range n.Peers {
			for _, h := range peer.Hops {
				for _, e := range entries(n, h) {
					if !yield(e) {
						return
					}
				}
			}
		}
	}
}
