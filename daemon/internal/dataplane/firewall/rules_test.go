package firewall

import (
	"fmt"
	"net/netip"
	"testing"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

func TestRulesDoNotGrowWithTheCluster(t *testing.T) {
	cfg := config.Default()
	p := &plan.Plan{PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")}, Uplink: &plan.Uplink{}, Offer: plan.Offer{MACs: [2]inet.MAC{{2}}}}
	small := build(&cfg, p, nil)
	for i := range 200 {
		p.PodRanges = append(p.PodRanges, netip.MustParsePrefix(fmt.Sprintf("10.0.%d.0/24", i)))
		p.NodeAddresses = append(p.NodeAddresses, netip.AddrFrom4([4]byte{192, 0, 2, byte(i / 2)}))
	}
	large := build(&cfg, p, nil)
	if pods, nodes := len(large.sets[setID{podsSet, inet.IPv4}]), len(large.sets[setID{nodesSet, inet.IPv4}]); !large.sameRules(small) || pods != 200 || nodes != 100 {
		t.Errorf("same rules: %t; %d ranges, %d addresses", large.sameRules(small), pods, nodes)
	}
}

func TestMerged(t *testing.T) {
	var in []netip.Prefix
	for _, text := range []string{"10.1.0.0/16", "::/0", "10.0.0.0/8", "ff00::/8"} {
		in = append(in, netip.MustParsePrefix(text))
	}
	if got := fmt.Sprint(merged(in)); got != "[10.0.0.0/8 ::/1 8000::/1]" {
		t.Error(got)
	}
}

func TestRejectsAll(t *testing.T) {
	for rule, want := range map[string]bool{
		"-j DROP": true,
		"-j REJECT --reject-with icmp-host-prohibited":                  true,
		`-m comment --comment "the -j end" -j DROP`:                     true,
		"-m comment --comment end -j REJECT":                            true,
		"-d 10.42.1.2/32 -j DROP":                                       false,
		`-m comment --comment "a b" -m conntrack --ctstate NEW -j DROP`: false,
		`-m comment --comment "a b" -m string --string "x" -j DROP`:     false,
		"-j DROPPED-LOG": false,
		"-j REJECT-SOME": false,
		"-j DOCKER-USER": false,
	} {
		if rejectsAll(rule) != want {
			t.Errorf("%s: want %t", rule, want)
		}
	}
}
