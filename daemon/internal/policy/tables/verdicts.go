// Package tables has network policy's two nftables tables. Their rules are fixed; policies only ever change elements.
package tables

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/google/nftables/expr"

	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/fence"
)

// Shape is all that the rules depend on.
type Shape struct {
	Bridge   string
	PodCIDRs []netip.Prefix
	// Audit counts and logs what would be dropped, and lets it pass.
	Audit bool
	// Multicast says that groups come from other nodes, and go there.
	Multicast bool
	// Silent is for a kernel that cannot log.
	Silent bool
}

// Cause is why a packet was dropped. It is the comment of the rule that counts it, and the prefix in the log.
type Cause string

// The causes.
const (
	// Denied: by policy.
	Denied Cause = "denied"
	// Unjudged: the daemon has not decided on the local address.
	Unjudged Cause = "unjudged"
	// Forged: a pod sent as another.
	Forged Cause = "forged"
	// LinkScope: broadcast, multicast or link-local, from or to a pod that a policy selects.
	LinkScope Cause = "link-scope"
)

// Causes lists them all.
var Causes = []Cause{Denied, Unjudged, Forged, LinkScope}

// verdictPriority is after DNAT, and before iptables' filter table could accept or reject.
const verdictPriority = nft.PriorityMangle + 10

// A packet's priority holds the peer's class, then the port table, and then the verdict. The marks are other programs', and
// nft cannot list rules that chain lookups through registers.
var setPriority = nft.SetMeta(expr.MetaKeyPRIORITY)

func rule(parts ...nft.Exprs) nft.Rule { return nft.NewRule("", parts...) }

func goTo(chain string) nft.Exprs { return nft.Then(nft.Goto(chain)) }

var (
	accept = nft.Then(nft.Accept)
	drop   = nft.Then(nft.Drop)
	back   = nft.Then(nft.Return)

	fromProbePort = slices.Concat(nft.Protocol.Is(unix.IPPROTO_TCP), nft.Transport(0, 2).Is(nft.Port(layout.ProbePort)...))
)

// refusal is the chain that a packet ends in.
func (s Shape) refusal(cause Cause) nft.Chain {
	c := nft.Chain{Name: string(cause)}
	if cause == Unjudged && !s.Audit {
		c.Rules = append(c.Rules, nft.NewRule(layout.ProbeCounter, fromProbePort, nft.Count(), drop))
	}
	if !s.Silent {
		c.Rules = append(c.Rules, rule(nft.Limit(10, 50), nft.Log(layout.PolicyLogGroup, string(cause))))
	}
	end := drop
	switch {
	case s.Audit && cause == Denied:
		end = slices.Concat(nft.SetPriority(0), accept)
	case s.Audit:
		end = accept
	}
	c.Rules = append(c.Rules, nft.NewRule(string(cause), nft.Count(), end))
	return c
}

// ICMPv6 types.
const (
	routerSolicit = 133 + iota
	routerAdvert
	neighbourSolicit
	neighbourAdvert
	redirect
)

// listenerReports are the ICMPv6 types by which a host joins and leaves multicast groups.
var listenerReports = []byte{131, 132, 143}

func isICMPv6(kind byte) nft.Exprs {
	return slices.Concat(nft.Protocol.Is(unix.IPPROTO_ICMPV6), nft.Transport(0, 1).Is(kind))
}

// ends returns the local pod's and the peer's address.
func ends(d spec.Direction, f inet.Family) (own, peer nft.Field) {
	if d == spec.Egress {
		return nft.Source(f), nft.Destination(f)
	}
	return nft.Destination(f), nft.Source(f)
}

func (s Shape) verdicts() nft.Table {
	forward := nft.Chain{Name: "forward", Base: nft.Base{Type: nft.Filter, Hook: nft.Forward, Priority: verdictPriority}}
	// The daemon's own probes have an address that no pod has, and are about the host's rules.
	isProbe := slices.Concat(nft.Meta(expr.MetaKeyMARK, 4).Is(nft.Word(layout.ProbeMark)...), fromProbePort)
	forward.Rules = []nft.Rule{rule(nft.IsEstablished(), accept), rule(isProbe, accept)}
	input := nft.Chain{Name: "input", Base: nft.Base{Type: nft.Filter, Hook: nft.Input, Priority: verdictPriority}}
	input.Rules = []nft.Rule{rule(nft.InLink.IsNot(nft.LinkName(s.Bridge)...), accept), rule(nft.IsEstablished(), accept)}
	if inet.First(s.PodCIDRs, inet.IPv6).IsValid() {
		unrouted := slices.Concat(nft.IsFamily(inet.IPv6), nft.Network(7, 1).Is(255))
		for _, kind := range []byte{neighbourSolicit, neighbourAdvert} {
			discovery := rule(unrouted, isICMPv6(kind), accept)
			forward.Rules, input.Rules = append(forward.Rules, discovery), append(input.Rules, discovery)
		}
	}

	chains := []nft.Chain{s.refusal(Denied), s.refusal(Unjudged), portsChain(), outcomeChain(), s.saneChain()}
	for _, d := range []spec.Direction{spec.Egress, spec.Ingress} {
		for _, cidr := range s.PodCIDRs {
			f := inet.FamilyOf(cidr.Addr())
			own, _ := ends(d, f)
			judge := judgeChains(d, f)
			chains = append(chains, judge...)
			enter := slices.Concat(nft.IsFamily(f), own.In(cidr))
			if d == spec.Ingress && f == inet.IPv4 {
				enter = append(enter, own.IsNot(broadcast(cidr).AsSlice()...)...) // that is the other table's
			}
			jump := rule(enter, nft.NotInSet(fence.Free[f], own), nft.Then(nft.Jump(judge[0].Name)))
			forward.Rules = append(forward.Rules, jump)
			if d == spec.Egress {
				input.Rules = append(input.Rules, jump)
			}
		}
	}
	return nft.Table{ID: fence.Verdicts, Sets: verdictSets(), Chains: append(chains, forward, input)}
}

// judgeChains lead from a local address that is not free to its port table for the peer. Each lookup that misses ends in a denial.
func judgeChains(d spec.Direction, f inet.Family) []nft.Chain {
	own, peer := ends(d, f)
	name := d.String() + suffix[f]
	try := func(set, next string, key ...nft.Field) nft.Rule {
		return rule(nft.IsFamily(f), nft.Lookup(set, key...), setPriority, goTo(next))
	}
	deny := rule(goTo(string(Denied)))
	return []nft.Chain{
		{Name: name, Rules: []nft.Rule{try(fence.Judged[f], name+"-peer", own), rule(goTo(string(Unjudged)))}},
		{Name: name + "-peer", Rules: []nft.Rule{
			rule(nft.Then(nft.Jump("sane"))),
			try(fence.Judged[f], name+"-table", peer),
			try(setName(compile.Pods, d, f), name+"-table", peer),
			try(setName(compile.Nets, d, f), name+"-table", peer),
			deny,
		}},
		{Name: name + "-table", Rules: []nft.Rule{
			try(setName(compile.Rows, d, f), "ports", own, nft.Priority),
			try(setName(compile.Rest, d, f), "ports", own),
			deny,
		}},
	}
}

// saneChain keeps conntrack from picking up a connection that was cut, from the server's next packet, as a new one the other way.
func (s Shape) saneChain() nft.Chain {
	const syn, ack = 0x02, 0x10
	c := nft.Chain{Name: "sane"}
	if !s.Audit {
		midstream := slices.Concat(nft.Protocol.Is(unix.IPPROTO_TCP), nft.Transport(13, 1).Masked([]byte{syn | ack}).IsNot(syn))
		c.Rules = []nft.Rule{rule(nft.IsInvalid(), drop), rule(nft.IsNew(), midstream, nft.Reset())}
	}
	return c
}

func portsChain() nft.Chain {
	try := func(m compile.Map, key ...nft.Field) nft.Rule {
		return rule(nft.Lookup(setName(m, 0, 0), append(key, nft.Priority)...), setPriority, goTo("outcome"))
	}
	return nft.Chain{Name: "ports", Rules: []nft.Rule{
		outcomeChain().Rules[0],
		try(compile.Port, nft.DestinationPort, nft.Protocol),
		// nft can load a mask only at the start of a key.
		try(compile.Block, nft.DestinationPort.Masked(nft.Port(compile.BlockMask)), nft.Protocol),
		try(compile.Protocol, nft.Protocol),
		try(compile.Otherwise),
		rule(goTo(string(Denied))),
	}}
}

func outcomeChain() nft.Chain {
	return nft.Chain{Name: "outcome", Rules: []nft.Rule{
		rule(nft.Priority.Is(nft.Word(compile.Allow)...), nft.SetPriority(0), back),
		rule(goTo(string(Denied))),
	}}
}
