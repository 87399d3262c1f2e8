package status

import (
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
)

// PodRange returns the cluster's range of a family or, with a caveat for advice, the smallest one around the ranges in use.
func (s *Status) PodRange(clusterCIDRs []netip.Prefix, family inet.Family) (_ netip.Prefix, caveat string) {
	if given := inet.First(clusterCIDRs, family); given.IsValid() {
		return given, ""
	}
	own := inet.First(s.Node.PodCIDRs, family)
	around := own
	for _, p := range s.Peers {
		for _, r := range p.Routes {
			for inet.FamilyOf(r.PodCIDR.Addr()) == family && around.Bits() > 0 && !inet.Covers([]netip.Prefix{around}, r.PodCIDR) {
				around = netip.PrefixFrom(around.Addr(), around.Bits()-1).Masked()
			}
		}
	}
	// No cluster CIDR has more than 2^16 ranges, so such a range would trust strangers.
	if around.Bits() < own.Bits()-16 {
		return own, "; do the same for each other node's pod range"
	}
	return around, "; that range holds today's nodes, and the whole cluster CIDR would cover later ones"
}
