package source

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

func TestSelectorsMatchAsKubernetesDoes(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	for range 3000 {
		theirs := &metav1.LabelSelector{MatchLabels: randomLabels(r)}
		for range r.IntN(3) {
			theirs.MatchExpressions = append(theirs.MatchExpressions, metav1.LabelSelectorRequirement{
				Key:      pick(r, "a", "b", "ab"),
				Operator: pick[metav1.LabelSelectorOperator](r, "In", "NotIn", "Exists", "DoesNotExist", "Gt"),
				Values:   pick(r, nil, nil, []string{""}, []string{"x", "b", "x"}),
			})
		}
		var read labelSelector
		if err := strict(must(json.Marshal(theirs)), &read); err != nil {
			t.Fatal(err)
		}
		got, err := read.convert()
		want, invalid := metav1.LabelSelectorAsSelector(theirs)
		sorted := slices.IsSortedFunc(got, func(a, b spec.Requirement) int { return strings.Compare(a.Key, b.Key) })
		if (err == nil) != (invalid == nil) || !sorted {
			t.Fatalf("%v gave %v, %v; Kubernetes says %v", theirs, got, err, invalid)
		}
		for range 10 {
			if l := randomLabels(r); err == nil && got.Matches(l) != want.Matches(labels.Set(l)) {
				t.Fatalf("%v as %v matches %v: %t", theirs, got, l, got.Matches(l))
			}
		}
	}
}

// describe writes a policy on one line.
func describe(p *spec.Policy) string {
	pods := func(p spec.Pods) string { return fmt.Sprint(p.Namespace, "/", p.Namespaces, p.Pods) }
	text := fmt.Sprint(p.Tier, " ", p.Priority, " ", pods(p.Subject), " ", p.Isolates)
	for direction, rules := range p.Rules {
		for _, r := range rules {
			var words []any
			if r.AllPeers {
				words = append(words, "anyone")
			}
			for _, peer := range r.Peers {
				switch {
				case peer.Pods != nil:
					words = append(words, pods(*peer.Pods))
				case peer.Block != nil:
					words = append(words, *peer.Block)
				default:
					words = append(words, "nodes", *peer.Nodes)
				}
			}
			if r.AllPorts {
				words = append(words, "anyport")
			}
			for _, port := range r.Ports {
				words = append(words, port)
			}
			text += fmt.Sprintf("; %s %s%s %v", spec.Direction(direction), r.Name, r.Action, words)
		}
	}
	return text
}

type policyCase struct{ spec, want, problem string }

func (c policyCase) check(t *testing.T, namespace string, read func(draft, json.RawMessage)) {
	t.Helper()
	text := fmt.Sprintf("{metadata: {namespace: '%s', name: p, uid: u}, spec: {%s}}", namespace, c.spec)
	p := must(decodePolicy(must(yaml.YAMLToJSON([]byte(text))), read)).value
	problems := strings.Join(p.Problems, "\n")
	if describe(p) != c.want || p.UID != "u" || (problems == "") != (c.problem == "") || !strings.Contains(problems, c.problem) {
		t.Errorf("%s\n got %s\nwant %s\n got the problems %q, want %q", c.spec, describe(p), c.want, problems, c.problem)
	}
}

func TestReadsNetworkPolicies(t *testing.T) {
	const in = "NetworkPolicy 0 ns/[] [] [true false]"
	const allow = in + "; ingress Accept "
	for _, c := range []policyCase{
		{"podSelector: {}", in, ""},
		{"podSelector: {matchLabels: {a: b}}, egress: [{}]",
			"NetworkPolicy 0 ns/[] [{a [b] false}] [true true]; egress Accept [anyone anyport]", ""},
		{"policyTypes: [Ingress], egress: [{}], ingress: [{from: [], ports: []}]", allow + "[anyone anyport]", ""},
		{"policyTypes: [Egress], ingress: [{}]", "NetworkPolicy 0 ns/[] [] [false true]", ""},
		{"ingress: [{from: [{podSelector: {}}, {namespaceSelector: {}}, " +
			"{namespaceSelector: {matchLabels: {a: b}}, podSelector: {matchLabels: {c: d}}}]}]",
			allow + "[ns/[] [] /[] [] /[{a [b] false}] [{c [d] false}] anyport]", ""},
		{"ingress: [{from: [{ipBlock: {cidr: 10.1.2.3/8, except: [10.9.9.9/16]}}]}]", allow + "[{10.0.0.0/8 [10.9.0.0/16]} anyport]", ""},
		{"ingress: [{ports: [{port: 80}, {protocol: UDP}, {protocol: SCTP, port: 1, endPort: 65535}, {port: web}]}]",
			allow + "[anyone {6 80 80 } {17 0 65535 } {132 1 65535 } {6 0 0 web}]", ""},

		{"ingress: [{from: [{}]}]", allow + "[anyport]", "ingress[0].from[0]: it has no known field; it matches nothing"},
		{"ingress: [{from: [{podSelector: {}, account: x}, {namespaceSelector: {}}]}]", allow + "[/[] [] anyport]", `"account"`},
		{"ingress: [{from: [{podSelector: {}, ipBlock: {cidr: '::/0'}}]}]", allow + "[anyport]", "exclude each other"},
		{"ingress: [{from: [{podSelector: {matchExpressions: [{key: a, operator: In}]}}]}]", allow + "[anyport]", "0 values"},
		{"ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [010.0.0.0/16]}}]}]", allow + "[anyport]", "010.0.0.0/16"},
		{"ingress: [{from: [{ipBlock: {cidr: '::ffff:10.0.0.0/104'}}]}]", allow + "[anyport]", "plain CIDR"},
		{"ingress: [{ports: [{protocol: ICMP}, {port: 65616}, {port: web, endPort: 9}, {endPort: 9}, {port: 9, endPort: 8}, {port: ''}]}]",
			allow + "[anyone]", "ports[5]"},
		{"ingress: [{when: never}]", allow + "[]", `"when"`},
		{"ingress: [{to: [{podSelector: {}}]}]", allow + "[]", `"to"`},
		{"podSelector: {matchFields: [a]}, ingress: [{}]", in, "allows nothing"},
		{"ingress: {}", "NetworkPolicy 0 ns/[] [] [true true]", "allows nothing"},
		{"later: 1, ingress: [{}]", allow + "[anyone anyport]", `"later"`},
	} {
		c.check(t, "ns", draft.readNetworkPolicy)
	}
}

func TestReadsClusterPolicies(t *testing.T) {
	const head, admin = "tier: Admin, priority: 7, subject: {namespaces: {}}, ", "Admin 7 /[] [] [false false]; "
	const rules = "ingress: [{action: Accept, from: [{namespaces: {}}]}, {action: Pass, from: [{namespaces: {}}]}]"
	const closed = " /[] [] [false false]; ingress Accept []; ingress Deny [/[] [] anyport]"
	cases := []policyCase{
		{"tier: Baseline, priority: 3, subject: {pods: {namespaceSelector: {matchLabels: {a: b}}, podSelector: {matchLabels: {c: d}}}}",
			"Baseline 3 /[{a [b] false}] [{c [d] false}] [false false]", ""},
		{head + "ingress: [{name: r-, action: Pass, from: [{namespaces: {matchLabels: {a: b}}}, " +
			"{pods: {podSelector: {matchLabels: {c: d}}}}]}]",
			admin + "ingress r-Pass [/[{a [b] false}] [] /[] [{c [d] false}] anyport]", ""},
		{head + "egress: [{action: Deny, to: [{nodes: {}}, {networks: [10.1.1.1/8, '::/0']}], protocols: [{destinationNamedPort: web}, " +
			"{tcp: {destinationPort: {number: 80}}}, {udp: {destinationPort: {range: {start: 1, end: 9}}}}, " +
			"{sctp: {destinationPort: {number: 2}}}]}]",
			admin + "egress Deny [nodes [] {10.0.0.0/8 []} {::/0 []} {0 0 0 web} {6 80 80 } {17 1 9 } {132 2 2 }]", ""},

		{head + "egress: [{action: Accept, to: [{domainNames: [a.io]}, {nodes: {}}]}]",
			admin + "egress Accept [nodes [] anyport]", "domainNames"},
		{head + "egress: [{action: Pass, to: [{domainNames: [a.io]}]}]", admin + "egress Deny [anyone anyport]", "denies everything"},
		{head + "egress: [{action: Log, to: [{nodes: {}}]}]", admin + "egress Deny [nodes [] anyport]", `action "Log"`},
		{head + "ingress: [{action: Accept, from: [{nodes: {}}]}]", admin + "ingress Accept []", `"nodes"`},
		{"tier: Platform, priority: 7, subject: {namespaces: {}}, " + rules, "Admin -1" + closed, `tier "Platform"`},
		{"tier: Admin, priority: 7, subject: {}, " + rules, "Admin 7" + closed, "selects all pods"},
		{"tier: Admin, priority: 7, " + rules, "Admin 7" + closed, "selects all pods"},
		{head + "egress: 1, " + rules, "Admin 7" + closed, "spec: "},
	}
	const denyAll = "Deny [anyone anyport]"
	for _, rest := range []string{
		"to: []", "to: [{nodes: {}}, {}]", "to: [{accounts: {}}]", "to: [{networks: [10.0.0.0/8, junk]}]",
		"to: [{nodes: {}, namespaces: {}}]",
		"to: [{nodes: {matchExpressions: [{key: a, operator: Gt, values: ['1']}]}}]",
		"to: [{nodes: {}}], ports: [{portNumber: {port: 1}}]",
		"to: [{nodes: {}}], protocols: [{}]", "to: [{nodes: {}}], protocols: [{icmp: {}}]", "to: [{nodes: {}}], protocols: [{tcp: {}}]",
		"to: [{nodes: {}}], protocols: [{tcp: {destinationPort: {number: 1}, flags: syn}}]",
	} {
		for action, want := range map[string]string{"Accept": "Accept []", "Deny": denyAll, "Pass": denyAll} {
			rule := "egress: [{action: " + action + ", " + rest + "}]"
			cases = append(cases, policyCase{head + rule, admin + "egress " + want, "egress[0]"})
		}
	}
	for _, c := range cases {
		c.check(t, "", draft.readClusterPolicy)
	}
}
