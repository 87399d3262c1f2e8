package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestTakeoverCheckRefusesOnlyOnEvidence(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true})
	n := l.Nodes[0]
	for _, node := range l.Nodes {
		node.StartFlannel(lab.Flannel{})
	}
	l.WaitMesh()
	n.StartDaemon()
	const (
		forward = "nft 'table inet host { chain f { type filter hook forward priority 0; policy drop; " +
			"iifname { cni0, flannel.1, flannel-v6.1 } accept; }; }'"
		input = "iptables-legacy -A INPUT -p udp -m conntrack --ctstate NEW -j ACCEPT; iptables-legacy -A INPUT -p udp -j DROP"
	)
	for _, c := range []struct{ script, want string }{
		{"ip route add blackhole fd00:42:0:1::/64", "done"},
		{"ip route add 10.42.1.0/24 via 192.168.77.1 metric 100", "done"},
		{"cd /var/lib/cni/networks; mkdir k8s-pod-network; touch -d 2001-01-01 k8s-pod-network/10.42.1.77", "done"},
		{forward, "refused: the policy of chain f of table inet host (nft) drops pod traffic by k3snet.1, which replaces flannel.1"},
		{"nft add rule inet host f iifname 'k3snet*' accept", "done"},
		{input, "refused: rule 2 of chain INPUT of table filter (iptables-legacy) drops VXLAN that is not tracked"},
		{"iptables-legacy -I INPUT -p udp --dport 8472 -j ACCEPT", "done"},
	} {
		n.Sh("%s", c.script)
		ask(n, "check", "check/")
		if err := answered(n, "check/"+c.want); err != nil {
			t.Errorf("after %s: want %q, but %v", c.script, c.want, err)
		}
		ask(n, "", "")
	}
}
