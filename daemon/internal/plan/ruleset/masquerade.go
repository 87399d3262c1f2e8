package ruleset

import (
	"syscall"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

func (b *builder) masquerades() bool {
	return b.Config.Masquerade.For(inet.First(b.PodCIDRs, b.family).Addr())
}

// yieldToHost honours an ACCEPT in iptables' nat table. That ends only its own
// chain, so ours knows of it by the lack of the mark from that chain's end.
func (b *builder) yieldToHost() {
	if bits := b.HostNAT.Exempts[b.family] & b.HostNAT.Marks[b.family]; bits != 0 {
		b.add(NAT, Rule{Why: "exempted by the host's iptables", Lacks: bits})
		b.add(NAT, Rule{Why: "not exempted", Action: Unmark, Bits: bits})
	}
}

func (b *builder) masquerade() {
	on, random := b.masquerades(), Masquerade
	if b.Config.Masquerade.RandomPorts == config.RandomPortsAll {
		random = MasqueradeRandom
	}
	b.add(NAT, Rule{Why: "never towards local pods", Out: b.Config.Bridge})
	b.add(NAT, Rule{Why: "never between pods", Src: Local, Dst: Pods})
	for _, name := range b.Tunnels {
		b.add(NAT, Rule{Why: "replies must return through the tunnel", Out: name, NotSrc: Pods, Action: random})
	}
	if on {
		// Such a source may well lie in a cluster CIDR, as a ClusterIP on one of the node's links does.
		b.add(NAT, Rule{Why: "replies must return through this node", Connection: Translated, Dst: Pods, Action: random})
		b.add(NAT, Rule{Why: "replies must return through this node", NotOut: "lo", NotSrc: Nodes, Dst: Pods, Action: random})
	}
	b.add(NAT, Rule{Why: "not to the outside", Dst: Pods})
	if b.WireGuard {
		b.byRoute(Rule{Why: "a node could not answer a pod in clear", Src: Local, Dst: Nodes}, func(r Rule) {
			r.Action = random
			b.add(NAT, r)
		})
	}
	if !on {
		return
	}
	add := func(r Rule) {
		if b.Config.Masquerade.RandomPorts == config.RandomPortsTCP {
			tcp := r
			tcp.Protocol, tcp.Action = syscall.IPPROTO_TCP, MasqueradeRandom
			b.add(NAT, tcp)
		}
		r.Action = random
		b.add(NAT, r)
	}
	// Another node's pods may leave through this one. A wide cluster CIDR may hold the nodes too.
	outside := Rule{Why: "pods to the outside", Src: Pods, NotSrc: Nodes, NotDst: Plain}
	b.byChosenAddress(outside, add)
	b.byRoute(outside, add)
}

// byChosenAddress adds r with the source that the settings name, if any. The other
// nodes may have no way back to that address.
func (b *builder) byChosenAddress(r Rule, add func(Rule)) {
	r.As = inet.PairOf(b.Config.Node.MasqueradeAddresses...)[b.family]
	if !r.As.IsValid() {
		return
	}
	for _, name := range b.Tunnels {
		add(Rule{Why: "to the outside through another node", Out: name, Src: r.Src, NotDst: r.NotDst})
	}
	r.AlsoNotDst = Nodes
	add(r)
}

// byRoute adds r with the source that the node itself would use. The kernel's
// masquerade goes by the link alone, and passes over a route's preferred source.
func (b *builder) byRoute(r Rule, add func(Rule)) {
	for _, exit := range b.Exits[b.family] {
		out := r
		out.Out = exit.Link
		for _, network := range exit.OnLink {
			near := out
			near.To = network
			add(near)
		}
		out.As = exit.Source
		add(out)
	}
	add(r)
}
