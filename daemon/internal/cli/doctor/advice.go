package doctor

import (
	"fmt"
	"regexp"
	"strings"

	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/daemon/internal/trace"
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
	var manager trace.Manager
	if strings.HasSuffix(table, "firewalld") {
		manager = trace.Firewalld
	} else if tool != rulewalk.NFT && (ufwSigns.MatchString(b.Chain) || b.Rule == 0 && f.sign(ufwSigns) != "") {
		manager = trace.UFW
	}
	forwarded := b.packet.In != nil && b.packet.Out != nil
	need := trace.Opening{Port: b.port, Outgoing: b.packet.In == nil, Forwarded: forwarded}
	need.Source, need.Caveat = f.status.PodRange(f.cfg.ClusterCIDRs, inet.FamilyOf(b.packet.Dst))
	switch command := need.CommandOf(manager); {
	case command != "":
		return command
	case b.port != 0:
		return fmt.Sprintf("accept UDP port %d between the nodes there (see: %s)", b.port, show)
	case forwarded:
		return fmt.Sprintf("accept traffic from and to the pod ranges there (see: %s); an accept in another table cannot undo a drop", show)
	}
	return fmt.Sprintf("accept traffic from the pod ranges there (see: %s)", show)
}
