// Package plan works out all that the node should be, from the facts. It
// touches nothing, and nothing that it returns is ever changed.
package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"k3snet.io/k3snet/pkg/config"
)

// Plan is the wanted state of the node.
type Plan struct {
	// Name is empty until it is known. Self is nil while no Node has it.
	Name string
	Self *Node
	// First is Self as this daemon found it, with what an earlier one had published.
	First *Node
	// Network is what the parts write. It is nil unless the node is ours. While no
	// new one can be made the last one stands, and so repair goes on.
	Network *Network
	// Proposed is the network as it would be if the node were ours.
	Proposed *Network
	Gate     Gate
	// BGP is nil while there must be no session.
	BGP *BGP

	// Withheld says why the node's podCIDR is in doubt.
	Withheld error
	// Unplanned says why the host allows no network.
	Unplanned error
	// Fatal is set if the configuration has never fitted the node.
	Fatal error

	// KeyFile is where the node's WireGuard key belongs, once it needs one.
	KeyFile string
	// CutOff is set while the Nodes have never been listed, and cannot be. Then
	// only ClusterCIDRs may stay unreachable: an earlier, wider one may be what
	// hides the API server.
	CutOff       bool
	ClusterCIDRs []netip.Prefix

	// Files, Ownership and Progress repeat the facts.
	Files     Files
	Ownership Ownership
	Progress  Progress

	// podCIDRs are the node's own, also while there is no network for them.
	podCIDRs []netip.Prefix
	// terms counts the terms that have begun.
	terms int
}

// Make returns the plan.
func Make(f Facts) *Plan { return new(Planner).Make(f) }

// Planner makes the same plans as Make, but keeps its work, so that a change to
// one Node costs only that peer and those that it collides with.
type Planner struct {
	uplinks uplinkCache
	census  census
	peers   peerTable
}

// Make returns the plan. Where it equals f.Last, or its network that of f.Last,
// it has the same pointer.
func (pl *Planner) Make(f Facts) *Plan {
	if f.Last == nil {
		f.Last = &Plan{}
	}
	p := &Plan{
		Name: f.Name, Self: FindNode(f.Nodes, f.Name), Ownership: f.Ownership, Progress: f.Progress, terms: f.Last.terms,
		CutOff: !f.Synced && f.ListFailed, ClusterCIDRs: f.Config.ClusterCIDRs,
	}
	p.First = cmp.Or(f.Last.First, p.Self)
	if f.Files != nil {
		p.Files = *f.Files
	}
	if f.Synced && f.Host != nil && f.Ownership.Owner != HandedBack {
		pl.propose(f, p)
	}
	if f.Ownership.Owner == Ours {
		settle(f, p)
	}
	p.Gate = decide(f, p)
	if p.BGP = planBGP(f, p); reflect.DeepEqual(p.BGP, f.Last.BGP) {
		p.BGP = f.Last.BGP
	}
	if p.equal(f.Last) {
		return f.Last
	}
	return p
}

func (p *Plan) equal(q *Plan) bool {
	a, b := *p, *q
	a.Network, a.Proposed, b.Network, b.Proposed = nil, nil, nil, nil
	return p.Network == q.Network && p.Proposed.equal(q.Proposed) && reflect.DeepEqual(a, b)
}

// propose sets p.Proposed, or else says why not.
func (pl *Planner) propose(f Facts, p *Plan) {
	last := f.Last.Network
	self := p.Self
	p.podCIDRs, p.Withheld = ownRanges(f, self)
	switch {
	case p.Withheld == nil:
	case last != nil:
		// The running pods keep their network, and go on following the peers.
		self, p.podCIDRs = last.Self, last.PodCIDRs
	case errors.Is(p.Withheld, ErrMisconfigured) && f.Ownership.Unreleased:
		p.Fatal = p.Withheld
		return
	default:
		return
	}

	var from viewpoint
	from, p.Unplanned = pl.viewpoint(f, self, p.podCIDRs)
	// Claims are judged even with no uplink: a lost one must stop new pods.
	pl.peers.update(from, f.Nodes, f.Proven)
	if rival := pl.peers.betterClaim(self); rival != nil && p.Withheld == nil {
		p.Withheld = fmt.Errorf("node %s had podCIDRs %v first, which overlap this node's %v", rival.Name, inUse(f.Config, rival.Ranges()), p.podCIDRs)
	}
	if p.Unplanned == nil {
		p.Proposed = makeNetwork(f, self, &pl.peers)
		p.Proposed.Isolation = pl.census.isolation(from.uplink)
	}
}

// settle chooses the network of a node that is ours.
func settle(f Facts, p *Plan) {
	last := f.Last.Network
	if errors.Is(p.Unplanned, ErrMisconfigured) {
		p.Withheld, p.Unplanned = p.Unplanned, nil
		if last == nil {
			p.Fatal = p.Withheld
		}
	}
	if f.Config.Backend == config.BackendWireGuard && (p.Proposed != nil || last != nil) {
		p.KeyFile = f.Config.WireGuard.KeyFile
	}
	p.Network = last
	lacksKey := p.KeyFile != "" && f.WireGuardKey.Public == ""
	if p.Proposed == nil || lacksKey {
		return
	}
	if last == nil || !slices.Equal(last.PodCIDRs, p.podCIDRs) {
		p.terms++
	}
	p.Proposed.Term = p.terms
	if p.Proposed.equal(last) {
		p.Proposed = last
	}
	p.Network = p.Proposed
}
