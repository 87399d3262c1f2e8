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
	stranger := l.AddHost("stranger")
	stranger.Plug(l.LAN, "eth0", "192.168.77.50/24")
	stranger.Sh("ip route add 10.42.1.0/24 via %s", n.IP(lab.V4))
	check := func(script, want string) {
		t.Helper()
		n.Sh("%s", script)
		ask(n, "check", "check/")
		if err := answered(n, "check/"+want); err != nil {
			t.Errorf("after %s: want %q, but %v", script, want, err)
		}
		ask(n, "", "")
	}
	for _, c := range []struct{ script, want string }{
		{"ip route add blackhole fd00:42:0:1::/64", "done"},
		{"ip route add 10.42.1.0/24 via 192.168.77.1 metric 100", "done"},
		{"cd /var/lib/cni/networks; mkdir k8s-pod-network; touch -d 2001-01-01 k8s-pod-network/10.42.1.77", "done"},
		{forward, "refused: the policy of chain f of table inet host (nft) drops pod traffic by k3snet.1, which replaces flannel.1"},
		{"nft add rule inet host f iifname 'k3snet*' accept", "done"},
		{"nft delete table inet host; " + input, "done"},
		{"iptables-legacy -N SSH; iptables-legacy -A INPUT -i flannel.1 -j SSH", "done"},
		{"iptables-legacy -A SSH -p tcp --dport 22 -j DROP",
			"refused: rule 3 of chain INPUT of table filter (iptables-legacy) drops some traffic by flannel.1, but none by k3snet.1"},
		{"iptables-legacy -A INPUT -i k3snet+ -j SSH", "done"},
		{"iptables -I FORWARD -o flannel.1 -d 10.42.2.9 -p udp -j REJECT",
			"refused: rule 1 of chain FORWARD of table ip filter (nft) rejects some traffic by flannel.1"},
		{"iptables -R FORWARD 1 -j REJECT",
			"refused: rule 1 of chain FORWARD of table ip filter (nft) rejects pod traffic under flannel, which k3snet would accept"},
		{"iptables -I FORWARD -s 10.42.0.0/16 -j ACCEPT", "done"},
		{"iptables -D FORWARD 1; iptables -D FORWARD 1; iptables -P FORWARD DROP", "done"},
	} {
		check(c.script, c.want)
	}
	l.Must(stranger.SeenAs(n.Pod().IP(lab.V4), stranger.IP(lab.V4)))
	check("true", "refused: the policy of chain FORWARD of table ip filter (nft) drops connections that are routed to pods, such as from 192.168.77.50")
	check("iptables -I FORWARD -s 192.168.77.50 -j ACCEPT", "done")
	n.RestartDaemon("--accept-routed")
	check("iptables -D FORWARD 1", "done")
}
