package oracle

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

const cluster = `
namespaces: [{metadata: {name: shop, labels: {team: shop}}}, {metadata: {name: ops}}]
nodes:
- {metadata: {name: n1}, spec: {podCIDRs: [10.0.1.0/24]}, status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}}
- {metadata: {name: n2, labels: {db: ""}}, spec: {podCIDRs: [10.0.2.0/24]}, status: {addresses: [{type: InternalIP, address: 192.0.2.2}]}}
pods:
- metadata: {namespace: shop, labels: {app: web}}
  spec:
    nodeName: n1
    containers: [{ports: [{name: http, containerPort: 80}]}]
    initContainers: [{ports: [{name: early, containerPort: 81}]}]
  status: {podIPs: [{ip: 10.0.1.2}]}
- {metadata: {namespace: shop, labels: {app: cart}}, status: {podIPs: [{ip: 10.0.2.2}]}}
- {metadata: {namespace: ops, labels: {app: cart}}, status: {podIPs: [{ip: 10.0.2.3}]}}
- {metadata: {namespace: shop, labels: {app: cart}}, status: {phase: Failed, podIPs: [{ip: 10.0.2.4}]}}
`

// The verdicts here are worked out from the text of the specification.
func TestVerdicts(t *testing.T) {
	const web, cart, opsCart, failed, n1, n2, tunnel = "10.0.1.2", "10.0.2.2", "10.0.2.3", "10.0.2.4", "192.0.2.1", "192.0.2.2", "10.0.2.0"
	policy := func(spec string) string {
		return fmt.Sprintf("policies: [{metadata: {namespace: shop}, spec: {podSelector: {matchLabels: {app: web}}, %s}}]\n", spec)
	}
	tiers := func(admin, baseline string) string {
		return fmt.Sprintf(`clusterPolicies: [
  {spec: {tier: Baseline, subject: {namespaces: {}}, ingress: [{action: %s, from: [{namespaces: {}}]}]}},
  {spec: {tier: Admin, priority: 2, subject: {namespaces: {}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]}},
  {spec: {tier: Admin, priority: 1, subject: {namespaces: {}}, ingress: [{action: %s, from: [{namespaces: {}}]}]}}]`, baseline, admin)
	}
	const denyNode = `clusterPolicies: [{spec: {tier: Admin, subject: {namespaces: {}},
  egress: [{action: Deny, to: [{nodes: {matchLabels: {db: ''}}}]}]}}]`
	carts := policy("ingress: [{from: [{podSelector: {matchLabels: {app: cart}}}]}]")
	for _, c := range []struct {
		policies, from, to string
		port               int32
		want               bool
	}{
		{"", cart, web, 80, true},
		{policy("ingress: []"), cart, web, 80, false},
		{policy("ingress: []"), web, cart, 80, true},
		{policy("ingress: []"), n1, web, 80, true},
		{policy("policyTypes: [Egress]"), web, n1, 80, false},
		{policy("policyTypes: [Egress], ingress: []"), cart, web, 80, true},
		{carts, cart, web, 80, true},
		{carts, opsCart, web, 80, false},
		{carts, failed, web, 80, false},
		{policy("ingress: [{from: [{namespaceSelector: {matchExpressions: [{key: team, operator: NotIn, values: [shop]}]}}]}]"),
			opsCart, web, 80, true},
		{policy("ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.2.2/32]}}]}]"), cart, web, 80, false},
		{policy("ingress: [{from: [{ipBlock: {cidr: 192.0.2.2/32}}]}]"), tunnel, web, 80, true},
		{policy("ingress: [{ports: [{port: http}]}]"), cart, web, 80, true},
		{policy("ingress: [{ports: [{port: early}]}]"), cart, web, 81, false},
		{policy("ingress: [{ports: [{port: 80, protocol: UDP}]}]"), cart, web, 80, false},
		{policy("ingress: [{ports: [{port: 80, endPort: 90}]}]"), cart, web, 90, true},
		{policy("ingress: [{ports: [{port: 80, endPort: 90}]}]"), cart, web, 91, false},
		{policy("ingress: []") + tiers(Accept, Deny), cart, web, 80, true},
		{carts + tiers(Deny, Accept), cart, web, 80, false},
		{carts + tiers(Pass, Deny), cart, web, 80, true},
		{carts + tiers(Pass, Accept), opsCart, web, 80, false},
		{tiers(Pass, Deny), cart, web, 80, false},
		{tiers(Pass, Pass), cart, web, 80, true},
		{denyNode, web, n2, 80, false},
		{denyNode, web, n1, 80, true},
	} {
		var w World
		if err := yaml.UnmarshalStrict([]byte(cluster+c.policies), &w); err != nil {
			t.Fatal(err)
		}
		p := Packet{netip.MustParseAddr(c.from), netip.MustParseAddr(c.to), corev1.ProtocolTCP, c.port}
		if out, in := w.Egress(p), w.Ingress(p); (out.Allowed && in.Allowed) != c.want {
			t.Errorf("%v: egress %v, ingress %v, want %t under\n%s", p, out, in, c.want, c.policies)
		}
	}
}
