package xt

import (
	"context"
	"slices"
	"strconv"
	"strings"
)

// Numbered is a line with its place in the chain, from 1. A chain's declaration has 0.
type Numbered struct {
	Line
	Number int
}

// DropsBetween compares two results of Save. It returns the rules and policies that have
// dropped a packet meanwhile, in a built-in chain or by jumps from there.
func DropsBetween(before, after []Line, builtIn string) (drops []Numbered) {
	type chain struct{ table, name string }
	type rule struct {
		chain
		spec Spec
	}
	rise := map[rule]int64{}
	for sign, lines := range map[int64][]Line{-1: before, 1: after} {
		for _, l := range lines {
			rise[rule{chain{l.Table, l.Chain}, l.Spec}] += sign * int64(l.Packets)
		}
	}
	counted, sizes := map[chain][]Numbered{}, map[chain]int{}
	var reached []chain
	for _, l := range after {
		c := chain{l.Table, l.Chain}
		if rise[rule{c, l.Spec}] > 0 && l.Packets > 0 {
			counted[c] = append(counted[c], Numbered{l, sizes[c]})
		}
		if sizes[c]++; l.Spec == "" && l.Chain == builtIn {
			reached = append(reached, c)
		}
	}
	for i := 0; i < len(reached); i++ {
		for _, l := range counted[reached[i]] {
			next := chain{l.Table, l.Spec.Target() + l.Spec.Value("-g")}
			if l.Spec == "" || slices.Contains([]string{"DROP", "REJECT", "NFQUEUE"}, next.name) {
				drops = append(drops, l)
			} else if !slices.Contains(reached, next) {
				reached = append(reached, next)
			}
		}
	}
	return drops
}

// Rule returns one rule of a chain, counted from 1.
func (t Tool) Rule(ctx context.Context, table, chain string, number int) (Spec, error) {
	path, err := t.helper(ctx, "")
	if err != nil {
		return "", err
	}
	out, err := run(ctx, path, "", "--table", table, "--list-rules", chain, strconv.Itoa(number))
	return Spec(strings.TrimSpace(strings.TrimPrefix(out, "-A "+chain))), err
}
