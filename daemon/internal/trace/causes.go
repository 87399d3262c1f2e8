package trace

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/layout"
)

// Cause is why a packet, or its reply, did not arrive.
type Cause struct {
	Name Name   `json:"name"`
	Node string `json:"node,omitempty"`
	// Reply is set if the packet arrived, and its reply did not.
	Reply bool   `json:"reply,omitempty"`
	Text  string `json:"text"`
	Fix   string `json:"fix"`
	Rule  *Rule  `json:"rule,omitempty"`
}

// Name is the sort of a cause, for scripts.
type Name string

// The names.
const (
	ByPolicy     Name = "policy"
	ByFirewall   Name = "firewall"
	NoEndpoints  Name = "no-endpoints"
	NoProxyRule  Name = "kube-proxy"
	NoRoute      Name = "route"
	NoForwarding Name = "forwarding"
	NoNeighbour  Name = "neighbour"
	InTunnel     Name = "tunnel"
	InUnderlay   Name = "underlay"
	TooLarge     Name = "mtu"
	NoListener   Name = "no-listener"
	NoAnswer     Name = "no-answer"
	Refused      Name = "refused"
	InPod        Name = "pod"
	Unknown      Name = "unknown"
)

// Manager is the program that writes a rule, where its names tell.
type Manager string

// The managers.
const (
	K3snet       Manager = "k3snet"
	K3snetPolicy Manager = "k3snet-policy"
	OtherPolicy  Manager = "policy-engine"
	KubeProxy    Manager = "kube-proxy"
	Firewalld    Manager = "firewalld"
	UFW          Manager = "ufw"
)

// ManagerOf takes the table's name without its family, and all of the table's chains.
func ManagerOf(table string, r Rule, chains []string) Manager {
	starts := func(prefixes ...string) func(string) bool {
		return func(name string) bool {
			return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(name, p) })
		}
	}
	switch {
	case table == layout.PolicyTable:
		return K3snetPolicy
	case starts(layout.DaemonTable)(table), starts("K3SNET-")(r.Chain):
		return K3snet
	case starts("KUBE-POD-FW-", "KUBE-NWPLCY-", "cali-")(r.Chain):
		return OtherPolicy
	case table == "kube-proxy", starts("KUBE-")(r.Chain):
		return KubeProxy
	case table == "firewalld", slices.Contains(chains, "INPUT_ZONES"):
		return Firewalld
	case starts("ufw")(r.Chain), r.isPolicy() && slices.ContainsFunc(chains, starts("ufw")):
		return UFW
	}
	return ""
}

// NFT is the Tool of the rules that iptables cannot show.
const NFT = "nft"

func (r Rule) isPolicy() bool { return r.Number == 0 && r.Handle == 0 }

func (r Rule) String() string {
	which := "the policy"
	switch {
	case r.Tool == NFT && r.Handle != 0:
		which = fmt.Sprintf("the rule with handle %d", r.Handle)
	case r.Number != 0:
		which = fmt.Sprintf("rule %d", r.Number)
	}
	return fmt.Sprintf("%s of chain %s in table %s (%s)", which, r.Chain, r.Table, r.Tool)
}

func (r Rule) show() string {
	if r.Tool == NFT {
		return fmt.Sprintf("nft -a list chain %s %s", r.Table, r.Chain)
	}
	return fmt.Sprintf("%s -t %s -L %s -n -v --line-numbers", r.Tool, r.Table, r.Chain)
}

// byRule is the cause of a drop after a sighting.
func (s Scene) byRule(v Visit, at Sighting) *Cause {
	r, what := at.Stops[0], "it"
	if at.Wrapped || s.Knock {
		what = fmt.Sprintf("the tunnel's packets (UDP port %d)", at.Packet.To.Port())
	}
	c := &Cause{Name: ByFirewall, Rule: &r, Text: strings.TrimSuffix(fmt.Sprintf("%s %s %s: %s", r, r.Does, what, r.Text), ": ")}
	for _, other := range at.Stops[1:] {
		c.Text += fmt.Sprintf("; or %s, which dropped a packet at the same time", other)
	}
	switch r.Manager {
	case K3snetPolicy:
		c.Name, c.Fix = ByPolicy, "kubectl k3snet flows --drops says why"
		for _, d := range at.Policy {
			if !d.Allowed {
				c.Text, c.Fix = fmt.Sprintf("network policy denies the %s: %s", d.Direction, d.Reason), s.policyFix(d, at.Packet)
			}
		}
	case OtherPolicy:
		c.Name, c.Fix = ByPolicy, "allow it in a NetworkPolicy; another engine than k3snet enforces them on this node"
	case K3snet:
		c.Fix = "this is one of k3snet's guards, and its comment says against what; run kubectl k3snet doctor"
	default:
		c.Fix = s.firewallFix(v, at, r)
	}
	return c
}

func (s Scene) policyFix(d Decision, p Packet) string {
	if d.Policy != "" {
		return fmt.Sprintf("change %s of %s, or accept it in a rule that comes first", d.Rule, d.Policy)
	}
	own, towards, peer := p.To.Addr(), "from", p.From.Addr()
	if d.Direction == "egress" {
		own, towards, peer = peer, "to", own
	}
	port := fmt.Sprintf("on port %d/%s", p.To.Port(), s.Probe.Protocol)
	if s.Probe.Protocol == ICMP {
		port = "with no ports, since ICMP has none"
	}
	fix := fmt.Sprintf("give %s a policy that allows %s %s %s %s", s.nameOr(own), d.Direction, towards, s.nameOr(peer), port)
	if d.Nearest != "" {
		fix += ". Nearest is " + d.Nearest
	}
	return fix
}

// Opening is what a firewall has to let through: a tunnel's port, or else a source.
type Opening struct {
	Port                uint16
	Source              netip.Prefix
	Caveat              string
	Outgoing, Forwarded bool
}

// CommandOf returns how to ask a manager for it, which would undo a change made behind its back. Most have none.
func (o Opening) CommandOf(m Manager) string {
	switch {
	case m == Firewalld && o.Port != 0:
		return fmt.Sprintf("firewall-cmd --permanent --add-port=%d/udp, then firewall-cmd --reload", o.Port)
	case m == Firewalld:
		return fmt.Sprintf("firewall-cmd --permanent --zone=trusted --add-source=%s, then firewall-cmd --reload%s", o.Source, o.Caveat)
	case m != UFW:
		return ""
	case o.Port != 0 && o.Outgoing:
		return fmt.Sprintf("ufw allow out %d/udp", o.Port)
	case o.Port != 0:
		return fmt.Sprintf("ufw allow %d/udp", o.Port)
	case o.Forwarded:
		return fmt.Sprintf("ufw route insert 1 allow from %s%s", o.Source, o.Caveat)
	case o.Outgoing:
		return ""
	}
	return fmt.Sprintf("ufw allow from %s%s", o.Source, o.Caveat)
}

func (s Scene) firewallFix(v Visit, at Sighting, r Rule) string {
	need := Opening{Source: inet.Single(at.Packet.From.Addr()), Outgoing: at.Hook == Output, Forwarded: at.Hook == Forward}
	if v.Pods.Contains(at.Packet.From.Addr()) {
		need.Source, need.Caveat = v.Pods, v.PodsCaveat
	}
	if at.Wrapped || s.Knock {
		need.Port = at.Packet.To.Port()
	}
	see := fmt.Sprintf("on %s, see: %s", v.Node, r.show())
	switch command := need.CommandOf(r.Manager); {
	case command != "":
		return "on each node, " + command
	case need.Port != 0:
		return fmt.Sprintf("accept UDP port %d between the nodes in that chain; %s", need.Port, see)
	case r.isPolicy():
		return fmt.Sprintf("accept traffic from %s in that chain, since an accept in another table cannot undo a drop; %s", need.Source, see)
	}
	return fmt.Sprintf("delete that rule, or accept traffic from %s above it; %s", need.Source, see)
}
