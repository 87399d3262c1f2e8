// Package rules finds flanneld's firewall rules.
package rules

import (
	"context"
	"errors"
	"slices"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
)

var (
	masquerade = chains.Chain{Table: "nat", Parent: "POSTROUTING", Name: flannel.MasqueradeChain}
	forward    = chains.Chain{Table: "filter", Parent: "FORWARD", Name: flannel.ForwardChain}
)

func table(f inet.Family) nft.TableID {
	return nft.TableID{Family: nft.FamilyOf(f), Name: flannel.Tables[f]}
}

// Owned returns flanneld's chains and tables, but not those of its pods' host
// ports. Removing one uses ctx.
func Owned(ctx context.Context) (items []kernel.Item, err error) {
	c := &nft.Conn{}
	defer c.Close()
	note := func(found []kernel.Item, failed error) {
		items, err = append(items, found...), errors.Join(err, failed)
	}
	for _, t := range xt.Tools {
		note(masquerade.Owned(ctx, c, t))
		note(forward.Owned(ctx, c, t))
	}
	for _, f := range inet.Families {
		found, failed := c.Owned(table(f))
		for i := range found {
			found[i].Name = "nftables table " + flannel.Tables[f] // the name has the family in it
		}
		note(found, failed)
	}
	return items, err
}

// InForce reports what flanneld's rules do for a family. It looks inside the
// chains, because flanneld makes them before it fills them. What cannot be read does nothing.
func InForce(ctx context.Context, f inet.Family) (masquerades, forwards bool) {
	c := &nft.Conn{}
	defer c.Close()
	inNFTables := func(chain string, does func(nft.ListedRule) bool) bool {
		rules, _ := c.Rules(table(f), chain)
		return slices.ContainsFunc(rules, does)
	}
	inIPTables := func(chain chains.Chain, target string) bool {
		return slices.ContainsFunc([]xt.Flavour{xt.NFT, xt.Legacy}, func(flavour xt.Flavour) bool {
			rules, _, _ := chains.List(ctx, c, xt.Tool{Flavour: flavour, Family: f}, chain.Table, chain.Name)
			return slices.ContainsFunc(rules, func(rule xt.Spec) bool { return rule.Target() == target })
		})
	}
	accepts := func(r nft.ListedRule) bool { return r.Verdict() == nft.Accept }
	masquerades = inNFTables(flannel.NFTMasqueradeChain, nft.ListedRule.Masquerades) || inIPTables(masquerade, "MASQUERADE")
	forwards = inNFTables(flannel.NFTForwardChain, accepts) || inIPTables(forward, "ACCEPT")
	return masquerades, forwards
}
