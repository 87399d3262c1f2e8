package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A module is a chain that needs the kernel module of its name: for its type, or for the expression that marks it.
type module struct {
	Chain
	mark expr.Any
}

func moduleOf(name string, mark expr.Any, rule Exprs) module {
	return module{Chain{Name: name, Rules: []Rule{{Exprs: rule}}}, mark}
}

var modules = []module{
	{Chain: Chain{Name: "nft_chain_nat", Base: Base{Type: NAT, Hook: Postrouting, Priority: PrioritySNAT}}},
	moduleOf("nft_counter", &expr.Counter{}, Count()),
	moduleOf("nft_ct", &expr.Ct{}, MarkConnection(1)),
	moduleOf("nft_fib_inet", &expr.Fib{}, IsToLocal()),
	moduleOf("nft_limit", &expr.Limit{}, Limit(1, 1)),
	moduleOf("nft_log", &expr.Log{}, Log(1, "trial")),
	moduleOf("nft_masq", &expr.Masq{}, Masquerade(false)),
	moduleOf("nft_nat", &expr.NAT{}, SNAT(netip.IPv4Unspecified(), false)),
	moduleOf("nft_reject_inet", &expr.Reject{}, Reset()),
}

func (m module) isNeededBy(t Table) bool {
	isMark := func(e expr.Any) bool { return reflect.TypeOf(e) == reflect.TypeOf(m.mark) }
	return slices.ContainsFunc(t.Chains, func(c Chain) bool {
		return m.Base.Type == NAT && c.Base.Type == NAT ||
			slices.ContainsFunc(c.Rules, func(r Rule) bool { return slices.ContainsFunc(r.Exprs, isMark) })
	})
}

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
	var missing []string
	for _, module := range modules {
		if module.isNeededBy(t) && c.rehearse(Table{ID: t.ID, Chains: []Chain{module.Chain}}) != nil {
			missing = append(missing, module.Name)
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
