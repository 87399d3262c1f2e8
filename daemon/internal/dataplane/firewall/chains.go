package firewall

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
)

// The drops sit in raw and mangle, where no ACCEPT in filter can skip them.
var xtChains = [ruleset.Hooks]chains.Chain{
	ruleset.Prerouting: {Table: "raw", Parent: "PREROUTING", Name: "K3SNET-PREROUTING"},
	ruleset.Output:     {Table: "raw", Parent: "OUTPUT", Name: "K3SNET-OUTPUT"},
	ruleset.Input:      {Table: "mangle", Parent: "INPUT", Name: "K3SNET-INPUT"},
	ruleset.Forward:    {Table: "mangle", Parent: "FORWARD", Name: "K3SNET-MARK"},
	ruleset.Egress:     {Table: "mangle", Parent: "POSTROUTING", Name: "K3SNET-EGRESS"},
	ruleset.NAT:        {Table: "nat", Parent: "POSTROUTING", Name: "K3SNET-POSTROUTING", Last: true},
}

// Chains writes the rules in iptables mode. In either mode it then removes what
// the other has left, which by then can go without a gap.
type Chains struct {
	// Next is the part that waits while the chains are Behind.
	Next loop.Part

	firewall *Firewall
	written  *ruleset.Ruleset
	tried    atomic.Pointer[ruleset.Ruleset]
	swept    bool
}

// Behind reports whether n's rules are still to be tried. Traffic must not move to
// a tunnel before that, since the old rules may drop it there.
func (c *Chains) Behind(n *plan.Network) bool {
	tried := c.tried.Load()
	return c.firewall.usesIPTables() && c.firewall.Table.stands.Load() && (tried == nil || !tried.SameRules(n.Rules))
}

// Apply waits for the table, whose sets the rules name, and for the accept, which
// may until then rely on an earlier release's rules.
func (c *Chains) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	f, rs, last := c.firewall, p.Network.Rules, c.written
	same := last != nil && last.SameRules(rs)
	switch {
	case !f.Table.stands.Load(), !f.Accept.tried.Load():
		return loop.Outcome{Waiting: true}
	case c.swept && (!f.usesIPTables() || same && !audit && !c.Behind(p.Network)):
		return o
	}
	var err error
	if f.usesIPTables() {
		var changed bool
		changed, err = c.write(ctx, rs)
		if tried := c.tried.Swap(rs); tried == nil || !tried.SameRules(rs) {
			o.Then = append(o.Then, c.Next)
		}
		if err == nil {
			c.written = rs
			o.RepairedIf(changed && same, "firewall")
		} else {
			o.Then = append(o.Then, &f.Table) // a set may be missing
		}
		if changed && last != nil {
			f.StaleFlows.noteRules()
			o.Then = append(o.Then, &f.StaleFlows)
		}
	}
	if err == nil && !c.swept {
		err = c.sweep(ctx)
		c.swept = err == nil
	}
	o.Tried(status.Firewall, err, loop.Unready, "")
	return o
}

func (c *Chains) write(ctx context.Context, rs *ruleset.Ruleset) (changed bool, _ error) {
	var conn nft.Conn
	defer conn.Close()
	var obsolete []kernel.Item
	for _, tool := range xt.Tools {
		for hook, chain := range xtChains {
			rules := specs(rs.Chains[hook], tool.Family)
			if len(rules) == 0 || tool.Flavour != c.firewall.flavour {
				items, err := chain.Owned(ctx, &conn, tool)
				if err != nil {
					return changed, err
				}
				obsolete = append(obsolete, items...)
				continue
			}
			did, err := c.firewall.ensure(ctx, &conn, tool, chain, rules)
			if coarse := specs(byPortAlone(rs.Chains[hook]), tool.Family); err != nil && !slices.Equal(coarse, rules) {
				refusal := err
				if did, err = c.firewall.ensure(ctx, &conn, tool, chain, coarse); err == nil && did.Changed {
					slog.Warn("guarding VXLAN by its port alone, whatever its VNI; load the module xt_u32", "chain", chain.Name, "error", refusal)
				}
			}
			changed = changed || did.Changed
			if err != nil {
				return changed, fmt.Errorf("writing chain %s: %w", chain.Name, err)
			}
		}
	}
	return changed, kernel.Remove(slices.Concat(obsolete, ownedIPSets(setsOf(rs.Families))))
}

func (c *Chains) sweep(ctx context.Context) (err error) {
	var others []kernel.Item
	if c.firewall.usesIPTables() {
		others, err = ownedTable()
	} else {
		others, err = c.Owned(ctx)
		others = append(others, ownedIPSets(nil)...)
	}
	if err := errors.Join(err, kernel.Remove(others)); err != nil {
		return fmt.Errorf("removing the rules of the other firewall mode: %w", err)
	}
	if len(others) > 0 {
		slog.Info("removed the rules of the other firewall mode", "removed", kernel.Names(others))
	}
	return nil
}

// Stop forgets what was written.
func (c *Chains) Stop() {
	c.written, c.swept = nil, false
	c.tried.Store(nil)
}

// Owned lists the chains of both flavours.
func (*Chains) Owned(ctx context.Context) ([]kernel.Item, error) {
	// The sets come first and go last, so without them no program need be run.
	if len(ownedIPSets(nil)) == 0 {
		return nil, nil
	}
	return withSocket(func(conn *nft.Conn) (items []kernel.Item, err error) {
		for _, chain := range xtChains {
			some, failed := chain.Owned(ctx, conn, xt.Tools...)
			items, err = append(items, some...), errors.Join(err, failed)
		}
		return items, err
	})
}
