package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/host"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/layout"
)

// checkRouteLookups asks the kernel where packets for each peer would go. A fault
// that it finds is this node's, so the later checks leave that peer alone.
func checkRouteLookups(_ context.Context, f *facts) (findings []Finding, _ error) {
	if err := f.unplanned(); err != nil {
		return nil, err
	}
	tracer, err := host.NewTracer(f.conn, f.status.Node.Bridge, f.status.Node.PodCIDRs)
	if err != nil {
		return nil, err
	}
	add := func(finding *Finding) bool {
		if finding != nil && !slices.Contains(findings, *finding) {
			findings = append(findings, *finding)
		}
		return finding != nil
	}
	ownDiverted := add((*Finding)(tracer.ToOwnPods()))
	for _, p := range f.status.Peers {
		for i := range p.Routes {
			r := &p.Routes[i]
			explained := add((*Finding)(tracer.ToPeersPods(hopOf(r)))) || ownDiverted
			if !explained && f.unanswered[r.PodCIDR] {
				explained = add(f.missingRoute(p, r)) || add(f.underlayFault(tracer, r))
			}
			if explained {
				r.State = string(probe.Unknown)
				delete(f.unanswered, r.PodCIDR)
			}
		}
	}
	return findings, nil
}

func hopOf(r *status.Route) plan.Hop {
	return plan.Hop{CIDR: r.PodCIDR, Path: plan.Path(r.Path), Endpoint: r.Endpoint, MTU: r.MTU}
}

func (f *facts) missingRoute(p status.Peer, r *status.Route) *Finding {
	rt, err := f.conn.RouteTo(host.FirstPod(r.PodCIDR))
	if r.Path == string(plan.External) || err == nil && rt.Dst.Bits() >= r.PodCIDR.Bits() {
		return nil
	}
	return &Finding{
		fmt.Sprintf("this node has no route to %s, the pods of node %s", r.PodCIDR, p.Name),
		"a running daemon writes it, once its tunnel and the uplink are up",
	}
}

// underlayFault looks at the way to a peer's own address. It marks as down a peer
// that is on this node's link and does not even answer there.
func (f *facts) underlayFault(tracer *host.Tracer, r *status.Route) *Finding {
	self := f.status.Node
	flow := rtnl.Flow{From: inet.PairOf(self.Addresses...)[inet.FamilyOf(r.Endpoint)], To: r.Endpoint}
	if !flow.From.IsValid() || !flow.To.IsValid() {
		return nil
	}
	hops, err := f.conn.Match(flow)
	if err != nil {
		return &Finding{
			fmt.Sprintf("this node has no route from its address %s to %s", flow.From, flow.To),
			"add one, bring up the link or VPN that has it, or choose another uplink with --iface",
		}
	}
	rt := hops[0]
	link, _ := f.conn.LinkByIndex(rt.Link)
	rule, byRule := tracer.Rule(flow, rt.Table)
	silent := r.State != string(probe.Blocked)
	switch {
	case len(hops) > 1:
	case !link.Running:
		return &Finding{fmt.Sprintf("this node's link %s, which leads to other nodes, has no carrier", link.Name), "bring it up"}
	case byRule && link.Name != self.Interface:
		return &Finding{
			fmt.Sprintf("this node's ip rule %d sends packets for %s to table %d, and so out of %s instead of the uplink %s",
				rule, flow.To, rt.Table, link.Name, self.Interface),
			"put a rule ahead of it that looks the nodes' addresses up in the main table, or make that link the uplink with --iface",
		}
	case link.Name != self.Interface && r.Path == string(plan.VXLAN) && f.confined(r):
		return &Finding{
			fmt.Sprintf("this node's route to %s leads out of %s instead of the uplink %s, which alone may carry the tunnel",
				flow.To, link.Name, self.Interface),
			"bring back the uplink's route, or make that link the uplink with --iface",
		}
	case silent && rt.Gateway.IsValid() && f.unresolved(link, rt.Gateway):
		return &Finding{
			fmt.Sprintf("this node's gateway to other nodes, %s on %s, does not answer", rt.Gateway, link.Name),
			"check this node's cable, VLAN and routes",
		}
	case silent && !rt.Gateway.IsValid() && f.unresolved(link, flow.To):
		r.State = string(probe.Down)
	}
	return nil
}

// confined reports whether the daemon keeps a route's outer packets to the uplink.
func (f *facts) confined(r *status.Route) bool {
	tunnel, _ := f.conn.PathTo(host.FirstPod(r.PodCIDR))
	entries, _ := f.conn.FDB(tunnel.Link)
	return f.status.Drops[ruleset.DropCleartext] > 0 || slices.ContainsFunc(entries, func(e rtnl.Neighbour) bool { return e.Via != 0 })
}

// unresolved reports whether the kernel has asked for a neighbour's MAC in vain.
func (f *facts) unresolved(link rtnl.Link, a netip.Addr) bool {
	neighbours, _ := f.conn.Neighbours(link.Index)
	return link.Ethernet && slices.ContainsFunc(neighbours, func(n rtnl.Neighbour) bool { return n.Addr == a && n.MAC == inet.MAC{} })
}

// checkEgress asks the kernel how a pod's packet would leave the cluster, and how
// the answer would come back. One family with a way out is enough.
func checkEgress(_ context.Context, f *facts) (findings []Finding, _ error) {
	if err := f.unplanned(); err != nil {
		return nil, err
	}
	bridge, err := f.conn.LinkByName(f.status.Node.Bridge)
	if err != nil {
		return nil, errors.New("the node has no bridge yet")
	}
	routed := false
	for _, own := range f.status.Node.PodCIDRs {
		family := inet.FamilyOf(own.Addr())
		if !bridge.Sysctls.Forwards[family] {
			return findings, errors.New("forwarding is off")
		}
		out := rtnl.Flow{From: host.FirstPod(own), To: host.Outside[family], In: bridge.Index}
		hops, err := f.conn.Match(out)
		_, nodeErr := f.conn.RouteTo(out.To)
		routed = routed || err == nil || nodeErr == nil
		if err != nil && nodeErr == nil {
			findings = append(findings, Finding{
				fmt.Sprintf("this node has an %s way out of the cluster, but its routing rules give the pods of %s none", family, own),
				fmt.Sprintf("see ip rule, and ip route get %s from %s iif %s", out.To, out.From, bridge.Name),
			})
		}
		for _, hop := range hops {
			findings = append(findings, f.answersDropped(hop.Link, out)...)
		}
	}
	switch {
	case f.usesService() && f.serviceUnrouted():
		return append(findings, Finding{
			fmt.Sprintf("this node has no default route in %s, so the daemon cannot reach the API's Service %s",
				inet.FamilyOf(f.service.Addr()), f.service),
			"add one, which may lead nowhere in a cluster that is meant to be closed; or set the chart's kubeAPIURL",
		}), nil
	case routed:
		return findings, nil
	case f.hasGateway():
		return findings, errors.New("this node has no default route, so its pods reach only the networks that it has routes to")
	}
	return append(findings, Finding{
		"this node has no default route, so its pods cannot leave the cluster",
		"add one; in a cluster that is meant to be closed it may lead nowhere, and still lets the node itself reach Services",
	}), nil
}

// hasGateway reports whether the host was given a route through a router. With that
// and no default route, it is meant to reach only some networks.
func (f *facts) hasGateway() (found bool) {
	_, _ = f.conn.Routes(func(rt rtnl.Route) bool {
		found = found || rt.Gateway.IsValid() && rt.Protocol != layout.RouteProtocol
		return false
	})
	return found
}

// answersDropped finds what stops the answers to a flow that leaves by a link.
func (f *facts) answersDropped(index int, out rtnl.Flow) []Finding {
	link, err := f.conn.LinkByIndex(index)
	if err != nil || out.To.Is6() {
		return nil // IPv6 has neither setting
	}
	if !link.Sysctls.Forwards[inet.IPv4] {
		return []Finding{{
			"pods leave the cluster by " + link.Name + ", but forwarding is off there, so the answers are dropped",
			"a running daemon turns it on; remove whatever sets net/" + sysctl.IPv4(link.Name, "forwarding") + " to 0",
		}}
	}
	if _, err := f.conn.Match(rtnl.Flow{From: out.To, To: out.From, In: index}); err != nil && sysctl.StrictRP(link.Name) {
		return []Finding{{
			"pods leave the cluster by " + link.Name + ", but its strict rp_filter drops the answers",
			"set net/" + sysctl.IPv4(link.Name, "rp_filter") + " to 2",
		}}
	}
	return nil
}
