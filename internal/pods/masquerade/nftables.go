package masquerade

import (
	"net"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
)

const nftChain = "postrouting"

var tableID = nft.TableID{Family: nft.Inet, Name: layout.MasqueradeTable}

type nftBackend struct {
	conn *nft.Conn
}

func notTo(p netip.Prefix) nft.Exprs {
	destination := nft.Destination(inet.FamilyOf(p.Addr()))
	return destination.Masked(net.CIDRMask(p.Bits(), p.Addr().BitLen())).IsNot(p.Masked().Addr().AsSlice()...)
}

func (b nftBackend) add(veth string, addresses []netip.Prefix) error {
	// Just after iptables' NAT, so that the host's own rules come first.
	chain := nft.Chain{Name: nftChain, Base: nft.Base{Type: nft.NAT, Hook: nft.Postrouting, Priority: nft.PrioritySNAT + 1}}
	for _, a := range addresses {
		f := inet.FamilyOf(a.Addr())
		chain.Rules = append(chain.Rules, nft.NewRule(veth,
			nft.IsFamily(f), nft.Source(f).In(inet.Single(a.Addr())), notTo(a), notTo(multicast[f]), nft.Masquerade(false)))
	}
	_, exists, err := b.conn.Chain(tableID, nftChain)
	switch {
	case err != nil:
		return err
	case exists:
		return b.conn.Append(tableID, chain)
	}
	_, err = b.conn.Ensure(nft.Table{ID: tableID, Chains: []nft.Chain{chain}})
	return err
}

// rulesOf returns a pod's rules, and whether they are the only ones.
func (b nftBackend) rulesOf(veth string) (rules []nft.ListedRule, last bool, err error) {
	if exists, err := b.conn.Exists(tableID); !exists {
		return nil, false, err
	}
	all, err := b.conn.Rules(tableID, nftChain)
	rules = slices.DeleteFunc(all, func(r nft.ListedRule) bool { return r.Comment != veth })
	return rules, len(rules) == len(all), err
}

func (b nftBackend) remove(veth string) error {
	rules, last, err := b.rulesOf(veth)
	switch {
	case err != nil, len(rules) == 0 && !last:
		return err
	case !last:
		return b.conn.Delete(tableID, rules, nil)
	}
	table, err := b.owned()
	if err != nil {
		return err
	}
	return kernel.Remove(table)
}

func (b nftBackend) count(veth string) (int, error) {
	rules, _, err := b.rulesOf(veth)
	return len(rules), err
}

func (b nftBackend) owned() ([]kernel.Item, error) { return b.conn.Owned(tableID) }
