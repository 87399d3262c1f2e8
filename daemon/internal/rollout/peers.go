package rollout

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/internal/inet"
)

// mostTried bounds a trial's probes, and so its length, in a large cluster.
const mostTried = 250

// lostPeers blames the change only for a peer that is alive, and was not failing before. With
// no record of that, it takes most of them.
func lostPeers(ctx context.Context, n *plan.Network, before record) error {
	tried := sample(n, before.Failing)
	verdicts, err := probe.Sweep(ctx, n.PodCIDRs, tried)
	if err != nil {
		return nil //nolint:nilerr // PeerProbes tells of a daemon that cannot probe, and that is no reason to hold it.
	}
	var alive, lost int
	var first string
	for _, peer := range tried {
		answers, why := judge(n, peer, verdicts, before.Settings != "")
		if answers {
			alive++
		}
		if why != "" {
			lost, first = lost+1, cmp.Or(first, "node "+peer.Node.Name+": "+why)
		}
	}
	if lost == 0 || before.Settings == "" && 2*lost <= alive {
		return nil
	}
	return fmt.Errorf("this node cannot reach the pods of %d of the %d peers that answer; %s", lost, alive, first)
}

// sample spreads evenly over the peers. One that has no route is asked at its own address.
func sample(n *plan.Network, excused []string) (tried []plan.Peer) {
	for i := 0; i < len(n.Peers); i += 1 + len(n.Peers)/mostTried {
		peer := *n.Peers[i]
		addresses := peer.Node.Addresses()
		if _, failed := slices.BinarySearch(excused, peer.Node.Name); failed {
			continue
		}
		if peer.Problem != nil && len(addresses) > 0 {
			const small = 100
			peer.Node = &plan.Node{Name: peer.Node.Name}
			peer.Hops = []plan.Hop{{CIDR: inet.Single(addresses[0]), Path: plan.External, Endpoint: addresses[0], MTU: small}}
		}
		tried = append(tried, peer)
	}
	return tried
}

// judge counts the loss of large packets only if they are known to have passed.
func judge(n *plan.Network, peer plan.Peer, verdicts map[netip.Prefix]probe.Verdict, strict bool) (answers bool, why string) {
	for _, h := range peer.Hops {
		v := verdicts[h.CIDR]
		if !slices.Contains([]probe.State{probe.OK, probe.Deaf, probe.Blocked, probe.MTU}, v.State) {
			continue
		}
		if peer.Problem != nil {
			return true, peer.Problem.Error()
		}
		if answers = true; v.State == probe.Blocked || v.State == probe.MTU && strict {
			why, _ = probe.ExplainFault(n, h, v)
		}
	}
	return answers, why
}
