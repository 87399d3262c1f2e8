package rulewalk

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// The lab compares this package's answers with the kernel's, for nftables too.
// These cases are about doubt.
func TestFollow(t *testing.T) {
	p := Packet{
		In: &Link{Name: "cni0"}, Out: &Link{Name: "k3snet.1"},
		Src: netip.MustParseAddr("10.42.1.0"), Dst: netip.MustParseAddr("10.42.2.0"),
		Protocol: unix.IPPROTO_TCP, Port: 5000, MarkBits: 0x1000,
	}
	const policy = "the policy of chain FORWARD"
	for rules, want := range map[string]string{
		"-P FORWARD ACCEPT": "",
		"-P FORWARD DROP":   policy,
		"-P INPUT DROP":     "",
		"-P FORWARD DROP; -A FORWARD -i cni+ -j ACCEPT":                                                "",
		"-P FORWARD DROP; -A FORWARD ! -i cni0 -j ACCEPT":                                              policy,
		"-P FORWARD DROP; -A FORWARD -m mark --mark 0x1000/0x1000 -j ACCEPT":                           "",
		"-P FORWARD DROP; -A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT":                           policy,
		"-P FORWARD DROP; -A FORWARD -j MARK --set-xmark 0x1; -A FORWARD -m mark --mark 0x1 -j ACCEPT": "",
		"-P FORWARD DROP; -A FORWARD -m set --match-set pods src -j ACCEPT":                            "",
		`-P FORWARD DROP; -A FORWARD -m comment --comment "a \" -j ACCEPT" -j LOG`:                     policy,
		"-P FORWARD ACCEPT; -A FORWARD -m set --match-set bad src -j DROP":                             "",
		"-P FORWARD ACCEPT; -A FORWARD -m conntrack --ctstate INVALID -j DROP":                         "",
		"-P FORWARD ACCEPT; -A FORWARD -p tcp -m multiport --dports 22,4000:6000 -j REJECT":            "rule 1 of chain FORWARD of table filter (iptables) rejects",
		"-P FORWARD ACCEPT; -A FORWARD -j A; -A A -d 10.0.0.0/24 -j RETURN; -A A -j DROP":              "rule 2 of chain A",
		"-P FORWARD ACCEPT; -A FORWARD -j A; -A A -m limit --limit 1/s -j RETURN; -A A -j DROP":        "",
		"-P FORWARD ACCEPT; -A FORWARD -g A; -A FORWARD -j DROP":                                       "",
		"-P FORWARD DROP; -A FORWARD -j A; -A A -j A":                                                  "",
	} {
		drops := ParseIPTables("iptables", "filter", false, strings.ReplaceAll(rules, "; ", "\n")).Follow(p)
		if want == "" && len(drops) > 0 || want != "" && (len(drops) != 1 || !strings.Contains(drops[0].String(), want)) {
			t.Errorf("%s: got %v, want %q", rules, drops, want)
		}
	}
}
