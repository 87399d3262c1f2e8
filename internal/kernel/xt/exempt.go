package xt

import (
	"encoding/binary"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/kernel/nft"
)

// NATChain is what a built-in chain of the nat table may do.
type NATChain struct {
	// Exempts is set if a rule can end the chain with no NAT.
	Exempts bool
	// Calls has the chains that it jumps to itself, and that have rules.
	Calls []string
}

// NATChains are the built-in chains, by their hooks.
type NATChains [nft.Postrouting + 1]NATChain

// ReadNAT runs no program, takes no lock and creates nothing.
func (t Tool) ReadNAT(c *nft.Conn) (chains NATChains, err error) {
	builtIn := map[nft.Hook]string{nft.Prerouting: "PREROUTING", nft.Output: "OUTPUT", nft.Postrouting: "POSTROUTING"}
	verdicts := map[string][]nft.Verdict{}
	if t.Flavour == Legacy {
		if !slices.Contains(LegacyTables(t.Family), "nat") {
			return chains, nil
		}
		table, err := readLegacy(t.Family, "nat")
		if err != nil {
			return chains, err
		}
		verdicts = table.verdicts(builtIn)
	}
	read := func(chain string) []nft.Verdict {
		if _, known := verdicts[chain]; !known && t.Flavour == NFT && err == nil {
			verdicts[chain], err = c.Verdicts(NFTTable(t.Family, "nat"), chain)
		}
		return verdicts[chain]
	}
	for hook, name := range builtIn {
		chains[hook].Exempts = slices.Contains(read(name), nft.Return) || accepts(name, read, map[string]bool{})
		for _, v := range read(name) {
			if v.Chain != "" && len(read(v.Chain)) > 0 {
				chains[hook].Calls = append(chains[hook].Calls, v.Chain)
			}
		}
	}
	return chains, err
}

// accepts reports whether a chain, or one that it calls, has an ACCEPT. kube-proxy
// has one only at its top, and may have thousands of chains below that.
func accepts(chain string, read func(string) []nft.Verdict, seen map[string]bool) bool {
	seen[chain] = true
	return slices.ContainsFunc(read(chain), func(v nft.Verdict) bool {
		follows := v.Chain != "" && !seen[v.Chain] && !strings.HasPrefix(chain, "KUBE-")
		return v == nft.Accept || follows && accepts(v.Chain, read, seen)
	})
}

// verdicts returns one for each rule, by chain.
func (t legacyTable) verdicts(builtIn map[nft.Hook]string) map[string][]nft.Verdict {
	const chainStart, accept, leave = "ERROR", -2, -5
	starts := map[int]string{}
	for hook, name := range builtIn {
		starts[int(t.Starts[hook])] = name
	}
	starts[int(t.Starts[nft.Input])] = "INPUT"
	for e := range t.from(0) {
		if e.target == chainStart {
			starts[e.next] = untilZero(e.data)
		}
	}
	all := map[string][]nft.Verdict{}
	var chain string
	for e := range t.from(0) {
		if name, isStart := starts[e.offset]; isStart {
			chain = name
		}
		if e.target == chainStart {
			continue
		}
		var v nft.Verdict
		if e.target == "" {
			switch to := int(int32(binary.NativeEndian.Uint32(e.data))); {
			case to == accept:
				v = nft.Accept
			case to == leave:
				v = nft.Return
			case starts[to] != "":
				v = nft.Jump(starts[to])
			}
		}
		all[chain] = append(all[chain], v)
	}
	for chain, rules := range all {
		all[chain] = rules[:len(rules)-1] // the last entry is its policy, or its end
	}
	return all
}
