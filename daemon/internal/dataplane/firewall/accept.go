package firewall

import (
	"context"
	"errors"
	"fmt"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
	"k3snet.io/k3snet/internal/layout"
)

// acceptChain goes last, so that policy engines and the administrator's own
// rules decide first.
var acceptChain = chains.Chain{Table: "filter", Parent: "FORWARD", Name: "K3SNET-FORWARD", Last: true}

// Accept has pod traffic accepted in each iptables FORWARD chain that exists. It
// creates none, and runs no program on a host that has none.
type Accept struct {
	firewall *Firewall
	// term is the last one in which the chains were written.
	term int
}

// Apply has work only in an audit: the rules do not change within a term.
func (a *Accept) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	if !audit {
		return o
	}
	rs := p.Network.Rules
	rules := []chains.Rule{
		{Spec: xt.Spec(fmt.Sprintf("-i %q -j ACCEPT", rs.Bridge)), Comment: "from pods [k3snet]"},
		{Spec: xt.Spec(fmt.Sprintf("-m mark --mark %#[1]x/%#[1]x -j ACCEPT", layout.ForwardMark)), Comment: "to pods [k3snet]"},
	}
	var conn nft.Conn
	defer conn.Close()
	var errs []error
	for _, tool := range xt.Tools {
		if !rs.Accept[tool.Family] {
			items, err := acceptChain.Owned(ctx, &conn, tool)
			errs = append(errs, err, kernel.Remove(items))
			continue
		}
		if !tool.MayHave(&conn, acceptChain.Table, acceptChain.Parent) {
			continue
		}
		changed, err := acceptChain.Ensure(ctx, &conn, tool, rules)
		if changed {
			a.firewall.ranIPTables.Store(true)
		}
		harmless := errors.Is(err, xt.ErrNotInstalled) && tool.Flavour == xt.NFT && !dropsByDefault(&conn, tool)
		if err != nil && !harmless {
			errs = append(errs, fmt.Errorf("accepting pod traffic in %s's FORWARD chain: %w", tool, err))
		}
		o.RepairedIf(changed && err == nil && a.term == p.Network.Term, "forward")
	}
	a.term = p.Network.Term
	o.Tried(status.ForwardAccept, errors.Join(errs...), loop.Gap,
		"Pod traffic is lost if that chain drops it. Install iptables, or accept the traffic yourself and turn firewall.acceptForward off")
	return o
}

func dropsByDefault(conn *nft.Conn, tool xt.Tool) bool {
	chain, _, _ := conn.Chain(xt.NFTTable(tool.Family, acceptChain.Table), acceptChain.Parent)
	return chain.Base.Drops
}

// Owned lists the chain in each flavour and family.
func (*Accept) Owned(ctx context.Context) ([]kernel.Item, error) {
	return withSocket(func(conn *nft.Conn) ([]kernel.Item, error) { return acceptChain.Owned(ctx, conn, xt.Tools...) })
}
