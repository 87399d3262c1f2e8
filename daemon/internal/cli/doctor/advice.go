package doctor

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/internal/inet"
)

var ufwSigns = regexp.MustCompile(`\bufw6?-`)

// iptablesOf names the program that keeps the tables of an nftables family.
var iptablesOf = map[string]string{"ip": "iptables-nft", "ip6": "ip6tables-nft"}

// firewallFix advises in the terms of the program that wrote the rule, which would undo a change made behind its back.
func (f *facts) firewallFix(b blockage) string {
	tool, table := b.Tool, b.Table
	if family, name, _ := strings.Cut(table, " "); name == "filter" && b.Base == strings.ToUpper(b.Base) && iptablesOf[family] != "" {
		tool, table = iptablesOf[family], name
	}
	show := fmt.Sprintf("%s -t %s -S %s", tool, table, b.Chain)
	if tool == rulewalk.NFT {
		show = fmt.Sprintf("nft list chain %s %s", table, b.Chain)
	}
	firewalld := strings.HasSuffix(table, "firewalld")
	ufw := tool != rulewalk.NFT && (ufwSigns.MatchString(b.Chain) || b.Rule == 0 && f.sign(ufwSigns) != "")
	pods, caveat := f.podRange(inet.FamilyOf(b.packet.Dst))
	forwarded := b.packet.In != nil && b.packet.Out != nil
	switch {
	case b.port != 0 && firewalld:
		return fmt.Sprintf("firewall-cmd --permanent --add-port=%d/udp, then firewall-cmd --reload", b.port)
	case b.port != 0 && ufw && b.packet.In == nil:
		return fmt.Sprintf("ufw allow out %d/udp", b.port)
	case b.port != 0 && ufw:
		return fmt.Sprintf("ufw allow %d/udp", b.port)
	case b.port != 0:
		return fmt.Sprintf("accept UDP port %d between the nodes there (see: %s)", b.port, show)
	case firewalld:
		return fmt.Sprintf("firewall-cmd --permanent --zone=trusted --add-source=%s, then firewall-cmd --reload%s", pods, caveat)
	case ufw && forwarded:
		return fmt.Sprintf("ufw route insert 1 allow from %s%s", pods, caveat)
	case ufw:
		return fmt.Sprintf("ufw allow from %s%s", pods, caveat)
	case forwarded:
		return fmt.Sprintf("accept traffic from and to the pod ranges there (see: %s); an accept in another table cannot undo a drop", show)
	}
	return fmt.Sprintf("accept traffic from the pod ranges there (see: %s)", show)
}

// podRange returns the cluster's range of a family or, with a caveat, the smallest one around the ranges in use.
func (f *facts) podRange(family inet.Family) (_ netip.Prefix, caveat string) {
	if given := inet.First(f.cfg.ClusterCIDRs, family); given.IsValid() {
		return given, ""
	}
	own := inet.First(f.status.Node.PodCIDRs, family)
	around := own
	for _, p := range f.status.Peers {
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
