package plan

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// peerTable keeps all peers planned. A peer's plan depends on the viewpoint and
// on the Nodes that it collides with, so only those are judged again with it.
type peerTable struct {
	from   viewpoint
	nodes  []*Node
	proven map[netip.Prefix]bool
	// claims has what each Node claims, whether or not that stands.
	claims claims

	// judged are the peers by name. final is the same, but with probed in place.
	judged, final, probed []*Peer
	count                 hopCount
	contesting            map[string]*Node
}

// hopCount counts the hops that have an effect on the node as a whole.
type hopCount struct {
	external, untunnelled, secondWireGuard, standIns, candidates int
	// amongPods are those whose endpoint lies in a cluster CIDR, by its family.
	amongPods [2]int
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
		count(&c.amongPods[inet.FamilyOf(h.Endpoint)], h.amongPods)
	}
}

func (t *peerTable) update(from viewpoint, nodes []*Node, proven map[netip.Prefix]bool) {
	if !reflect.DeepEqual(from, t.from) {
		// Those whose way has moved leave under the old viewpoint, and join under the new.
		if staying, ok := t.unmoved(from); ok {
			t.update(t.from, staying, t.proven)
		} else {
			*t = peerTable{contesting: map[string]*Node{}}
		}
		t.from = from
	}
	gone, drafts := t.redraft(nodes)
	if len(gone)+len(drafts) == 0 && maps.Equal(proven, t.proven) {
		return
	}
	t.from.judge(slices.Clone(drafts), &t.claims)
	t.replace(gone, drafts)
	t.proven = proven
	t.final, t.probed = t.withProbes()
}

// redraft follows the Nodes. It returns the drafts of those that have changed or
// left as they were, and in the order of names the drafts of all to be judged anew.
func (t *peerTable) redraft(nodes []*Node) (gone, drafts []*Peer) {
	for was, is := range differences(t.nodes, nodes, nodeName, nil) {
		if was != nil && was.Name != t.from.name {
			gone = append(gone, t.from.draft(was))
		}
		if is != nil && is.Name != t.from.name {
			drafts = append(drafts, t.from.draft(is))
		}
	}
	t.nodes = nodes
	t.claims.remove(gone)
	t.claims.add(drafts)
	if len(gone) < len(t.judged) {
		drafts = append(drafts, t.rivals(gone, drafts)...)
		slices.SortFunc(drafts, byName)
	}
	return gone, drafts
}

// rivals returns drafts of the other Nodes that collide with these, directly or not.
func (t *peerTable) rivals(gone, drafts []*Peer) []*Peer {
	all := slices.Concat(gone, drafts)
	// Each Node, prefix and identity is visited once.
	seen := map[any]bool{}
	first := func(key any) bool {
		known := seen[key]
		seen[key] = true
		return !known
	}
	involve := func(n *Node) {
		if first(n) {
			all = append(all, t.from.draft(n))
		}
	}
	for _, draft := range drafts {
		first(draft.Node)
	}
	for i := 0; i < len(all); i++ {
		for p := range all[i].prefixes {
			if first(p) {
				for c := range t.claims.overlapping(p) {
					involve(c.node)
				}
			}
		}
		for id := range all[i].identities {
			if first(id) {
				for _, n := range t.claims.identities[id] {
					involve(n)
				}
			}
		}
	}
	return all[len(gone)+len(drafts):]
}

// replace makes a new list, since earlier plans share the old one.
func (t *peerTable) replace(gone, judged []*Peer) {
	rest, merged := t.judged, make([]*Peer, 0, len(t.nodes))
	for was, is := range differences(gone, judged, peerName, nil) {
		name := peerName(cmp.Or(was, is))
		i, known := search(rest, name, peerName)
		merged, rest = append(merged, rest[:i]...), rest[i:]
		if known {
			t.count.add(rest[0], -1)
			delete(t.contesting, name)
			rest = rest[1:]
		}
		if is != nil {
			merged = append(merged, is)
			t.count.add(is, 1)
			if is.contests {
				t.contesting[name] = is.Node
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
