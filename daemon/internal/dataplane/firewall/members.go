package firewall

import (
	"hash/maphash"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
)

// members counts, for each member of each set, the nodes that want it there. It goes
// by their hashes, which take a quarter of the memory, with a seed that nobody else knows.
type members map[uint64]int32

var memberSeed = maphash.MakeSeed()

// setChange is what a set gains and loses.
type setChange struct {
	added, removed []netip.Prefix
}

func setOf(m ruleset.Member) setID { return setID{m.Set, inet.FamilyOf(m.Prefix.Addr())} }

// follow goes from one network to the next, at the cost of the peers that differ.
func (m members) follow(last, n *plan.Network) map[setID]setChange {
	changes := map[setID]setChange{}
	var leaving []ruleset.Member
	add := func(members []ruleset.Member) {
		for _, member := range members {
			key, change := maphash.Comparable(memberSeed, member), changes[setOf(member)]
			if m[key]++; m[key] == 1 {
				change.added = append(change.added, member.Prefix)
				changes[setOf(member)] = change
			}
		}
	}
	if last != nil {
		leaving = slices.Clone(last.Rules.Members)
	}
	add(n.Rules.Members)
	for was, is := range plan.Changes(last, n) {
		add(n.Rules.MembersOf(is.Ranges, is.Addresses))
		leaving = append(leaving, n.Rules.MembersOf(was.Ranges, was.Addresses)...)
	}
	// These come last, so that a member that passes to another node never leaves its set.
	for _, member := range leaving {
		key, change := maphash.Comparable(memberSeed, member), changes[setOf(member)]
		if m[key]--; m[key] == 0 {
			delete(m, key)
			change.removed = append(change.removed, member.Prefix)
			changes[setOf(member)] = change
		}
	}
	return changes
}

// allMembers returns each set's, in order.
func allMembers(n *plan.Network) map[setID][]netip.Prefix {
	sets := map[setID][]netip.Prefix{}
	for id, c := range (members{}).follow(nil, n) {
		slices.SortFunc(c.added, netip.Prefix.Compare)
		sets[id] = c.added
	}
	return sets
}
