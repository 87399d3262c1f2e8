// Package rulewalk follows an imagined packet through the host's firewall, to
// name the chain that would drop it. It only reads.
//
// Not every match can be judged without a real packet. If a rule may or may not
// match, its accept counts and its drop does not. So a chain is named only if the
// packet has no way through it.
package rulewalk

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/kernel/nft"
)

// Packet is the first of a flow.
type Packet struct {
	// In is nil for a packet from the host, and Out for one to it.
	In, Out  *Link
	Src, Dst netip.Addr
	// Protocol is TCP or UDP, by number.
	Protocol  uint8
	Port      uint16
	Untracked bool
	// MarkBits may or may not be set in the packet's mark; the others are clear.
	MarkBits uint32

	local bool // bound for the host
	// vague is set if nothing is known of the packet but the link that is given.
	vague bool
}

// Link is a network interface.
type Link struct {
	Name  string
	Index int
}

// NFT is the Tool of all that is in nftables, iptables-nft's tables too.
const NFT = "nft"

// Drop says where a packet ends.
type Drop struct {
	// Tool is the command that shows the chain: nft, iptables-legacy, ...
	Tool string
	// Table includes the family, for nft.
	Table string
	// Base is the chain at the hook, and Chain the one with the verdict.
	Base, Chain string
	// Rule counts from 1; 0 is the chain's policy.
	Rule   int
	Reject bool
}

func (d Drop) String() string {
	where := fmt.Sprintf("chain %s of table %s (%s)", d.Chain, d.Table, d.Tool)
	switch {
	case d.Rule == 0:
		return "the policy of " + where + " drops"
	case d.Reject:
		return fmt.Sprintf("rule %d of %s rejects", d.Rule, where)
	}
	return fmt.Sprintf("rule %d of %s drops", d.Rule, where)
}

// InForward reports whether d is in the chain that k3snet's accept goes to.
func (d Drop) InForward() bool {
	return d.Chain == "FORWARD" && slices.Contains([]string{"filter", "ip filter", "ip6 filter"}, d.Table)
}

// Table is one table of rules.
type Table struct {
	Tool, Name string
	ipv4, ipv6 bool
	bases      []base
	// rules returns a chain's rules.
	rules func(chain string) ([]rule, error)
	// unread is the first error from rules.
	unread error
}

type base struct {
	chain string
	hook  nft.Hook
	drops bool // the policy
}

// A rule says whether it matches a packet, and what it does then. One that sets the mark adds to p.MarkBits.
type rule func(p *Packet) (answer, verdict)

type answer int

const (
	no answer = iota
	maybe
	yes
)

func is(b bool) answer {
	if b {
		return yes
	}
	return no
}

func (a answer) unless(invert bool) answer {
	if invert {
		return yes - a
	}
	return a
}

type verdict struct {
	action action
	chain  string
}

type action int

const (
	next action = iota
	accept
	drop
	reject
	jump
	goTo
	leave // return to the calling chain
)

// Follow returns each place in t where p is sure to be dropped.
func (t *Table) Follow(p Packet) (drops []Drop) {
	if p.Dst.Is4() && !t.ipv4 || p.Dst.Is6() && !t.ipv6 {
		return nil
	}
	p.local = p.Out == nil
	hooks := []nft.Hook{nft.Prerouting, nft.Forward, nft.Postrouting}
	if p.In == nil {
		hooks = []nft.Hook{nft.Output, nft.Postrouting}
	} else if p.Out == nil {
		hooks = []nft.Hook{nft.Prerouting, nft.Input}
	}
	for _, b := range t.bases {
		if !slices.Contains(hooks, b.hook) {
			continue
		}
		w := walk{table: t, packet: p, budget: 1_000_000}
		if b.hook == nft.Prerouting {
			w.packet.Out = nil
		}
		end := w.chain(b.chain, 0)
		if end.returns && b.drops && end.drop == nil {
			end.drop = &Drop{Chain: b.chain}
		}
		acceptedByPolicy := end.returns && !b.drops
		if end.drop != nil && !end.passes && !acceptedByPolicy {
			d := *end.drop
			d.Tool, d.Table, d.Base = t.Tool, t.Name, b.chain
			drops = append(drops, d)
		}
	}
	return drops
}

type walk struct {
	table  *Table
	packet Packet
	// budget is how many more rules may be read, since jumps can multiply them.
	budget int
}

// ends are the ways in which a packet may leave a chain.
type ends struct {
	passes  bool  // it may be accepted, or reach a chain that cannot be read
	returns bool  // it may go back to the calling chain
	drop    *Drop // the rule that drops it if it does neither
}

func (w *walk) chain(name string, depth int) (end ends) {
	const deepest = 32
	rules, err := w.table.rules(name)
	w.table.unread = cmp.Or(w.table.unread, err)
	w.budget -= len(rules) + 1
	if err != nil || depth > deepest || w.budget < 0 {
		return ends{passes: true}
	}
	for i, r := range rules {
		matches, v := r(&w.packet)
		if matches == no {
			continue
		}
		switch v.action {
		case next:
			continue
		case accept:
			return ends{passes: true}
		case leave:
			end.returns = true
		case drop, reject:
			if matches == yes {
				end.drop = &Drop{Chain: name, Rule: i + 1, Reject: v.action == reject}
			}
		case jump, goTo:
			inner := w.chain(v.chain, depth+1)
			if inner.passes {
				return inner
			}
			if inner.returns && v.action == jump {
				continue
			}
			end.returns = end.returns || inner.returns
			if matches == yes {
				end.drop = inner.drop
			}
		}
		if matches == yes {
			return end
		}
	}
	end.returns = true
	return end
}
