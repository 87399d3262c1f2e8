// Package firewall writes the plan's ruleset: to the nftables table "k3snet" or,
// in iptables mode, to chains and ipsets of our own. Accepting is always done in
// iptables' own FORWARD chains, since an accept in one table cannot undo a drop
// in another.
package firewall

import (
	"context"
	"sync/atomic"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
	"k3snet.io/k3snet/pkg/config"
)

// Firewall is several parts. What needs only netlink is on the loop, so a join
// never waits for iptables' lock.
type Firewall struct {
	Table      Table
	Chains     Chains
	Accept     Accept
	Exemptions Exemptions
	StaleFlows StaleFlows
	Monitor    Monitor

	// Once the table has been opened, mode is never auto. flavour is set if the
	// rules or the host ports must be in iptables.
	mode    config.FirewallMode
	flavour xt.Flavour
	// ranIPTables is set by a write, after which the legacy tables must be looked
	// at again: the same damage done twice would look like no change.
	ranIPTables atomic.Bool
}

// New touches nothing.
func New(mode config.FirewallMode) *Firewall {
	f := &Firewall{mode: mode}
	f.Table.firewall, f.Chains.firewall, f.Accept.firewall, f.Exemptions.firewall, f.Monitor.firewall = f, f, f, f, f
	return f
}

func (f *Firewall) usesIPTables() bool { return f.mode == config.FirewallIPTables }

// ensure writes a chain of iptables, and lets the monitor know.
func (f *Firewall) ensure(ctx context.Context, c *nft.Conn, t xt.Tool, chain chains.Chain, rules []chains.Rule) (chains.Result, error) {
	did, err := chain.Ensure(ctx, c, t, rules)
	if did.Changed {
		f.ranIPTables.Store(true)
	}
	return did, err
}

// setID is one family's half of a set.
type setID struct {
	name   ruleset.SetName
	family inet.Family
}

func (s setID) String() string { return string(s.name) + [2]string{"4", "6"}[s.family] }
func (s setID) ipset() string  { return "k3snet-" + s.String() }

func setsOf(families []inet.Family) (ids []setID) {
	for _, f := range families {
		for _, name := range ruleset.SetNames {
			ids = append(ids, setID{name, f})
		}
	}
	return ids
}

// withSocket lists items with a socket that is open only while they are listed
// or removed.
func withSocket(list func(*nft.Conn) ([]kernel.Item, error)) ([]kernel.Item, error) {
	conn := &nft.Conn{}
	defer conn.Close()
	items, err := list(conn)
	if len(items) > 0 {
		items = append(items, kernel.Item{Remove: func() error { conn.Close(); return nil }})
	}
	return items, err
}
