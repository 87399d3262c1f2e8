package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// manualBlock returns the first block of a language in policy's page.
func manualBlock(s *policyScene, language string) string {
	page, err := os.ReadFile("../docs/network-policy.md")
	s.Must(err)
	_, rest, _ := strings.Cut(string(page), "```"+language+"\n")
	block, _, _ := strings.Cut(rest, "```")
	return block
}

// says waits until a command prints all of some texts, and returns what it printed.
func says(n *lab.Node, command string, texts ...string) (out string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+": "+command, func() error {
		result, _ := n.Command(strings.Fields(command)...)
		out = result.Stdout + result.Stderr
		for _, text := range texts {
			if !strings.Contains(out, text) {
				return fmt.Errorf("%q is not in:\n%s", text, out)
			}
		}
		return nil
	})
	return out
}

func podName(p *lab.APIPod) string { return p.Object.Namespace + "/" + p.Object.Name }

func checkTheManualsWay(t *testing.T, s *policyScene) {
	db, web, stranger := s.pod(s.n1, shop, "db"), s.pod(s.n2, shop, "web"), s.pod(s.n2, office, "web")
	question := fmt.Sprintf("explain %s %s:5432", podName(stranger), podName(db))
	says(s.n1, question, "ALLOWED", "the cluster has no policy")
	for document := range strings.SplitSeq(manualBlock(s, "yaml"), "---\n") {
		var p networkingv1.NetworkPolicy
		s.Must(yaml.UnmarshalStrict([]byte(document), &p))
		s.put(&p)
	}
	trials := s.agree()

	incidental := regexp.MustCompile(`(-\d+)? \(10[.\d]+\)`)
	_, shown, _ := strings.Cut(manualBlock(s, "console"), "\n")
	for _, n := range s.Nodes {
		if got := says(n, question, "shop/deny-all", "Nearest"); incidental.ReplaceAllString(got, "") != incidental.ReplaceAllString(shown, "") {
			t.Errorf("%s says:\n%sand the manual:\n%s", n.Name, got, shown)
		}
	}
	says(s.n1, fmt.Sprintf("explain %s [%s]:5432", web.IP(lab.V6), db.IP(lab.V6)), "ALLOWED: "+podName(web), "ingress[0] of NetworkPolicy shop/db allows it")
	says(s.n1, "explain shop/nobody 192.0.2.1:80", `"shop/nobody"`)

	t.Log("explain agrees with the oracle")
	for i, k := range trials {
		from := s.sourceFor(k.From, k.To.Addr())
		if translated := k.To.Port() >= 20000 && k.To.Port() < 60000 || strings.Contains(k.To.Addr().String(), "43"); translated || i%23 != 0 {
			continue
		}
		to := fmt.Sprintf("%s/%s", k.To, k.Protocol)
		if k.To.Port() == 0 {
			to = strings.TrimSuffix(k.To.String(), "0") + "icmp"
		}
		var answer struct {
			Allowed bool
			Notes   []string
		}
		result, err := s.n1.Command("explain", "-o", "json", from.String(), to)
		s.Must(err)
		s.Must(json.Unmarshal([]byte(result.Stdout), &answer))
		if answer.Allowed != k.allowed() || strings.Contains(result.Stdout, "disagree") {
			t.Errorf("%v: the oracle says %v and %v, and explain %s", k.Knock, k.egress, k.ingress, result.Stdout)
		}
	}

	t.Log("a drop is kept, with the name of a pod that the node does not watch")
	knock := lab.Knock{From: stranger.Host, To: netip.AddrPortFrom(db.IP(lab.V4), 5432), Protocol: corev1.ProtocolTCP}
	line := fmt.Sprintf("%s (%s) -> %s (%s) 5432/tcp", podName(stranger), stranger.IP(lab.V4), podName(db), db.IP(lab.V4))
	s.Eventually("the drop is shown", func() error {
		s.KnockAll([]lab.Knock{knock}, 0, func(int) bool { return false })
		result, err := s.n1.Command("drops")
		if _, after, _ := strings.Cut(result.Stdout, line); err == nil && !regexp.MustCompile(`^.*\n.*isolated.*\n.*not of office\n`).MatchString(after) {
			err = fmt.Errorf("%q is not explained in:\n%s", line, result.Stdout)
		}
		return err
	})
	if metricSum(s.n1, `k3snet_policy_dropped_packets_total{cause="denied"}`) == 0 || metricSum(s.n1, `k3snet_policy_watch{scope="some-namespaces"}`) != 1 {
		t.Error("the metrics do not tell the drops and the watch")
	}
	says(s.n1, "status", "2 policies; pods: 1 selected, 0 free, 0 closed")

	t.Log("an element that someone adds is taken out again")
	s.n1.Sh("nft add element inet k3snet-policy free4 { %s }", db.IP(lab.V4))
	s.agree()
}

func checkPolicyFaultsAreTold(t *testing.T, s *policyScene) {
	s.guard()
	s.API.InstallPolicyCRD()
	defer s.API.RemovePolicyCRD()
	s.API.Request("POST", lab.ClusterPolicies, `{"apiVersion": "policy.networking.k8s.io/v1beta1", "kind": "ClusterNetworkPolicy",
		"metadata": {"name": "by-name"}, "spec": {"tier": "Admin", "priority": 1, "subject": {"namespaces": {}},
		"egress": [{"action": "Accept", "to": [{"domainNames": ["example.com"]}]}]}}`, nil)
	unknown := s.schedule(s.n1, withRole(shop, "server"))
	s.API.Request("DELETE", unknown.Path()+"?gracePeriodSeconds=0", nil, nil)
	s.forget(unknown)
	s.agree()
	s.Must(unknown.Add())
	defer unknown.Remove()
	says(s.n1, "status", "1 closed", "ClusterNetworkPolicy by-name", "domainNames", fmt.Sprintf("no Pod is known for %q", podName(unknown)))
	s.Eventually("an Event tells it", func() error {
		for _, e := range s.API.Events() {
			if strings.Contains(e.Reason, "NetworkPolicy") && strings.Contains(e.Message, "domainNames") {
				return nil
			}
		}
		return fmt.Errorf("the Events are %v", s.API.Events())
	})

	t.Log("with policy off, the commands say how to turn it on")
	s.n1.RestartDaemon(caseVXLAN.args(lab.Dual)...)
	says(s.n1, "drops", "--network-policy")
}
