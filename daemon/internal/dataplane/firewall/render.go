package firewall

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
	"k3snet.io/k3snet/internal/layout"
)

// comment explains a rule, and says what its packets are counted as.
func comment(r ruleset.Rule) string { return r.Why + " [" + cmp.Or(r.Counter, "k3snet") + "]" }

// setMatch is a test of an address against a set.
type setMatch struct {
	set         ruleset.SetName
	dst, invert bool
}

func setMatches(r ruleset.Rule) (matches []setMatch) {
	for _, m := range []setMatch{
		{r.Dst, true, false}, {r.NotDst, true, true}, {r.AlsoNotDst, true, true}, {r.Src, false, false}, {r.NotSrc, false, true},
	} {
		if m.set != "" {
			matches = append(matches, m)
		}
	}
	return matches
}

var baseChains = [ruleset.Hooks]nft.Chain{
	ruleset.Prerouting: {Name: "prerouting", Base: nft.Base{Type: nft.Filter, Hook: nft.Prerouting, Priority: nft.PriorityRaw}},
	ruleset.Output:     {Name: "output", Base: nft.Base{Type: nft.Filter, Hook: nft.Output, Priority: nft.PriorityRaw}},
	ruleset.Input:      {Name: "input", Base: nft.Base{Type: nft.Filter, Hook: nft.Input, Priority: nft.PriorityMangle}},
	ruleset.Egress:     {Name: "egress", Base: nft.Base{Type: nft.Filter, Hook: nft.Postrouting, Priority: nft.PriorityMangle}},
	// Just before the accept, so that the host's mangle rules cannot overwrite the mark.
	ruleset.Forward: {Name: "forward", Base: nft.Base{Type: nft.Filter, Hook: nft.Forward, Priority: nft.PriorityFilter - 1}},
	// Just after kube-proxy and iptables, whose choice of source stands. Later chains lose to us as they do to flannel.
	ruleset.NAT: {Name: "postrouting", Base: nft.Base{Type: nft.NAT, Hook: nft.Postrouting, Priority: nft.PrioritySNAT + 1}},
}

// nftChains leaves out a hook with no rule, which would cost every packet time.
func nftChains(rs *ruleset.Ruleset) (chains []nft.Chain) {
	for hook, chain := range baseChains {
		for _, r := range rs.Chains[hook] {
			chain.Rules = append(chain.Rules, nft.NewRule(comment(r), matches(r), actions(r)))
		}
		// A rule for either family is there once for each.
		chain.Rules = slices.CompactFunc(chain.Rules, func(a, b nft.Rule) bool { return reflect.DeepEqual(a, b) })
		if len(chain.Rules) > 0 {
			chains = append(chains, chain)
		}
	}
	return chains
}

// isVXLAN tells our VXLAN from other packets to its port, with no more tests than the action needs.
func isVXLAN(r ruleset.Rule) nft.Exprs {
	// The kernel loads a whole word inline. For the VNI's three bytes it would call out.
	word, vni := nft.Transport(12, 4), binary.BigEndian.AppendUint32(nil, uint32(r.VNI)<<8)
	switch r.Action {
	case ruleset.Pass:
		return nil // the rules that it skips are about VXLAN alone
	case ruleset.Untrack:
		// A tunnel takes no packet whose fourth byte is set.
	default:
		word = word.Masked([]byte{0xff, 0xff, 0xff, 0})
	}
	return append(nft.Protocol.Is(r.Protocol), word.Is(vni...)...)
}

// matches renders r's tests for nftables. Every packet meets these rules, so the
// cheap tests that most packets fail come first.
func matches(r ruleset.Rule) (out nft.Exprs) {
	add := func(applies bool, e nft.Exprs) {
		if applies {
			out = append(out, e...)
		}
	}
	add(r.Port != 0, nft.DestinationPort.Is(nft.Port(uint16(r.Port))...))
	add(r.Connection == ruleset.Invalid, nft.IsInvalid())
	add(r.Connection == ruleset.Answered, nft.IsAnswered())
	add(r.Connection == ruleset.Established, nft.IsEstablished())
	add(r.Connection == ruleset.Translated, nft.IsTranslated())
	add(r.In != "", nft.InLink.Is(nft.LinkName(r.In)...))
	add(r.Out != "", nft.OutLink.Is(nft.LinkName(r.Out)...))
	add(!r.EitherFamily, nft.IsFamily(r.Family))
	add(r.Port != 0, isVXLAN(r))
	add(r.Port == 0 && r.Protocol != 0, nft.Protocol.Is(r.Protocol))
	add(r.NotIn != "", nft.InLink.IsNot(nft.LinkName(r.NotIn)...))
	add(r.NotOut != "", nft.OutLink.IsNot(nft.LinkName(r.NotOut)...))
	if r.From.IsValid() {
		out = append(out, nft.Source(r.Family).In(r.From)...)
	}
	if r.To.IsValid() {
		out = append(out, nft.Destination(r.Family).In(r.To)...)
	}
	add(r.Lacks != 0, nft.LacksMark(r.Lacks))
	for _, m := range setMatches(r) {
		set, field := setID{m.set, r.Family}.String(), nft.Source(r.Family)
		if m.dst {
			field = nft.Destination(r.Family)
		}
		add(!m.invert, nft.InSet(set, field))
		add(m.invert, nft.NotInSet(set, field))
	}
	add(r.Counter != "", nft.Count())
	return out
}

func actions(r ruleset.Rule) nft.Exprs {
	switch r.Action {
	case ruleset.Mark:
		return append(nft.MarkConnection(layout.ForwardMark), nft.Then(nft.Return)...)
	case ruleset.Unmark:
		return nft.Unmark(r.Bits)
	case ruleset.Drop:
		return nft.Then(nft.Drop)
	case ruleset.Untrack:
		return nft.NoTrack()
	case ruleset.Record:
		return nft.Record(setID{ruleset.Refused, r.Family}.String(), nft.Source(r.Family))
	case ruleset.Masquerade, ruleset.MasqueradeRandom:
		if r.As.IsValid() {
			return nft.SNAT(r.As, r.Action == ruleset.MasqueradeRandom)
		}
		return nft.Masquerade(r.Action == ruleset.MasqueradeRandom)
	}
	return nft.Then(nft.Return)
}

var connectionSpecs = map[ruleset.Connection]string{
	ruleset.Invalid:     "-m conntrack --ctstate INVALID",
	ruleset.Answered:    "-m conntrack --ctstate ESTABLISHED",
	ruleset.Established: "-m conntrack --ctstate ESTABLISHED,RELATED",
	ruleset.Translated:  "-m conntrack --ctstate DNAT",
	ruleset.Expected:    "-m conntrack --ctstate ESTABLISHED,RELATED,DNAT,UNTRACKED",
	ruleset.Marked:      fmt.Sprintf("-m connmark --mark %#[1]x/%#[1]x", layout.ForwardMark),
}

// specs renders one family's rules for iptables.
func specs(rules []ruleset.Rule, f inet.Family) (out []chains.Rule) {
	for _, r := range rules {
		if r.Family == f {
			out = append(out, chains.Rule{Spec: spec(r), Comment: comment(r)})
		}
	}
	return out
}

// anyVNI is for a kernel without xt_u32, where iptables can tell VXLAN only by its port.
const anyVNI = -1

func byPortAlone(rules []ruleset.Rule) (out []ruleset.Rule) {
	for _, r := range rules {
		r.VNI = anyVNI
		out = append(out, r)
	}
	return out
}

// spec uses only what an older iptables on the host reads back: see xt.ToPort.
func spec(r ruleset.Rule) xt.Spec {
	var b strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&b, format+" ", args...) }
	for _, link := range [][2]string{{"-i", r.In}, {"! -i", r.NotIn}, {"-o", r.Out}, {"! -o", r.NotOut}} {
		if link[1] != "" {
			add("%s %q", link[0], link[1])
		}
	}
	if r.From.IsValid() {
		add("-s %s", r.From)
	}
	if r.To.IsValid() {
		add("-d %s", r.To)
	}
	switch {
	case r.Port != 0 && r.VNI == anyVNI:
		add("%s", xt.ToPort("udp", r.Port))
	case r.Port != 0 && r.Family == inet.IPv4:
		add(`%s -m u32 --u32 "0>>22&0x3C@12>>8=%d"`, xt.ToPort("udp", r.Port), r.VNI)
	case r.Port != 0:
		// u32 cannot step over extension headers, so it may only rule out a
		// packet that has none and plainly carries another VNI.
		others := fmt.Sprintf("%d:0x1000000", r.VNI+1)
		if r.VNI > 0 {
			others = fmt.Sprintf("0:%d,%s", r.VNI-1, others)
		}
		add(`%s -m u32 ! --u32 "4>>8&0xFF=17&&52>>8=%s"`, xt.ToPort("udp", r.Port), others)
	case r.Protocol != 0:
		add("-p %d", r.Protocol)
	}
	if r.Connection != ruleset.AnyConnection {
		add("%s", connectionSpecs[r.Connection])
	}
	for _, m := range setMatches(r) {
		not, side := "", "src"
		if m.invert {
			not = "! "
		}
		if m.dst {
			side = "dst"
		}
		add("-m set %s--match-set %s %s", not, setID{m.set, r.Family}.ipset(), side)
	}
	masquerade := "-j MASQUERADE"
	if r.As.IsValid() {
		masquerade = "-j SNAT --to-source " + r.As.String()
	}
	b.WriteString(map[ruleset.Action]string{
		ruleset.Pass:             "-j RETURN",
		ruleset.Accept:           "-j ACCEPT",
		ruleset.Drop:             "-j DROP",
		ruleset.Untrack:          "-j CT --notrack",
		ruleset.Mark:             fmt.Sprintf("-j CONNMARK --or-mark %#x", layout.ForwardMark),
		ruleset.Record:           "-j SET --add-set " + setID{ruleset.Refused, r.Family}.ipset() + " src --exist",
		ruleset.Masquerade:       masquerade,
		ruleset.MasqueradeRandom: masquerade + " --random-fully",
	}[r.Action])
	return xt.Spec(b.String())
}
