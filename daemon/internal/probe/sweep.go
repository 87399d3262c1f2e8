package probe

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// A sweep's round ends early if every probe has been answered.
const (
	sweepRound  = 700 * time.Millisecond
	sweepRounds = 12
)

// Sweep probes all hops of a few peers at once, for someone who waits for the
// answer. A hop that gives no steady answer has no verdict. own are this node's podCIDRs.
func Sweep(ctx context.Context, own []netip.Prefix, peers []plan.Peer) (map[netip.Prefix]Verdict, error) {
	p := New()
	p.network = &plan.Network{PodCIDRs: own}
	defer p.close()
	var targets []*target
	for _, peer := range peers {
		for _, hop := range peer.Hops {
			t := &target{hop: hop, inner: inner(peer.Node, hop), verdict: Verdict{State: Unknown}}
			for _, a := range []netip.Addr{t.inner, hop.Endpoint} {
				if a.IsValid() {
					if err := p.listen(inet.FamilyOf(a)); err != nil {
						return nil, err
					}
				}
			}
			if t.inner.IsValid() {
				targets = append(targets, t)
			}
		}
	}
	unanswered := func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return slices.ContainsFunc(targets, func(t *target) bool { return t.largest < t.hop.MTU })
	}

	all := slices.Clone(targets)
	for round := 0; round < sweepRounds && len(targets) > 0 && ctx.Err() == nil; round++ {
		for _, t := range targets {
			// Unlocking lets the answers in before they overflow the socket.
			p.mu.Lock()
			p.visit(t)
			p.mu.Unlock()
			time.Sleep(time.Millisecond)
		}
		for start := time.Now(); unanswered() && time.Since(start) < sweepRound; {
			time.Sleep(10 * time.Millisecond)
		}
		p.mu.Lock()
		clear(p.pending)
		targets = slices.DeleteFunc(targets, func(t *target) bool {
			t.judge()
			return t.verdict.State != Unknown
		})
		p.mu.Unlock()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	verdicts := map[netip.Prefix]Verdict{}
	for _, t := range all {
		if t.verdict.State != Unknown {
			verdicts[t.hop.CIDR] = p.verdictOn(t)
		}
	}
	return verdicts, ctx.Err()
}
