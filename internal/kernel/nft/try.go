package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"
)

// Try has the kernel check t, and load the modules for it, but changes nothing. Its
// error names the modules that are missing.
func (c *Conn) Try(t Table) error {
	if err := c.Supported(); err != nil {
		return fmt.Errorf("%w (module nf_tables)", err)
	}
	err := c.rehearse(t)
	if err == nil {
		return nil
	}
	if c.rehearse(Table{ID: t.ID}) != nil {
		return fmt.Errorf("the kernel has no nftables family %s: %w", t.ID.Family, err)
	}
	with := func(e Exprs) Chain { return Chain{Rules: []Rule{{Exprs: e}}} }
	var missing []string
	for _, module := range []struct {
		name  string
		chain Chain
	}{
		{"nft_chain_nat", Chain{Base: Base{Type: NAT, Hook: Postrouting, Priority: PrioritySNAT}}},
		{"nft_counter", with(Count())},
		{"nft_ct", with(MarkConnection(1))},
		{"nft_fib_inet", with(IsToLocal())},
		{"nft_masq", with(Masquerade(false))},
		{"nft_nat", with(SNAT(netip.IPv4Unspecified(), false))},
	} {
		module.chain.Name = module.name
		if c.rehearse(Table{ID: t.ID, Chains: []Chain{module.chain}}) != nil {
			missing = append(missing, module.name)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("the kernel lacks %s", strings.Join(missing, ", "))
	}
	return err
}

// rehearse writes t under another name, in a transaction that is sure to fail at its end.
func (c *Conn) rehearse(t Table) error {
	e := edit{addTable: true, addSets: t.Sets, addChains: t.Chains, writeChains: t.Chains}
	err := c.transact(TableID{t.ID.Family, t.ID.Name + "-trial"}, func(tx *transaction) {
		e.queue(tx)
		tx.CreateTable(tx.table)
	})
	if errors.Is(err, unix.EEXIST) && !isAbsent(err) {
		return nil
	}
	return err
}
