package host

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/pkg/config"
)

// interest has the addresses that any part looks up or routes. A host's other
// routes, of which a router has a million, can change nothing for us.
type interest struct {
	// networks are those that ranges was made for.
	networks [2]*plan.Network
	ranges   []netipx.IPRange
}

// overlaps makes the ranges only when asked, since on most hosts no route ever changes.
func (in *interest) overlaps(dst netip.Prefix, cfg *config.Config, p *plan.Plan) bool {
	if n := p.Network; n != nil && slices.ContainsFunc(n.PodCIDRs, dst.Overlaps) {
		return true // as our bridge's route does
	}
	if networks := [2]*plan.Network{p.Network, p.Proposed}; in.ranges == nil || networks != in.networks {
		in.networks = networks
		in.ranges = rangesOf(cfg, slices.Compact(networks[:]))
	}
	r := netipx.RangeOfPrefix(dst)
	i, _ := slices.BinarySearchFunc(in.ranges, r.From(), func(e netipx.IPRange, a netip.Addr) int { return e.To().Compare(a) })
	return i < len(in.ranges) && in.ranges[i].Overlaps(r)
}

func rangesOf(cfg *config.Config, networks []*plan.Network) []netipx.IPRange {
	var b netipx.IPSetBuilder
	add := func(prefixes []netip.Prefix, addrs []netip.Addr) {
		for _, p := range prefixes {
			b.AddPrefix(p)
		}
		for _, a := range addrs {
			b.Add(a)
		}
	}
	add(cfg.ClusterCIDRs, append(Outside.List(), cfg.Node.InterfaceCanReach))
	for _, n := range networks {
		if n == nil {
			continue
		}
		add(n.PodCIDRs, nil)
		for _, peer := range n.Peers {
			add(peer.Node.Ranges(), peer.Node.Endpoints())
		}
	}
	set, _ := b.IPSet() // it passes over what is not valid
	return set.Ranges()
}
