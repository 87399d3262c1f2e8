package checkup

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/kube"
)

// evidence has nodes n1 to n4. Each line is "node|check|peer|cause", or "node|check" for one that was not run.
func evidence(lines ...string) Evidence {
	e := Evidence{API: Service{Ready: 1}, DNS: Service{Ready: 1, Nodes: []string{"n4"}}}
	for i := 1; i <= 4; i++ {
		n := overview.Node{Name: fmt.Sprint("n", i), Status: &brief.Status{Version: "v1", Settings: "backend: vxlan\nvxlan: {vni: 1}\n"}}
		d := Diagnosis{Node: n}
		for _, line := range lines {
			switch f := strings.Split(line, "|"); {
			case f[0] != n.Name:
			case len(f) == 2:
				d.Checks = append(d.Checks, Check{Name: f[1], Result: "not-run", Reason: "why"})
			default:
				d.Checks = append(d.Checks, Check{Name: f[1], Result: "failed", Findings: []struct{ Cause, Fix, Peer string }{{f[3], "fix", f[2]}}})
			}
		}
		e.Survey.Nodes, e.Nodes = append(e.Survey.Nodes, n), append(e.Nodes, d)
	}
	return e
}

func TestOneCauseIsOneFinding(t *testing.T) {
	others := func(check string) []string {
		return []string{"n1|" + check + "|n2|n2 fails", "n3|" + check + "|n2|n2 fails", "n4|" + check + "|n2|n2 fails"}
	}
	for name, c := range map[string]struct {
		lines []string
		edit  func(*Evidence)
		want  []string
	}{
		"healthy": {},
		"a rule on one node": {
			lines: append(others("tunnel-port"), "n2|foreign-firewall||a rule", "n2|tunnel-port||all fail", "n2|conditions||PodTraffic: dropped"),
			want:  []string{"foreign-firewall [n2] a rule, tunnel-port [n2 n1 n3 n4], conditions [n2]"},
		},
		"a wall before one node": {
			lines: append(others("tunnel-port"), "n2|tunnel-port||all fail"),
			want:  []string{"tunnel-port [n2] all fail, tunnel-port [n1 n3 n4]"},
		},
		"the side that is outnumbered": {
			lines: append(others("pod-routes"), "n2|pod-routes|n1|n1 fails", "n2|pod-routes|n3|n3 fails"),
			want:  []string{"pod-routes [n1 n3 n4] n2 fails, pod-routes [n2]"},
		},
		"two nodes down": {
			lines: []string{"n1|peers-up|n8|n8 is down", "n1|peers-up|n9|n9 is down", "n2|peers-up|n8|n8 is down", "n2|peers-up|n9|n9 is down"},
			want:  []string{"peers-up [n1 n2] n8 is down", "peers-up [n1 n2] n9 is down"},
		},
		"a pod that does not start": {
			lines: others("skipped-peers"), want: []string{"daemon [n2] Init:Error, skipped-peers [n1 n3 n4]"},
			edit: func(e *Evidence) {
				e.Survey.Problems = []overview.Problem{{Kind: overview.OfDaemon, Nodes: []string{"n2"}, Cause: "Init:Error"}}
			},
		},
		"the same on two nodes, and another": {
			lines: []string{"n1|pod-addresses||10.42.1.0/24 is full", "n3|pod-addresses||10.42.3.0/24 is full", "n3|conflist||gone"},
			want:  []string{"pod-addresses [n1 n3] 10.42.1.0/24 is full", "conflist [n3] gone"},
		},
		"DNS dropped at its node": {
			lines: []string{"n1|dns||silent", "n2|dns||silent", "n4|foreign-firewall||drops 53"},
			want:  []string{"foreign-firewall [n4] drops 53, dns [n1 n2]"},
		},
		"DNS that admits only pods": {lines: []string{"n1|dns||silent"}, edit: func(e *Evidence) { e.DNSPolicy = "kube-system/dns" }},
		"nodes that are left out": {
			lines: []string{"n1|skipped-peers|edge|it waits", "n2|skipped-peers|clash|it overlaps"},
			edit: func(e *Evidence) {
				e.Survey.LeftOut = map[string]bool{"edge": true, "clash": true}
				e.Nodes[1].Node.Status.FaultyPeers = []brief.Peer{{Name: "clash", State: "skipped"}}
			},
			want: []string{"skipped-peers [n2] it overlaps"},
		},
		"DNS with no pod": {edit: func(e *Evidence) { e.DNS.Ready = 0 }, want: []string{"dns [] the cluster's DNS has no ready endpoint"}},
		"no DNS to ask":   {edit: func(e *Evidence) { e.DNS = Service{Err: errors.New("none")} }},
		"another VNI": {
			lines: append(others("backend-agreement"), "n2|backend-agreement|n1|n1 differs"),
			edit:  func(e *Evidence) { e.Survey.Nodes[1].Status.Settings = "backend: vxlan\nvxlan: {vni: 2}\n" },
			want:  []string{"settings [] the daemons' settings differ: vxlan.vni is 2 on n2, and 1 on n1, n3, n4, backend-agreement [n1 n3 n4 n2]"},
		},
		"another version, with another key": {
			edit: func(e *Evidence) { *e.Survey.Nodes[2].Status = brief.Status{Version: "v2", Settings: "new: 1"} },
			want: []string{"versions [] the daemons' versions differ: v2 on n3, and v1 on n1, n2, n4"},
		},
		"no policies to enforce": {lines: []string{"n1|network-policies"}},
		"policies and no engine": {
			lines: []string{"n1|network-policies", "n2|network-policies"},
			edit:  func(e *Evidence) { e.Policies.Count, e.Policies.Example = 2, "a/b" },
			want:  []string{"network-policies [n1 n2] the cluster has network policies (2), such as a/b, and nothing seems to enforce them"},
		},
		"a node that does not answer": {
			edit: func(e *Evidence) { e.Nodes[0].Err = errors.New("late") }, want: []string{"doctor [n1] doctor could not be run: late"},
		},
	} {
		e := evidence(c.lines...)
		if c.edit != nil {
			c.edit(&e)
		}
		report := Merge(e)
		var got []string
		for _, f := range report.Findings {
			text := fmt.Sprintf("%s %v %s", f.Check, f.Nodes, f.Cause)
			for _, effect := range f.Effects {
				text += fmt.Sprintf(", %s %v", effect.Check, effect.Nodes)
			}
			got = append(got, text)
		}
		if !slices.Equal(got, c.want) || report.OK != (c.want == nil) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestFindingsCannotSteerTheTerminal(t *testing.T) {
	var out strings.Builder
	if err := Merge(evidence("n1|a\x1b[2J||b\x1b[2J\rc", "n2|d\a")).Print(&out); err != nil || strings.ContainsAny(out.String(), "\x1b\a\r") {
		t.Errorf("got %q, %v", &out, err)
	}
}

func TestPoliciesThatKeepNodesFromTheDNS(t *testing.T) {
	const ingress = `"policyTypes": ["Ingress"]`
	pods := []kube.Pod{{Meta: kube.Meta{Labels: map[string]string{"k8s-app": "kube-dns"}}}}
	for spec, want := range map[string]string{
		ingress + `, "ingress": [{"from": [{"namespaceSelector": {}}]}]`:        "p",
		ingress + `, "ingress": [{"ports": [{"protocol": "TCP"}]}]`:             "p",
		ingress + `, "ingress": [{"ports": [{"protocol": "UDP", "port": 53}]}]`: "",
		ingress + `, "podSelector": {"matchLabels": {"k8s-app": "other"}}`:      "",
		`"policyTypes": ["Egress"]`:                                             "",
	} {
		var p networkPolicy
		err := json.Unmarshal([]byte(`{"metadata": {"name": "p"}, "spec": {`+spec+`}}`), &p)
		if got := restricting([]networkPolicy{p}, pods); err != nil || got != want {
			t.Errorf("%s: got %q, %v", spec, got, err)
		}
	}
}
