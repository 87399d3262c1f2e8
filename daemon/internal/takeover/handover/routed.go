package handover

import (
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/pkg/config"
)

// mostClients bounds the work on a node that many hosts route to.
const mostClients = 100

// routedIn finds a connection that another host has routed to a pod, and that only
// flannel's accept lets in. Most hosts with a closed FORWARD chain have none.
func (r hostRules) routedIn(n *plan.Network) error {
	if fw := r.cfg.Firewall; !fw.AcceptForward || fw.AcceptRouted || r.cfg.Backend == config.BackendExternal {
		return nil
	}
	if !slices.ContainsFunc(r.packets, r.opensByFlannel) {
		return nil // and conntrack, which may be large, is not read
	}
	for _, flow := range r.strangersFlows(n) {
		from, to := flow.Original.Source.Addr(), flow.Original.Destination
		p := rulewalk.Packet{
			In: rulewalk.Towards(r.conn, from), Out: rulewalk.Towards(r.conn, to.Addr()),
			Src: from, Dst: to.Addr(), Protocol: flow.Protocol, Port: to.Port(),
		}
		if p.In == nil || p.Out == nil || p.In.Name == "lo" || p.Out.Name == "lo" {
			continue
		}
		if drop, found := r.butForFlannel(p); found {
			return fmt.Errorf("%s connections that are routed to pods, such as from %s to %s, which flannel accepts: "+
				"set firewall.acceptRouted: true (--accept-routed)", drop, from, to)
		}
	}
	return nil
}

// butForFlannel returns where p would be dropped if flannel did not accept it.
func (r hostRules) butForFlannel(p rulewalk.Packet) (_ rulewalk.Drop, found bool) {
	for _, t := range r.tables {
		if drops := t.Without(flannel.ForwardChain).Follow(p); len(drops) > 0 && len(t.Follow(p)) == 0 {
			return drops[0], true
		}
	}
	return rulewalk.Drop{}, false
}

// opensByFlannel reports whether a connection the other way round from p needs flannel's accept.
func (r hostRules) opensByFlannel(p rulewalk.Packet) bool {
	p.In, p.Out, p.Src, p.Dst = p.Out, p.In, p.Dst, p.Src
	_, found := r.butForFlannel(p)
	return found
}

// strangersFlows returns an answered flow to a pod's own address, for each of some hosts outside the cluster.
func (r hostRules) strangersFlows(n *plan.Network) (flows []conntrack.Flow) {
	ranges, seen := slices.Concat(n.PodCIDRs, n.PodsOnly), map[netip.Addr]bool{}
	for _, peer := range n.Peers {
		for _, p := range peer.Ranges {
			if !inet.Covers(n.PodsOnly, p) {
				ranges = append(ranges, p)
			}
		}
		for _, a := range peer.Addresses {
			seen[a] = true
		}
	}
	_ = conntrack.Each(r.nft, func(f conntrack.Flow) { // what cannot be read is no evidence
		from, to := f.Original.Source.Addr(), f.Original.Destination.Addr()
		plain := f.Answered && f.Reply.Source.Addr() == to
		if plain && len(flows) < mostClients && !seen[from] && !inet.Contains(ranges, from) && inet.Contains(ranges, to) {
			seen[from], flows = true, append(flows, f)
		}
	})
	return flows
}
