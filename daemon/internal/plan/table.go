package plan

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
)

// peerTable keeps all peers planned. A peer's plan depends on the viewpoint and
// on the Nodes that it collides with, so only those are judged again with it.
type peerTable struct {
	from   viewpoint
	nodes  []*Node
	proven map[netip.Prefix]bool
	// claims has what each Node claims, whether or not that stands.
	claims *claims

	// judged are the peers by name. final is the same, but with probed in place.
	judged, final, probed []*Peer
	count                 hopCount
	contesting            map[string]*Node
}

// hopCount counts the hops that have an effect on the node as a whole.
type hopCount struct {
	external, untunnelled, secondWireGuard, standIns, candidates int
}

func (c *hopCount) add(peer *Peer, by int) {
	count := func(total *int, applies bool) {
		if applies {
			*total += by
		}
	}
	for _, h := range peer.Hops {
		count(&c.external, h.Path == External)
		count(&c.untunnelled, h.Path.Untunnelled())
		count(&c.secondWireGuard, h.Tunnel == WireGuard6Name)
		count(&c.standIns, IsStandIn(h.Gateway))
		count(&c.candidates, h.candidate())
	}
}

func (t *peerTable) update(from viewpoint, nodes []*Node, proven map[netip.Prefix]bool) {
	if !reflect.DeepEqual(from, t.from) {
		*t = peerTable{from: from, claims: newClaims(), contesting: map[string]*Node{}}
	}
	drafts := t.redraft(nodes)
	if len(drafts) == 0 && maps.Equal(proven, t.proven) {
		return
	}
	t.from.judge(slices.DeleteFunc(slices.Collect(maps.Values(drafts)), func(p *Peer) bool { return p == nil }))
	t.replace(drafts)
	t.proven = proven
	t.final, t.probed = t.withProbes()
}

// redraft follows the Nodes. By name, it returns drafts of those that have changed
// and of all that collide with them, directly or not, and nil for those that have gone.
func (t *peerTable) redraft(nodes []*Node) map[string]*Peer {
	drafts := map[string]*Peer{}
	var unsearched []*Peer
	for was, is := range differences(t.nodes, nodes, nodeName, nil) {
		if was != nil && was.Name != t.from.name {
			old := t.from.draft(was)
			t.claims.remove(was, old.claims())
			drafts[was.Name], unsearched = nil, append(unsearched, old)
		}
		if is != nil && is.Name != t.from.name {
			draft := t.from.draft(is)
			t.claims.add(is, draft.claims())
			drafts[is.Name], unsearched = draft, append(unsearched, draft)
		}
	}
	t.nodes = nodes
	if len(t.judged) == 0 {
		return drafts // all are new
	}

	searched := map[claim]bool{}
	for i := 0; i < len(unsearched); i++ {
		for _, c := range unsearched[i].claims() {
			if searched[c] {
				continue
			}
			searched[c] = true
			for rival := range t.claims.colliding(c) {
				if drafts[rival.Name] == nil {
					drafts[rival.Name] = t.from.draft(rival)
					unsearched = append(unsearched, drafts[rival.Name])
				}
			}
		}
	}
	return drafts
}

// replace makes a new list, since earlier plans share the old one.
func (t *peerTable) replace(peers map[string]*Peer) {
	rest, merged := t.judged, make([]*Peer, 0, len(t.nodes))
	for _, name := range slices.Sorted(maps.Keys(peers)) {
		i, known := search(rest, name, peerName)
		merged, rest = append(merged, rest[:i]...), rest[i:]
		if known {
			t.count.add(rest[0], -1)
			delete(t.contesting, name)
			rest = rest[1:]
		}
		if peer := peers[name]; peer != nil {
			merged = append(merged, peer)
			t.count.add(peer, 1)
			if peer.contests {
				t.contesting[name] = peer.Node
			}
		}
	}
	t.judged = append(merged, rest...)
	if len(t.judged) == 0 {
		t.judged = nil // as in a table that never had a peer
	}
}

// betterClaim returns the Node with the best claim to our podCIDR, unless that is self.
func (t *peerTable) betterClaim(self *Node) *Node {
	best := slices.MinFunc(slices.AppendSeq([]*Node{self}, maps.Values(t.contesting)), seniority)
	if best == self {
		return nil
	}
	return best
}
