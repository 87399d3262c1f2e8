package ruleset

import (
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// accept goes by the pod network's own links wherever it can. That needs no mark,
// which the host's rules might mistake for one of theirs.
func (b *builder) accept() {
	if !b.Config.Firewall.AcceptForward {
		return
	}
	add := func(r Rule) {
		r.Family, r.Action = b.family, Accept
		b.rs.Accepts = append(b.rs.Accepts, r)
	}
	add(Rule{Why: "from pods", In: b.Config.Bridge})
	if b.acceptsRouted() {
		add(Rule{Why: "the network routes to pods", Out: b.Config.Bridge})
	} else {
		add(Rule{Why: "replies, Services and host ports", Out: b.Config.Bridge, Connection: Expected})
	}
	for _, name := range b.Tunnels {
		add(Rule{Why: "from other nodes", In: name})
		if b.Config.Firewall.AcceptRouted {
			add(Rule{Why: "the network routes to pods", Out: name})
		} else {
			add(Rule{Why: "replies and Services", Out: name, Connection: Expected})
		}
	}
	for _, c := range b.rs.clusterCIDRs {
		if b.Config.Firewall.AcceptRouted && inet.FamilyOf(c.Addr()) == b.family {
			add(Rule{Why: "the network routes to pods", To: c})
		}
	}
	add(Rule{Why: "pod traffic with no tunnel", Connection: Marked})
}

// acceptsRouted reports whether any host may open a connection to a pod's address.
func (b *builder) acceptsRouted() bool {
	return b.Config.Firewall.AcceptRouted || b.Config.Backend == config.BackendExternal || b.Config.BGP.ASN != 0
}

// dropUnserved ends what no Service has taken. The router would send it back, to a node that announces the range.
func (b *builder) dropUnserved() {
	for _, r := range b.Config.BGP.ServiceCIDRs {
		if inet.FamilyOf(r.Addr()) == b.family {
			b.add(Forward, Rule{Why: "no Service has this address and port", To: r, Action: Drop})
		}
	}
}

// passAnswered leaves the rest of the chain to a connection's first packets. While
// all peers are behind tunnels, accept takes the later ones by their links.
func (b *builder) passAnswered() {
	needsMarks := b.Config.Firewall.AcceptForward && b.ByUplink
	hasRules := b.Config.Firewall.AcceptForward || b.masquerades()
	if hasRules && !needsMarks {
		b.add(Forward, Rule{Why: "decided at its start", Connection: Answered, EitherFamily: true})
	}
}

// forwardLocal deals with nearly all other packets of this node's pods.
func (b *builder) forwardLocal() {
	// An invalid packet has no connection, and meets no chain of type nat.
	if b.masquerades() {
		b.add(Forward, Rule{
			Why: "these would leave with a pod address", Connection: Invalid, NotOut: b.Config.Bridge,
			Src: Local, NotDst: Pods, AlsoNotDst: Plain, Action: Drop, Counter: DropInvalid,
		})
	}
	if b.Config.Firewall.AcceptForward {
		b.passAccepted(b.Config.Bridge)
	}
}

// passAccepted spares the mark to what accept takes by its link.
func (b *builder) passAccepted(link string) {
	b.add(Forward, Rule{Why: "accepted by its link", In: link})
	b.add(Forward, Rule{Why: "accepted by its link", Out: link, Connection: Established})
	b.add(Forward, Rule{Why: "accepted by its link", Out: link, Connection: Translated})
}

// forwardOthers marks the pod traffic that only its addresses give away. It looks at
// more than a first packet, since a connection may be older than these rules.
func (b *builder) forwardOthers() {
	if !b.Config.Firewall.AcceptForward {
		return
	}
	for _, name := range b.Tunnels {
		b.passAccepted(name)
	}
	if b.Direct {
		// Another node may send its pods' traffic to the outside through this one.
		b.add(Forward, Rule{Why: "from pods", Src: Pods, Action: Mark})
	} else {
		// A NodePort's backend may be on another node, and answers through this one.
		b.add(Forward, Rule{Why: "replies from pods", Connection: Established, Src: Pods, Action: Mark})
		b.add(Forward, Rule{Why: "pod to pod", Src: Pods, Dst: Pods, Action: Mark})
	}
	if b.acceptsRouted() {
		b.add(Forward, Rule{Why: "the network routes to pods", Dst: Pods, Action: Mark})
		return
	}
	b.add(Forward, Rule{Why: "replies to pods", Connection: Established, Dst: Pods, Action: Mark})
	b.add(Forward, Rule{Why: "node to pod", Src: Nodes, Dst: Pods, Action: Mark})
	b.add(Forward, Rule{Why: "Services and host ports", Connection: Translated, Dst: Pods, Action: Mark})
}
