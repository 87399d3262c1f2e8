package rules

import (
	"fmt"
	"strings"
	"testing"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

func TestRulesAreFoundAndRemoved(t *testing.T) {
	kerneltest.Isolate(t)
	const in6 = "ip6 flannel-ipv6"
	for _, step := range []struct{ script, want string }{
		{"iptables-nft -t nat -N FLANNEL-POSTRTG; iptables-legacy -N FLANNEL-FWD", "false false, false false"},
		{"iptables-nft -t nat -A POSTROUTING -j FLANNEL-POSTRTG; iptables-nft -t nat -A FLANNEL-POSTRTG -j MASQUERADE",
			"true false, false false"},
		{"iptables-legacy -A FLANNEL-FWD -j ACCEPT", "true true, false false"},
		{"nft add table " + in6 + "; nft add chain " + in6 + " forward; nft add chain " + in6 + " postrtg", "true true, false false"},
		{"nft add rule " + in6 + " forward accept; nft add rule " + in6 + " postrtg return", "true true, false true"},
		{"nft add rule " + in6 + " postrtg masquerade", "true true, true true"},
	} {
		kerneltest.Sh(t, "%s", step.script)
		if got := fmt.Sprint(InForce(t.Context(), inet.IPv4)) + ", " + fmt.Sprint(InForce(t.Context(), inet.IPv6)); got != step.want {
			t.Errorf("after %s: got %s, want %s", step.script, got, step.want)
		}
	}
	items, err := Owned(t.Context())
	kerneltest.Must(t, err)
	kerneltest.Must(t, kernel.Remove(items))
	const want = "iptables-nft chain FLANNEL-POSTRTG in table nat; iptables-legacy chain FLANNEL-FWD in table filter; " +
		"nftables table flannel-ipv6"
	left := kerneltest.Sh(t, "nft list ruleset; iptables-legacy-save")
	if got := strings.Join(kernel.Names(items), "; "); got != want || strings.Contains(strings.ToLower(left), "flannel") {
		t.Errorf("removed %s, and left %s", got, left)
	}
}
