package firewall

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
)

// acceptChain goes last, so that policy engines and the administrator's own
// rules decide first.
var acceptChain = chains.Chain{Table: "filter", Parent: "FORWARD", Name: "K3SNET-FORWARD", Last: true, Succeeds: flannel.ForwardChain}

// Accept has pod traffic accepted in each iptables FORWARD chain that exists. It
// creates none, and runs no program on a host that has none.
type Accept struct {
	firewall *Firewall
	// written is the last network whose rules were tried, and tried is set once there was one.
	written  *plan.Network
	tried    atomic.Bool
	failures int
}

// patience is how often the first write may fail before the other rules go ahead
// without it. They remove the marks that an earlier release's accept goes by.
const patience = 5

// Apply has work only in an audit, and when a tunnel comes or goes.
func (a *Accept) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n, last := p.Network, a.written
	same := last != nil && last.Term == n.Term && slices.Equal(last.Rules.Accepts, n.Rules.Accepts)
	o.Waiting = !n.DevicesKnown
	if o.Waiting || same && !audit {
		return o
	}
	var conn nft.Conn
	defer conn.Close()
	var failed, blocked error
	for _, tool := range xt.Tools {
		did, err := a.ensure(ctx, &conn, tool, specs(n.Rules.Accepts, tool.Family))
		if did.Blocker != 0 && stopsPods(ctx, &conn, n, tool.Family) {
			blocked = errors.Join(blocked, fmt.Errorf("rule %d of %s's FORWARD chain drops all that reaches it, above k3snet's accept",
				did.Blocker, tool))
		}
		failed = errors.Join(failed, err)
		o.RepairedIf(did.Changed && err == nil && same, "forward")
	}
	a.written = n
	if failed != nil {
		a.failures++
	}
	if (failed == nil || a.failures >= patience) && !a.tried.Swap(true) {
		o.Then = []loop.Part{&a.firewall.Table, &a.firewall.Chains}
	}
	if failed == nil {
		o.Found(status.ForwardAccept, blocked, loop.Degraded,
			"Delete that rule, move it to the end of the chain, or accept pod traffic above it")
		return o
	}
	o.Tried(status.ForwardAccept, failed, loop.Gap,
		"Pod traffic is lost if that chain drops it. Install iptables, or accept the traffic yourself and turn firewall.acceptForward off")
	return o
}

func (a *Accept) ensure(ctx context.Context, conn *nft.Conn, tool xt.Tool, rules []chains.Rule) (did chains.Result, err error) {
	if len(rules) == 0 {
		items, err := acceptChain.Owned(ctx, conn, tool)
		return did, errors.Join(err, kernel.Remove(items))
	}
	if !tool.MayHave(conn, acceptChain.Table, acceptChain.Parent) {
		return did, nil
	}
	did, err = a.firewall.ensure(ctx, conn, tool, acceptChain, rules)
	harmless := errors.Is(err, xt.ErrNotInstalled) && tool.Flavour == xt.NFT && !dropsByDefault(conn, tool)
	if err != nil && !harmless {
		return did, fmt.Errorf("accepting pod traffic in %s's FORWARD chain: %w", tool, err)
	}
	return did, nil
}

// stopsPods is false only if the host's own rules in FORWARD are seen to pass pod traffic.
func stopsPods(ctx context.Context, conn *nft.Conn, n *plan.Network, f inet.Family) bool {
	routes, err := rtnl.Dial()
	if err != nil {
		return true
	}
	defer routes.Close()
	host := rulewalk.ReadHost(ctx, conn)
	packets := slices.DeleteFunc(rulewalk.PodPackets(routes, n.Pods.Bridge, n), func(p rulewalk.Packet) bool {
		return inet.FamilyOf(p.Dst) != f
	})
	for _, p := range packets {
		for _, t := range host.Tables {
			if slices.ContainsFunc(t.Follow(p), rulewalk.Drop.InForward) {
				return true
			}
		}
	}
	return len(packets) == 0 || host.Err() != nil
}

func dropsByDefault(conn *nft.Conn, tool xt.Tool) bool {
	chain, _, _ := conn.Chain(xt.NFTTable(tool.Family, acceptChain.Table), acceptChain.Parent)
	return chain.Base.Drops
}

// Owned lists the chain in each flavour and family.
func (*Accept) Owned(ctx context.Context) ([]kernel.Item, error) {
	return withSocket(func(conn *nft.Conn) ([]kernel.Item, error) { return acceptChain.Owned(ctx, conn, xt.Tools...) })
}
