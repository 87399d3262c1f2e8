package verdict

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/phrase"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// Explanation is the verdict of one end's policies on a connection. Fields are only ever added.
type Explanation struct {
	// Direction is egress at the client, and ingress at the server.
	Direction string `json:"direction"`
	Allowed   bool   `json:"allowed"`
	// Reason is a sentence that says why.
	Reason string `json:"reason"`
	// Policy and Rule are set if a rule has decided. Rule is its path in the policy's spec, such as ingress[0].
	Policy string `json:"policy,omitempty"`
	Rule   string `json:"rule,omitempty"`
	// IsolatedBy has the NetworkPolicies that deny it for want of a rule, and Nearest says which rule came nearest.
	IsolatedBy []string `json:"isolatedBy,omitempty"`
	Nearest    string   `json:"nearest,omitempty"`
	Notes      []string `json:"notes,omitempty"`
}

// Explain judges a connection at one of its ends.
func Explain(policies []*spec.Policy, d spec.Direction, client, server Endpoint, port Port) Explanation {
	x := Explanation{Direction: d.String(), Allowed: true}
	own, peer := server, client
	if d == spec.Egress {
		own, peer = client, server
	}
	if own.Pod == nil {
		x.Reason = "policies apply only to pods"
		return x
	}
	names := Names{Unknown: server.Unclaimed}
	if server.Pod != nil {
		names.Ports = server.Pod.Ports
	}
	selecting := Selecting(policies, own.Pod, own.Namespace)
	steps := Steps(selecting, d)
	match := func(i int) Match { return min(matchPeer(steps[i].Rule, peer), MatchPort(steps[i].Rule, port, names)) }
	var by int
	x.Allowed, by = Decide(steps, match)

	switch {
	case len(steps) == 0:
		x.Reason = "no policy restricts the pod's " + x.Direction
	case by < 0:
		x.Reason = "no rule denies it, and no NetworkPolicy isolates the pod for " + x.Direction
	case steps[by].Index == Isolation:
		for _, p := range selecting {
			if p.Isolates[d] {
				x.IsolatedBy = append(x.IsolatedBy, PolicyName(p))
			}
		}
		x.Reason = fmt.Sprintf("the pod is isolated by %s, and no rule allows it", phrase.Names(x.IsolatedBy))
		x.Nearest = nearest(steps, d, peer, port, names)
	default:
		x.Policy, x.Rule = PolicyName(steps[by].Policy), rulePath(steps[by], d)
		x.Reason = describe(steps[by], d) + map[bool]string{true: " allows it", false: " denies it"}[x.Allowed]
		x.Notes = ties(selecting, steps[by].Policy)
	}
	for i, s := range steps {
		if s.Action == spec.Pass && (by < 0 || s.Policy.Tier < steps[by].Policy.Tier) && match(i) == Yes {
			x.Notes = append(x.Notes, describe(s, d)+" passes it on")
			break
		}
	}
	if peer.Unclaimed && len(steps) > 0 && !x.Allowed {
		x.Notes = append(x.Notes, fmt.Sprintf("no Pod is known to have %s, so it gets only what any pod would", peer.Addr))
	}
	for _, p := range selecting {
		for _, problem := range p.Problems {
			x.Notes = append(x.Notes, PolicyName(p)+": "+problem)
		}
	}
	return x
}

func matchPeer(r *spec.Rule, peer Endpoint) Match {
	m := matchIf(r.AllPeers)
	for _, g := range Groups(r) {
		m = max(m, g.Match(peer))
	}
	return m
}

// PolicyName returns a policy's kind and name.
func PolicyName(p *spec.Policy) string {
	if p.Tier == spec.Namespaced {
		return "NetworkPolicy " + p.Namespace + "/" + p.Name
	}
	return "ClusterNetworkPolicy " + p.Name
}

func rulePath(s Step, d spec.Direction) string { return fmt.Sprintf("%s[%d]", d, s.Index) }

func describe(s Step, d spec.Direction) string {
	text := rulePath(s, d)
	if s.Name != "" {
		text += fmt.Sprintf(" (%q)", s.Name)
	}
	text += " of " + PolicyName(s.Policy)
	if s.Policy.Tier != spec.Namespaced {
		text += fmt.Sprintf(" (%s, priority %d)", s.Policy.Tier, s.Policy.Priority)
	}
	return text
}

func ties(selecting []*spec.Policy, decided *spec.Policy) (notes []string) {
	for _, p := range selecting {
		if p != decided && p.Tier == decided.Tier && p.Tier != spec.Namespaced && p.Priority == decided.Priority {
			notes = append(notes, PolicyName(p)+" has the same priority; the name that sorts first goes first")
		}
	}
	return notes
}

// nearest finds the NetworkPolicy rule that the least change would make match, and says what is amiss.
func nearest(steps []Step, d spec.Direction, peer Endpoint, port Port, names Names) (text string) {
	best := 0
	for _, s := range steps {
		if s.Policy.Tier != spec.Namespaced || s.Index == Isolation {
			continue
		}
		var misses []string
		distance := 0
		if matchPeer(s.Rule, peer) != Yes {
			miss, far := peerMiss(s.Rule, peer)
			misses, distance = append(misses, miss), 1+far
		}
		if MatchPort(s.Rule, port, names) != Yes {
			misses, distance = append(misses, portMiss(s.Rule, names)), distance+1
		}
		if text == "" || distance < best {
			text, best = describe(s, d)+": "+strings.Join(misses, "; and "), distance
		}
	}
	return text
}

func portMiss(r *spec.Rule, names Names) string {
	var ports []string
	for _, p := range r.Ports {
		text := fmt.Sprintf("%d/%s", p.First, ProtocolName(p.Protocol))
		switch {
		case p.Name != "":
			text = fmt.Sprintf("%s/%s", p.Name, ProtocolName(p.Protocol))
			i := slices.IndexFunc(names.Ports, func(n spec.NamedPort) bool { return n.Name == p.Name && n.Protocol == p.Protocol })
			if i < 0 {
				text += " (the server has no such port)"
			} else {
				text += fmt.Sprintf(" (%d)", names.Ports[i].Number)
			}
		case p.First <= 1 && p.Last == 65535:
			text = ProtocolName(p.Protocol)
		case p.First != p.Last:
			text = fmt.Sprintf("%d-%d/%s", p.First, p.Last, ProtocolName(p.Protocol))
		}
		ports = append(ports, text)
	}
	return "it allows only " + cmp.Or(phrase.Names(ports), "no port")
}

// peerMiss describes the nearest of a rule's peers, and how far off it is.
func peerMiss(r *spec.Rule, peer Endpoint) (text string, distance int) {
	const far = 4
	text, distance = "it has no peer that could match", 2*far
	consider := func(d int, format string, args ...any) {
		if d < distance {
			text, distance = fmt.Sprintf(format, args...), d
		}
	}
	for _, p := range r.Peers {
		switch {
		case p.Block != nil && p.Block.Prefix.Contains(peer.Addr):
			consider(1, "%s is among the exceptions to %s", peer.Addr, p.Block.Prefix)
		case p.Block != nil:
			consider(far, "%s is not in %s", peer.Addr, p.Block.Prefix)
		case p.Pods == nil:
		case peer.Pod == nil:
			consider(far+1, "it selects pods, and %s is not known as one", peer.Addr)
		default:
			misses := podMisses(p.Pods, peer)
			consider(len(misses), "%s", strings.Join(misses, ", and "))
		}
	}
	return text, distance
}

func podMisses(s *spec.Pods, peer Endpoint) (misses []string) {
	if s.Namespace != "" && s.Namespace != peer.Pod.Namespace {
		misses = append(misses, fmt.Sprintf("it has no namespaceSelector, so it takes only pods of %s, not of %s", s.Namespace, peer.Pod.Namespace))
	}
	misses = append(misses, labelMisses(s.Namespaces, peer.Namespace, "namespace "+peer.Pod.Namespace)...)
	return append(misses, labelMisses(s.Pods, peer.Pod.Labels, "the peer")...)
}

func labelMisses(s spec.Selector, labels spec.Labels, whose string) (misses []string) {
	for _, r := range s {
		if (spec.Selector{r}).Matches(labels) {
			continue
		}
		wanted, has := "the label "+r.Key, "no such label"
		if len(r.Values) > 0 {
			wanted += "=" + strings.Join(r.Values, " or ")
		}
		if value, found := labels[r.Key]; found {
			has = r.Key + "=" + value
		}
		misses = append(misses, fmt.Sprintf("it %s %s, but %s has %s", map[bool]string{false: "wants", true: "excludes"}[r.Not], wanted, whose, has))
	}
	return misses
}

var protocolNames = map[spec.Protocol]string{0: "any", 1: "icmp", 58: "icmpv6", spec.TCP: "tcp", spec.UDP: "udp", spec.SCTP: "sctp"}

// ProtocolName returns a protocol's name, or its number.
func ProtocolName(p spec.Protocol) string {
	return cmp.Or(protocolNames[p], fmt.Sprintf("protocol %d", p))
}

// ProtocolNamed is the reverse, in any letter case.
func ProtocolNamed(name string) (spec.Protocol, bool) {
	for p := range maps.Keys(protocolNames) {
		if p != 0 && strings.EqualFold(protocolNames[p], name) {
			return p, true
		}
	}
	return 0, false
}

func (p Port) String() string {
	if !HasPorts(p.Protocol) {
		return ProtocolName(p.Protocol)
	}
	return fmt.Sprintf("%d/%s", p.Number, ProtocolName(p.Protocol))
}
