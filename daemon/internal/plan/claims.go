package plan

import (
	"cmp"
	"hash/maphash"
	"iter"
	"net/netip"
	"slices"

	"github.com/google/btree"

	"k3snet.io/k3snet/internal/inet"
)

// claim is something of which a Node needs the sole use: a podCIDR, an address
// that no podCIDR may cover, or an identity.
type claim struct {
	identity uint64
	prefix   netip.Prefix
}

// identity is what tells peers apart on the way to them.
type identity struct {
	tunnel   string
	mac      inet.MAC
	key      string
	endpoint netip.Addr
}

var identitySeed = maphash.MakeSeed()

// claim keeps only a hash. Two identities with the same one merely have their
// Nodes judged together.
func (id identity) claim() claim { return claim{identity: maphash.Comparable(identitySeed, id) | 1} }

// onTunnel returns the hop's identity on its tunnel, if it has one.
func (h Hop) onTunnel() (identity, bool) {
	return identity{tunnel: h.Tunnel, mac: h.MAC, key: h.Key}, h.Tunnel != ""
}

// onUnderlay returns the hop's identity on the underlay. WireGuard needs none,
// as it tells nodes behind one address apart.
func (h Hop) onUnderlay() (identity, bool) {
	return identity{endpoint: h.Endpoint}, h.Path != WireGuard && h.Endpoint.IsValid()
}

func spaceClaims(ranges []netip.Prefix, addrs []netip.Addr) []claim {
	all := make([]claim, 0, 2*len(ranges)+2*len(addrs))
	for _, r := range ranges {
		all = append(all, claim{prefix: r})
	}
	for _, a := range addrs {
		all = append(all, claim{prefix: inet.Single(a)})
	}
	return all
}

func (p *Peer) claims() []claim {
	all := spaceClaims(p.Ranges, p.Addresses)
	for _, h := range p.Hops {
		if id, ok := h.onTunnel(); ok {
			all = append(all, id.claim())
		}
		if id, ok := h.onUnderlay(); ok {
			all = append(all, id.claim())
		}
	}
	return all
}

// claims finds the Nodes that a claim collides with.
type claims struct {
	tree *btree.BTreeG[claimant]
	// lengths are those of the podCIDRs. A cluster has few.
	lengths [2][]int
}

type claimant struct {
	claim
	node *Node
}

// before puts a prefix ahead of all that it holds, and a claimant with no Node
// ahead of all with the same claim.
func (a claimant) before(b claimant) bool {
	if a.identity != b.identity {
		return a.identity < b.identity
	}
	if c := cmp.Or(a.prefix.Addr().Compare(b.prefix.Addr()), a.prefix.Bits()-b.prefix.Bits()); c != 0 {
		return c < 0
	}
	return b.node != nil && (a.node == nil || a.node.Name < b.node.Name)
}

func newClaims() *claims { return &claims{tree: btree.NewG(16, claimant.before)} }

func (c claim) isRange() bool { return c.identity == 0 && !c.prefix.IsSingleIP() }

func (cs *claims) add(n *Node, all []claim) {
	for _, c := range all {
		cs.tree.ReplaceOrInsert(claimant{c, n})
		if f := inet.FamilyOf(c.prefix.Addr()); c.isRange() && !slices.Contains(cs.lengths[f], c.prefix.Bits()) {
			cs.lengths[f] = append(cs.lengths[f], c.prefix.Bits())
		}
	}
}

func (cs *claims) remove(n *Node, all []claim) {
	for _, c := range all {
		cs.tree.Delete(claimant{c, n})
	}
}

// colliding yields the Nodes with the same identity, or whose podCIDR holds c, or
// whose podCIDR or address lies in it. Nodes may share an address, as behind a NAT.
func (cs *claims) colliding(c claim) iter.Seq[*Node] {
	return func(yield func(*Node) bool) {
		more := true
		scan := func(from claim, matches func(claim) bool) {
			cs.tree.AscendGreaterOrEqual(claimant{claim: from}, func(other claimant) bool {
				if !more || !matches(other.claim) {
					return false
				}
				more = yield(other.node)
				return more
			})
		}
		same := func(want claim) { scan(want, func(other claim) bool { return other == want }) }
		if c.identity != 0 {
			same(c)
			return
		}
		for _, bits := range cs.lengths[inet.FamilyOf(c.prefix.Addr())] {
			if bits < c.prefix.Bits() {
				same(claim{prefix: netip.PrefixFrom(c.prefix.Addr(), bits).Masked()})
			}
		}
		if c.isRange() {
			scan(c, func(other claim) bool { return c.prefix.Contains(other.prefix.Addr()) })
		}
	}
}
