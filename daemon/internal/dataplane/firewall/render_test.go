package firewall

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables/expr"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/pkg/config"
)

func tunnelledNode() ruleset.Subject {
	address := inet.PairOf(netip.MustParseAddr("192.0.2.1"))
	return ruleset.Subject{
		Config: new(config.Default()), PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/24"), netip.MustParsePrefix("fd00::/64")},
		Local: address, Public: address, Uplinks: [2]string{"eth0"}, Tunnels: []string{"k3snet.1"}, VXLAN: [2]bool{inet.IPv4: true},
	}
}

// steps counts the expressions that a packet meets in each filter chain, if it fails
// the first test of each rule until it comes to one of those named.
func steps(s ruleset.Subject, whys ...string) map[string]int {
	counts := map[string]int{}
	for _, chain := range nftChains(ruleset.Build(s)) {
		if chain.Base.Type != nft.Filter {
			continue
		}
		for _, r := range chain.Rules {
			if slices.ContainsFunc(whys, func(why string) bool { return r.Comment == comment(ruleset.Rule{Why: why}) }) {
				counts[chain.Name] += len(r.Exprs)
				break
			}
			counts[chain.Name] += 1 + slices.IndexFunc(r.Exprs, func(e expr.Any) bool { _, is := e.(*expr.Cmp); return is })
		}
	}
	return counts
}

// Each expression costs a small packet about 0.05% of its way from pod to pod.
func TestUsualPacketMeetsFewExpressions(t *testing.T) {
	got := steps(tunnelledNode(), "do not track VXLAN", "VXLAN from nodes, by the uplink", "decided at its start")
	if want := "map[forward:5 input:11 output:9 prerouting:11]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func TestOnlyNeededHooksAreInstalled(t *testing.T) {
	s := tunnelledNode()
	s.VXLAN, s.Tunnels, s.ByUplink = [2]bool{}, nil, true
	if got := steps(s); len(got) != 1 || got["forward"] == 0 {
		t.Errorf("with no tunnel: %v", got)
	}
}

// Such a connection may be older than the rules, or have begun outside FORWARD.
func TestAnsweredConnectionCanBeMarkedWhereAPeerHasNoTunnel(t *testing.T) {
	s := tunnelledNode()
	s.ByUplink = true
	rules := ruleset.Build(s).Chains[ruleset.Forward]
	if slices.ContainsFunc(rules, func(r ruleset.Rule) bool { return r.Connection == ruleset.Answered }) {
		t.Errorf("it leaves the chain early: %+v", rules)
	}
}
