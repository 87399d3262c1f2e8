package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// holds returns nil if the daemon has measured a condition, and found it in order.
func holds(n *lab.Node, condition string) error {
	metrics, err := n.Get("http://127.0.0.1:9477/metrics")
	if err == nil && !strings.Contains(metrics, `k3snet_condition{name="`+condition+`"} 1`) {
		return errors.Join(fmt.Errorf("%s does not hold on %s", condition, n.Name), healthz(n))
	}
	return err
}

func waitHolds(n *lab.Node, condition string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(condition+" holds", func() error { return holds(n, condition) })
}

func waitUnhealthy(n *lab.Node, text string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" names the fault", func() error { return failsWith(healthz(n), text) })
}

func waitEvent(n *lab.Node, eventType, reason string) {
	n.Lab.T.Helper()
	n.Lab.Eventually("there is an Event "+reason, func() error {
		for _, e := range n.Lab.API.Events() {
			if e.InvolvedObject.Name == n.Name && e.Type == eventType && e.Reason == reason {
				return nil
			}
		}
		return errors.New("there is none")
	})
}

const forwardChain = "table inet wall { chain fw { type filter hook forward priority 10; %s; }; }"

// Each node has a fault of its own, so that all are waited for at once.
func TestForwardingIsProbed(t *testing.T) {
	t.Parallel()
	const all = "between its pods, to other nodes' pods, from other nodes' pods, to the outside"
	faults := []struct{ do, undo, want string }{
		{"nft '" + fmt.Sprintf(forwardChain, "policy drop") + "'", "nft delete table inet wall",
			"the policy of chain fw of table inet wall (nft) drops this node's pod traffic: " + all},
		{"iptables-legacy -w -I FORWARD -i cni0 -o cni0 -j REJECT", "iptables-legacy -w -D FORWARD -i cni0 -o cni0 -j REJECT",
			"chain FORWARD of table filter (iptables-legacy) rejects this node's pod traffic: between its pods."},
		{"ip6tables-nft -t raw -I PREROUTING -i k3snet6.1 -p tcp -j DROP", "ip6tables-nft -t raw -F",
			"rule 1 of chain PREROUTING of table ip6 raw (nft) drops this node's pod traffic: from other nodes' pods."},
		{"nft '" + fmt.Sprintf(forwardChain, "oifname eth0 drop") + "'", "nft delete table inet wall",
			"drops this node's pod traffic: to the outside."},
		{"ip route del default", "ip route add default via 192.168.77.1",
			"no IPv4 default route takes this node's pod traffic: to the outside."},
		{"nft '" + fmt.Sprintf(forwardChain, "oifname k3snet.1 meta length > 20 drop") + "'", "nft delete table inet wall",
			"or another program, drops this node's pod traffic: to other nodes' pods."},
	}
	l := lab.New(t, lab.Options{Nodes: len(faults), Stack: lab.Dual, Args: []string{"--ipv6-masq"}})
	l.WaitMesh()
	outside := l.Router.Capture(l.LAN.Name)
	for i, n := range l.Nodes {
		waitHolds(n, "PodTraffic")
		n.Sh("%s", faults[i].do)
	}
	for i, n := range l.Nodes {
		waitUnhealthy(n, faults[i].want)
		l.Must(n.Ready())
	}
	for i, n := range l.Nodes {
		n.Sh("%s", faults[i].undo)
	}
	for _, n := range l.Nodes {
		waitHolds(n, "PodTraffic")
	}
	wantNoProbe(t, outside)
	l.Nodes[0].Sh("nft list table inet k3snet-probe >/run/saved; nft delete table inet k3snet-probe; nft -f /run/saved")
}

// wantNoProbe knows them by the ports, and the start of the sequence number.
func wantNoProbe(t *testing.T, c *lab.Capture) {
	t.Helper()
	if frames := c.Stop().Containing("\xee\xb3\x01\xbbk3s"); len(frames) > 0 {
		t.Errorf("%d probes have left their node; the first:\n%x", len(frames), frames[0])
	}
}

// The last node's fault comes last, and takes as long to show as any of the others' would.
func TestForwardingProbesBlameNoChoiceOfTheHosts(t *testing.T) {
	t.Parallel()
	choices := []string{
		"ip route del default",
		"nft '" + fmt.Sprintf(forwardChain, "ip daddr 203.0.113.0/24 drop") + "'",
		"iptables-nft -t raw -A PREROUTING -j NOTRACK",
		"iptables-nft -t nat -A PREROUTING -i cni0 -p tcp --dport 443 -j REDIRECT --to-ports 3128",
		`iptables-nft -N KUBE-NWPLCY-TAIL; iptables-nft -A KUBE-NWPLCY-TAIL -m mark --mark 0x20000/0x20000 -j ACCEPT
			iptables-nft -A KUBE-NWPLCY-TAIL -s 10.42.5.0/24 -j REJECT; iptables-nft -A FORWARD -j KUBE-NWPLCY-TAIL`,
		"touch /var/lib/cni/networks/other/10.42.6.254; iptables-nft -A FORWARD -s 10.42.6.254 -j REJECT",
		"iptables-nft -P FORWARD DROP",
	}
	l := lab.New(t, lab.Options{Nodes: len(choices), NoDaemon: true, Args: caseHostGW.flags})
	outside := l.Router.Capture(l.LAN.Name)
	for i, n := range l.Nodes {
		n.Sh("mkdir -p /var/lib/cni/networks/other; %s", choices[i])
	}
	l.StartDaemons()
	for _, n := range l.Nodes {
		n.Pod()
	}
	last := l.Nodes[len(choices)-1]
	waitHolds(last, "PodTraffic")
	last.NFT(forwardChain, "iifname eth0 drop")
	waitUnhealthy(last, "pod traffic: from other nodes' pods.")
	for _, n := range l.Nodes[:len(choices)-1] {
		if strings.Contains(n.Daemon.Log(), "PodTraffic") {
			t.Errorf("%s finds a fault: %v", n.Name, healthz(n))
		}
	}
	wantNoProbe(t, outside)
}

func TestForwardingIsProbedPastDefaultDeny(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true, Args: []string{"--network-policy"}})
	n1 := l.Nodes[0]
	l.API.GrantPolicyRights()
	l.API.CreateNamespace("closed", nil)
	l.API.Request("POST", lab.Policies("closed"),
		`{"metadata": {"name": "none"}, "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}}`, nil)
	l.StartDaemons()
	n1.Schedule(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", Namespace: "closed"}}).Launch()
	n1.Run("nft", "list", "table", "inet", "k3snet-policy")
	waitHolds(n1, "PodTraffic")

	n1.NFT(forwardChain, "policy drop")
	waitEvent(n1, "Warning", "K3snetPodTraffic")
	// The end is told by whichever daemon sees it.
	n1.StopDaemon()
	n1.Sh("nft delete table inet wall")
	n1.StartDaemon()
	waitEvent(n1, "Normal", "K3snetPodTrafficRecovered")

	// With another mark, policy takes the probes for a pod's. Then only what the rules say counts.
	n1.StopDaemon()
	n1.Sh("for tool in iptables-nft ip6tables-nft; do $tool -t mangle -A PREROUTING -j MARK --set-mark 2; done")
	n1.NFT(forwardChain, "iifname k3snet.1 drop")
	n1.StartDaemon()
	waitUnhealthy(n1, "table inet wall (nft) drops this node's pod traffic: from other nodes' pods.")
	if said := fmt.Sprint(healthz(n1)); strings.Contains(said, "between its pods") {
		t.Errorf("the host is blamed for what policy drops: %s", said)
	}
}
