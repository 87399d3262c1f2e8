package verdict

import (
	"net/netip"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

func TestExplanations(t *testing.T) {
	world := &World{
		Namespaces: map[string]spec.Labels{"shop": {}, "ops": {"team": "ops"}},
		Ranges:     []Range{{netip.MustParsePrefix("10.42.2.0/24"), []netip.Addr{netip.MustParseAddr("192.0.2.2")}}},
	}
	at := func(addr, namespace, app string) Endpoint {
		var pod *spec.Identity
		if app != "" {
			pod = &spec.Identity{Namespace: namespace, Labels: spec.Labels{"app": app}, Ports: []spec.NamedPort{{Name: "sql", Protocol: spec.TCP, Number: 5432}}}
		}
		return world.Endpoint(netip.MustParseAddr(addr), pod)
	}
	app := func(name string) spec.Selector { return spec.Selector{{Key: "app", Values: []string{name}}} }
	from := func(p spec.Pods) []spec.Peer { return []spec.Peer{{Pods: &p}} }
	nodes := &spec.Block{Prefix: netip.MustParsePrefix("192.0.2.0/24"), Except: []netip.Prefix{netip.MustParsePrefix("192.0.2.128/25")}}
	db := &spec.Policy{Tier: spec.Namespaced, Namespace: "shop", Name: "db", Subject: spec.Pods{Namespace: "shop"}, Isolates: [2]bool{true}}
	db.Rules[spec.Ingress] = []spec.Rule{
		{Peers: from(spec.Pods{Namespace: "shop", Pods: app("web")}), Ports: []spec.Port{{Protocol: spec.TCP, Name: "sql"}}},
		{Peers: []spec.Peer{{Block: nodes}}, Ports: []spec.Port{{Protocol: spec.TCP, First: 9000, Last: 9100}}},
	}
	admin := func(name string, action spec.Action, whom string) *spec.Policy {
		return &spec.Policy{Name: name, Priority: 5, Rules: [2][]spec.Rule{{{Name: "r", Action: action, Peers: from(spec.Pods{Pods: app(whom)}), AllPorts: true}}}}
	}
	wary := []*spec.Policy{admin("a", spec.Pass, "web"), admin("b", spec.Deny, "spy"), db}

	for _, c := range []struct {
		policies []*spec.Policy
		client   Endpoint
		port     uint16
		allowed  bool
		says     string
	}{
		{nil, at("10.42.2.2", "shop", "web"), 1, true, "no policy restricts the pod's ingress"},
		{wary[2:], at("10.42.2.2", "shop", "web"), 5432, true, "ingress[0] of NetworkPolicy shop/db allows it"},
		{wary[2:], at("10.42.2.2", "shop", "web"), 5433, false, "ingress[0] of NetworkPolicy shop/db: it allows only sql/tcp (5432)"},
		{wary[2:], at("10.42.2.2", "shop", "wbe"), 5432, false, "it wants the label app=web, but the peer has app=wbe"},
		{wary[2:], at("10.42.2.2", "ops", "web"), 5432, false, "no namespaceSelector, so it takes only pods of shop, not of ops"},
		{wary[2:], at("192.0.2.200", "", ""), 9000, false, "ingress[1] of NetworkPolicy shop/db: 192.0.2.200 is among the exceptions"},
		{wary[2:], at("10.42.2.0", "", ""), 9000, true, "ingress[1]"}, // the node, through its tunnel
		{wary[2:], at("10.42.2.9", "", ""), 9000, false, "no Pod is known to have 10.42.2.9"},
		{wary, at("10.42.2.2", "shop", "web"), 5432, true, `ingress[0] ("r") of ClusterNetworkPolicy a (Admin, priority 5) passes it on`},
		{wary, at("10.42.2.2", "shop", "spy"), 5432, false, "ClusterNetworkPolicy a has the same priority"},
		{wary[:2], at("10.42.2.2", "shop", "any"), 1, true, "no rule denies it"},
		{wary[:2], at("10.42.2.9", "", ""), 1, false, "ClusterNetworkPolicy b (Admin, priority 5) denies it"},
	} {
		x := Explain(c.policies, spec.Ingress, c.client, at("10.42.1.2", "shop", "db"), Port{spec.TCP, c.port})
		if text := strings.Join(append(x.Notes, x.Reason, x.Nearest), "\n"); x.Allowed != c.allowed || !strings.Contains(text, c.says) {
			t.Errorf("%s to port %d: allowed is %t, and it does not say %q:\n%s", c.client.Addr, c.port, x.Allowed, c.says, text)
		}
	}
}
