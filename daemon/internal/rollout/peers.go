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

// lostPeers blames the change only for a peer that is alive, and was not failing before. With no
// record of that, or one from before a reboot, it takes most of them.
func lostPeers(ctx context.Context, n *plan.Network, before record, rebooted bool) error {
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
	if alive == 0 && before.Reached {
		return hiddenPeers(ctx, n, tried)
	}
	unsure := before.Settings == "" || rebooted
	if lost == 0 || unsure && 2*lost <= alive {
		return nil
	}
	return fmt.Errorf("this node cannot reach the pods of %d of the %d peers that answer; %s", lost, alive, first)
}

// sample spreads evenly over the peers. One that has no route is asked at its own address.
func sample(n *plan.Network, excused []string) (tried []plan.Peer) {
	for i := 0; i < len(n.Peers); i += 1 + len(n.Peers)/mostTried {
		peer := *n.Peers[i]
		addresses := peer.Node.Addresses()
		_, failed := slices.BinarySearch(excused, peer.Node.Name)
		// At the address of a Node that a renamed host has left behind, that host would answer.
		stale := peer.Problem != nil && peer.Duplicate != ""
		if failed || stale {
			continue
		}
		if peer.Problem != nil && len(addresses) > 0 {
			peer = askedAt(peer, addresses[:1])
		}
		tried = append(tried, peer)
	}
	return tried
}

// askedAt has a sweep probe the node's own addresses in place of its pods.
func askedAt(peer plan.Peer, addresses []netip.Addr) plan.Peer {
	const small = 100
	peer.Node, peer.Hops = &plan.Node{Name: peer.Node.Name}, nil
	for _, a := range addresses {
		peer.Hops = append(peer.Hops, plan.Hop{CIDR: inet.Single(a), Path: plan.External, Endpoint: a, MTU: small})
	}
	return peer
}

// hiddenPeers is for when all peers look dead, or seem to run no daemon. They do so too
// if the change has this node read the wrong annotations, or choose the wrong addresses.
func hiddenPeers(ctx context.Context, n *plan.Network, tried []plan.Peer) error {
	var asked []plan.Peer
	for _, peer := range tried {
		asked = append(asked, askedAt(peer, n.Peer(peer.Node.Name).Node.Addresses()))
	}
	verdicts, _ := probe.Sweep(ctx, n.PodCIDRs, asked) // the first sweep has worked
	for _, peer := range asked {
		for _, h := range peer.Hops {
			if verdicts[h.CIDR].Carries() {
				why := cmp.Or(n.Peer(peer.Node.Name).Remark(), "not where this node now looks for it")
				return fmt.Errorf("this node reaches the pods of no peer; node %s answers at %s, but: %s", peer.Node.Name, h.Endpoint, why)
			}
		}
	}
	return nil
}

// judge counts the loss of large packets only if they are known to have passed.
func judge(n *plan.Network, peer plan.Peer, verdicts map[netip.Prefix]probe.Verdict, strict bool) (answers bool, why string) {
	for _, h := range peer.Hops {
		v := verdicts[h.CIDR]
		if !v.Carries() && v.State != probe.Blocked {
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
