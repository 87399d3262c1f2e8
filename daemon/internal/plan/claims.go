package plan

import (
	"hash/maphash"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
)

// claims knows what each Node needs the sole use of, whether or not it gets it,
// and so which Nodes collide.
type claims struct {
	// sorted has the podCIDRs, and the addresses that no podCIDR may cover.
	sorted []claim
	// lengths are those of the podCIDRs, in order. A cluster has few.
	lengths    [2][]int
	identities map[identity][]*Node
}

type claim struct {
	prefix netip.Prefix
	node   *Node
}

// identity tells peers apart on the way to them. It is a hash that nobody can aim
// at, since the seed is the process's own.
type identity uint64

var identitySeed = maphash.MakeSeed()

// onTunnel returns the hop's identity on its tunnel, or zero.
func (h Hop) onTunnel() identity {
	if h.Tunnel == "" {
		return 0
	}
	return identity(maphash.Comparable(identitySeed, [3]string{h.Tunnel, string(h.MAC[:]), h.Key}))
}

// onUnderlay returns the hop's identity on the underlay, or zero. WireGuard needs
// none, as it tells nodes behind one address apart.
func (h Hop) onUnderlay() identity {
	if h.Path == WireGuard || !h.Endpoint.IsValid() {
		return 0
	}
	return identity(maphash.Comparable(identitySeed, h.Endpoint))
}

func (p *Peer) identities(yield func(identity) bool) {
	for _, h := range p.Hops {
		for _, id := range [...]identity{h.onTunnel(), h.onUnderlay()} {
			if id != 0 && !yield(id) {
				return
			}
		}
	}
	for _, h := range p.Trials {
		if !yield(h.onTunnel()) {
			return
		}
	}
}

func (p *Peer) prefixes(yield func(netip.Prefix) bool) {
	for _, r := range p.Ranges {
		if !yield(r) {
			return
		}
	}
	for _, a := range p.Addresses {
		if !yield(inet.Single(a)) {
			return
		}
	}
}

// compare puts a prefix just ahead of all that it holds.
func (c claim) compare(p netip.Prefix) int {
	if order := c.prefix.Addr().Compare(p.Addr()); order != 0 {
		return order
	}
	return c.prefix.Bits() - p.Bits()
}

func inOrder(a, b claim) int {
	if order := a.compare(b.prefix); order != 0 {
		return order
	}
	return strings.Compare(a.node.Name, b.node.Name)
}

func sortedClaims(drafts []*Peer) []claim {
	all := make([]claim, 0, 2*len(drafts))
	for _, draft := range drafts {
		for p := range draft.prefixes {
			all = append(all, claim{p, draft.Node})
		}
	}
	slices.SortFunc(all, inOrder)
	return all
}

// remove takes out the claims of drafts that were added. It moves each other
// claim at most once, however many go.
func (cs *claims) remove(drafts []*Peer) {
	all, kept, read := cs.sorted, 0, 0
	for _, c := range sortedClaims(drafts) {
		at, _ := slices.BinarySearchFunc(all[read:], c, inOrder)
		kept += copy(all[kept:], all[read:read+at])
		read += at + 1
	}
	cs.sorted = slices.Delete(all, kept, read)
	for _, draft := range drafts {
		for id := range draft.identities {
			cs.identities[id] = slices.DeleteFunc(cs.identities[id], func(n *Node) bool { return n == draft.Node })
			if len(cs.identities[id]) == 0 {
				delete(cs.identities, id)
			}
		}
	}
}

// add merges from the back, and so too moves each other claim at most once.
func (cs *claims) add(drafts []*Peer) {
	come, end := sortedClaims(drafts), len(cs.sorted)
	cs.sorted = append(cs.sorted, come...)
	for i, c := range slices.Backward(come) {
		at, _ := slices.BinarySearchFunc(cs.sorted[:end], c, inOrder)
		copy(cs.sorted[at+i+1:], cs.sorted[at:end])
		cs.sorted[at+i], end = c, at
		if lengths := &cs.lengths[inet.FamilyOf(c.prefix.Addr())]; !c.prefix.IsSingleIP() && !slices.Contains(*lengths, c.prefix.Bits()) {
			*lengths = append(*lengths, c.prefix.Bits())
			slices.Sort(*lengths)
		}
	}
	if cs.identities == nil {
		cs.identities = make(map[identity][]*Node, 2*len(drafts))
	}
	for _, draft := range drafts {
		for id := range draft.identities {
			cs.identities[id] = append(cs.identities[id], draft.Node)
		}
	}
}

// overlapping yields the podCIDRs that hold p and, if p is one itself, the claims
// that lie in it. Nodes may share an address, as behind a NAT.
func (cs *claims) overlapping(p netip.Prefix) iter.Seq[claim] {
	return func(yield func(claim) bool) {
		for _, bits := range cs.lengths[inet.FamilyOf(p.Addr())] {
			if bits >= p.Bits() {
				break
			}
			around := netip.PrefixFrom(p.Addr(), bits).Masked()
			for rest := cs.from(around); len(rest) > 0 && rest[0].prefix == around; rest = rest[1:] {
				if !yield(rest[0]) {
					return
				}
			}
		}
		if p.IsSingleIP() {
			return
		}
		for _, c := range cs.from(p) {
			if !p.Contains(c.prefix.Addr()) || !yield(c) {
				return
			}
		}
	}
}

func (cs *claims) from(p netip.Prefix) []claim {
	at, _ := slices.BinarySearchFunc(cs.sorted, p, claim.compare)
	return cs.sorted[at:]
}
