package nft

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// ranges often touch each other and the ends of the address space.
func (d dice) ranges() (list []netip.Prefix) {
	for at := 0; at < 256; {
		bits := 2 + d.IntN(2)
		if at%64 != 0 {
			bits = 3
		}
		if d.oneIn(2) {
			list = append(list, netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(at)}), bits))
		}
		at += 256 >> bits
	}
	return list
}

// table has chains that jump only to later ones, and verdict maps that lead only to the last.
func (d dice) table() Table {
	t := Table{ID: testID}
	var parts []Exprs
	verdicts := []Verdict{Accept, Drop}
	if leaf := []string{"y", "z"}[d.IntN(2)]; !d.oneIn(3) {
		t.Chains, verdicts = append(t.Chains, Chain{Name: leaf}), append(verdicts, Jump(leaf))
	}
	for kind, name := range []string{"p", "q", "r"} {
		if d.oneIn(4) {
			continue
		}
		if d.oneIn(12) {
			kind = d.IntN(3)
		}
		s := Set{Name: name, Key: AddressType(v4), Interval: kind == 0}
		s.Elements = s.ElementsOf(d.ranges())
		use := InSet(name, Source(v4))
		if kind == 2 {
			s.Value, use = VerdictType, Dispatch(name, Source(v4))
		}
		for i := range s.Elements {
			s.Elements[i].Comment = []string{"", "a"}[d.IntN(2)]
			if kind == 2 {
				s.Elements[i].Verdict = verdicts[d.IntN(len(verdicts))]
			}
		}
		t.Sets, parts = append(t.Sets, s), append(parts, slices.Concat(IsFamily(v4), use))
	}
	for i, name := range []string{"c", "b", "a"} {
		if d.oneIn(4) {
			continue
		}
		chain := Chain{Name: name}
		if (i == 2) != d.oneIn(20) {
			chain.Base = Base{Type: Filter, Hook: Forward, Drops: d.oneIn(10)}
		}
		for range d.IntN(3) {
			part := Then(verdicts[d.IntN(len(verdicts))])
			if len(parts) > 0 && d.oneIn(2) {
				part = parts[d.IntN(len(parts))]
			}
			chain.Rules = append(chain.Rules, NewRule("", part))
		}
		if chain.Base == (Base{}) {
			parts = append(parts, Then(Jump(name)))
		}
		t.Chains = append(t.Chains, chain)
	}
	return t
}

// printed returns what nft lists of a table, without the order of chains, sets and elements.
func printed(t *testing.T, name string) []string {
	text := strings.TrimSuffix(strings.TrimPrefix(sh(t, "nft list table inet %s", name), "table inet "+name+" {"), "}")
	for _, start := range []string{" chain ", " set ", " map "} {
		text = strings.ReplaceAll(text, start, "\n"+start)
	}
	blocks := strings.Split(text, "\n")
	for i, block := range blocks {
		head, elements, _ := strings.Cut(strings.TrimRight(block, " }"), "elements = { ")
		blocks[i] = head + strings.Join(slices.Sorted(strings.SplitSeq(elements, ", ")), ", ")
	}
	slices.Sort(blocks)
	return blocks
}

func TestAnyTableBecomesAnyOther(t *testing.T) {
	c := isolated(t)
	d := dice{rand.New(rand.NewPCG(1, 2))}
	for round := range 100 {
		table := d.table()
		settle(t, c, table)
		table.ID.Name = "fresh"
		settle(t, c, table)
		if diff := cmp.Diff(printed(t, "fresh"), printed(t, "t")); diff != "" {
			t.Fatalf("round %d differs from a fresh write:\n%s", round, diff)
		}
		sh(t, "nft delete table inet fresh")
	}
}
