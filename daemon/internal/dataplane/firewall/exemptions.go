package firewall

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
	"k3snet.io/k3snet/internal/layout"
)

// markChain marks the first packets that the host's own nat rules have not exempted.
var markChain = chains.Chain{Table: "nat", Parent: "POSTROUTING", Name: "K3SNET-NOT-EXEMPT", Last: true}

func natMark(f xt.Flavour) uint32 {
	if f == xt.NFT {
		return layout.NATMarks[0]
	}
	return layout.NATMarks[1]
}

// Exemptions lets an ACCEPT in iptables' nat table keep its effect in mode nftables.
// On a host that has none it writes nothing and runs no program.
type Exemptions struct {
	firewall *Firewall
	// marking is what was last wanted or found of markChain, and sound is set if that was written.
	marking [2]uint32
	sound   bool
}

// Open reads the host's rules, so that even the first plan yields to them.
func (e *Exemptions) Open(_ context.Context, facts *plan.Facts) error {
	if learn, err := e.read(); err == nil { // Apply reports the error
		learn(facts)
	}
	return nil
}

// Apply writes the chain as planned, and then reads anew. So the table relies on the
// mark only after the chain has been seen, and the chain goes after the table has stopped to.
func (e *Exemptions) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	want := p.Network.Rules.MarksNAT
	if !audit && e.sound && want == e.marking {
		return o
	}
	err := e.write(ctx, want)
	learn, unread := e.read()
	if unread == nil {
		o.Learn = learn
	}
	e.sound = err == nil
	o.Tried(status.Firewall, errors.Join(err, unread), loop.Degraded,
		"Pods are masqueraded in spite of the ACCEPT rules in iptables' nat table. Install iptables, or use masquerade.nonMasqueradeCIDRs")
	return o
}

func (e *Exemptions) write(ctx context.Context, want [2]uint32) (err error) {
	var conn nft.Conn
	defer conn.Close()
	for _, tool := range xt.Tools {
		bit := natMark(tool.Flavour)
		switch {
		case want[tool.Family]&bit != 0:
			rule := chains.Rule{Spec: xt.Spec(fmt.Sprintf("-j MARK --or-mark %#x", bit)), Comment: "k3snet may masquerade this [k3snet]"}
			_, failed := e.firewall.ensure(ctx, &conn, tool, markChain, []chains.Rule{rule})
			err = errors.Join(err, failed)
		case e.marking[tool.Family]&bit != 0:
			items, failed := markChain.Owned(ctx, &conn, tool)
			err = errors.Join(err, failed, kernel.Remove(items))
		}
	}
	if err != nil {
		return fmt.Errorf("writing chain %s: %w", markChain.Name, err)
	}
	e.marking = want
	return nil
}

func (e *Exemptions) read() (learn func(*plan.Facts), err error) {
	var conn nft.Conn
	defer conn.Close()
	var found ruleset.HostNAT
	portsIn := e.firewall.flavour
	for _, tool := range xt.Tools {
		nat, err := tool.ReadNAT(&conn)
		if err != nil {
			return nil, err
		}
		bit := natMark(tool.Flavour)
		if nat[nft.Postrouting].Exempts && !e.firewall.usesIPTables() {
			found.Exempts[tool.Family] |= bit
		}
		if slices.Contains(nat[nft.Postrouting].Calls, markChain.Name) {
			found.Marks[tool.Family] |= bit
			e.marking[tool.Family] |= bit
		}
		// Host ports yield by being in that very chain, as portmap's do.
		if nat[nft.Prerouting].Exempts || nat[nft.Output].Exempts {
			portsIn = cmp.Or(portsIn, tool.Flavour)
		}
	}
	return func(f *plan.Facts) { f.HostNAT, f.PortsIn = found, string(portsIn) }, nil
}

// Owned lists the chain in each flavour and family.
func (*Exemptions) Owned(ctx context.Context) ([]kernel.Item, error) {
	return withSocket(func(conn *nft.Conn) ([]kernel.Item, error) { return markChain.Owned(ctx, conn, xt.Tools...) })
}
