package pods

import (
	"cmp"
	"fmt"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

func dedupeTable(bridge string) nft.TableID {
	return nft.TableID{Family: nft.Bridge, Name: layout.DedupeTable + bridge}
}

// ensureDedupe drops the second copy of a packet between two pods. A promiscuous
// bridge forwards a translated packet to its port and also hands it to the node,
// which routes it to the same port.
//
// The first release knows these rules by their comments, so those must not change.
func (op *operation) ensureDedupe(br rtnl.Link) (changed bool, err error) {
	chain := nft.Chain{Name: "output", Base: nft.Base{Type: nft.Filter, Hook: nft.Output, Priority: nft.PriorityFilter}}
	for _, gateway := range op.bridge.Gateways {
		a, f := gateway.Addr(), inet.FamilyOf(gateway.Addr())
		routed := slices.Concat(nft.SourceMAC.Is(br.MAC[:]...), nft.EtherType.Is(nft.Port(f.EtherType())...))
		chain.Rules = append(chain.Rules,
			nft.NewRule(fmt.Sprintf("sent by the gateway %s at %s", a, br.MAC),
				routed, nft.Source(f).In(inet.Single(a)), nft.Then(nft.Accept)),
			nft.NewRule(fmt.Sprintf("routed copy from %s", gateway.Masked()),
				routed, nft.Source(f).In(gateway), nft.Then(nft.Drop)))
	}
	table := nft.Table{ID: dedupeTable(br.Name), Chains: []nft.Chain{chain}}
	// Each ADD comes here, and HasRules asks the kernel less.
	if ok, err := op.nft.HasRules(table); ok || err != nil {
		return false, err
	}
	changes, err := op.nft.Ensure(table)
	if err != nil {
		return false, fmt.Errorf("hairpin mode promiscuous-bridge needs the nftables bridge family; hairpin-veth does not: %w", err)
	}
	return changes.Any(), nil
}

func (op *operation) removeDedupe(br rtnl.Link) (changed bool, err error) {
	items, err := op.nft.Owned(dedupeTable(br.Name))
	return len(items) > 0, cmp.Or(err, kernel.Remove(items))
}
