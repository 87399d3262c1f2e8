package policy

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/internal/pods/fence"
)

// same reports whether two lists or maps are the very same, as the source hands on what has not changed.
func same[T any](a, b T) bool {
	x, y := reflect.ValueOf(a), reflect.ValueOf(b)
	return x.Len() == y.Len() && x.UnsafePointer() == y.UnsafePointer()
}

// followWorld makes a new world if the namespaces or the nodes have changed in a way that policies can see.
func (e *Enforcer) followWorld(n *plan.Network, last, u spec.Update) {
	var world verdict.World
	fresh := e.world == nil
	if !fresh {
		world = *e.world
	}
	changed := fresh || !same(u.Namespaces, last.Namespaces)
	world.Namespaces = u.Namespaces
	if fresh || rangesDiffer(e.lastNetwork, n) {
		changed, world.Ranges = true, rangesOf(n)
	}
	if fresh || !same(u.Nodes, last.Nodes) {
		changed, world.Nodes = true, map[netip.Addr]spec.Labels{}
		for _, node := range u.Nodes {
			for _, a := range node.Addrs {
				world.Nodes[a] = node.Labels
			}
		}
	}
	e.lastNetwork = n
	if changed {
		e.mu.Lock()
		e.world = &world
		e.mu.Unlock()
		e.order(portsChanged)
	}
}

func rangesDiffer(before, after *plan.Network) bool {
	if before == after {
		return false
	}
	for was, is := range plan.Changes(before, after) {
		if was.Node == nil || is.Node == nil || !slices.Equal(was.Ranges, is.Ranges) || !slices.Equal(was.Node.Internal, is.Node.Internal) {
			return true
		}
	}
	return !slices.Equal(before.PodCIDRs, after.PodCIDRs) || !slices.Equal(before.Self.Internal, after.Self.Internal)
}

// rangesOf has only the podCIDRs whose claim stands, so none overlap.
func rangesOf(n *plan.Network) (ranges []verdict.Range) {
	for _, cidr := range n.PodCIDRs {
		ranges = append(ranges, verdict.Range{Prefix: cidr, Node: n.Self.Internal})
	}
	for _, peer := range n.Peers {
		for _, cidr := range peer.Ranges {
			if !slices.ContainsFunc(n.PodCIDRs, cidr.Overlaps) {
				ranges = append(ranges, verdict.Range{Prefix: cidr, Node: peer.Node.Internal})
			}
		}
	}
	slices.SortFunc(ranges, func(a, b verdict.Range) int { return a.Prefix.Addr().Compare(b.Prefix.Addr()) })
	return ranges
}

func inputOf(n *plan.Network, u spec.Update, world *verdict.World, ports []port) compile.Input {
	in := compile.Input{Policies: u.Policies, World: world, PodCIDRs: n.PodCIDRs, Expected: u.Local, Local: map[netip.Addr]*spec.LocalPod{}}
	for _, p := range ports {
		for _, a := range p.Addresses {
			if p.pod != nil {
				in.Local[a] = p.pod
			}
		}
	}
	return in
}

// noticeOf finds the namespaces in which no policy could select a pod, whatever its labels.
func noticeOf(u spec.Update, routers []string) fence.Notice {
	reached := map[string]bool{}
	var clusterWide []*spec.Policy
	for _, p := range u.Policies {
		if p.Subject.Namespace == "" {
			clusterWide = append(clusterWide, p)
		} else {
			reached[p.Subject.Namespace] = true
		}
	}
	if len(clusterWide) == 0 {
		return fence.Notice{Except: slices.Sorted(maps.Keys(reached)), Routers: routers}
	}
	// A namespace that is made while the daemon is down may have any labels.
	notice := fence.Notice{Closed: true, Routers: routers}
	for name, labels := range u.Namespaces {
		if !reached[name] && !slices.ContainsFunc(clusterWide, func(p *spec.Policy) bool { return verdict.Reaches(&p.Subject, name, labels) }) {
			notice.Except = append(notice.Except, name)
		}
	}
	slices.Sort(notice.Except)
	return notice
}
