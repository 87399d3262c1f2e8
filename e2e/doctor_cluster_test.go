package e2e

import (
	"fmt"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// wantAmong waits for a finding in a pod's environment, beside which the daemon may report a condition.
func wantAmong(n *lab.Node, env []string, check, text string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(fmt.Sprintf("doctor's %s says %q", check, text), func() error {
		if d := diagnose(n, lab.Cmd{Env: env}); !strings.Contains(d.says(check), text) {
			return fmt.Errorf("it says:\n%s", d.says(""))
		}
		return nil
	})
}

func TestDoctorOnWhatKubernetesNeeds(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n, n2 := l.Nodes[0], l.Nodes[1]
	l.WaitMesh()

	n2.Pod().ServeNames()
	dns := "--dns=" + n2.Pod().IP(lab.V4).String()
	wantNoFinding(n, dns)
	n2.NFT("table inet wall { chain pass { type filter hook forward priority 0; udp dport 53 drop; }; }")
	wantFinding(n, "dns", ":53 gives no answer", dns)
	wantFinding(n2, "foreign-firewall", `rule 1 of chain pass of table inet wall \(nft\) drops the pods' DNS \(UDP port 53\)`)
	n2.Sh("nft delete table inet wall")

	n.Serve(10250)
	reachKubelet := func() error { _, err := n.Pod().TCP(n.IP(lab.V4), 10250); return err }
	n.Sh(`iptables-nft -N ufw-user-input; iptables-nft -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
		iptables-nft -A INPUT -j ufw-user-input; iptables-nft -A INPUT -i lo -j ACCEPT; iptables-nft -A INPUT -p icmp -j ACCEPT
		iptables-nft -A ufw-user-input -p udp --dport 8472 -j ACCEPT; iptables-nft -P INPUT DROP`)
	if reachKubelet() == nil {
		t.Error("the rules let a pod reach its node")
	}
	wantFinding(n, "pod-to-node", `policy of chain INPUT .* drops traffic from pods to this node's kubelet .* => ufw allow from 10.42.0.0/22;`)
	n.Sh("iptables-nft -A ufw-user-input -s 10.42.0.0/22 -j ACCEPT") // what that command does
	l.Eventually("the advice works", reachKubelet)
	wantNoFinding(n)

	n.Sh("iptables-nft -P INPUT ACCEPT; iptables-nft -N KUBE-SERVICES")
	wantOnly(n, "kube-proxy", "kube-proxy has stopped")
	n.Serve(10249)
	wantNoFinding(n)
	n.Sh("iptables-nft -X KUBE-SERVICES")

	l.Router.Sh("ip route add unreachable 10.43.0.0/16")
	wantAmong(n, []string{"KUBERNETES_SERVICE_HOST=10.43.0.1", "KUBERNETES_SERVICE_PORT=443"}, "api-service", "kube-proxy has no rules here")

	n.NFT("table inet wall { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }")
	wantFinding(n, "api-server", "the API server cannot be reached")
}

func TestCommandsOfANodeOnALaptop(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true, NoPlugin: true})
	laptop := l.Nodes[0]
	for _, args := range [][]string{{"status"}, {"drops"}, {"doctor"}, {"doctor", "--kubeconfig=/etc/absent"}} {
		if got, _ := laptop.Command(args...); got.Code != 1 || got.Stdout != "" || !strings.Contains(got.Stderr, "kubectl k3snet") {
			t.Errorf("%v gave %+v", args, got)
		}
	}
}
