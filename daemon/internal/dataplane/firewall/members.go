package firewall

import (
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/inet"
)

// members counts, for each member of each set, the nodes that want it there.
type members map[setID]map[netip.Prefix]int32

// setChange is what a set gains and loses.
type setChange struct {
	added, removed []netip.Prefix
}

// follow goes from one network to the next, at the cost of the peers that differ.
func (m members) follow(last, n *plan.Network) map[setID]setChange {
	gains := map[ruleset.Member]int32{}
	count := func(members []ruleset.Member, by int32) {
		for _, member := range members {
			gains[member] += by
		}
	}
	if last != nil {
		count(last.Rules.Members, -1)
	}
	count(n.Rules.Members, 1)
	for was, is := range plan.Changes(last, n) {
		count(n.Rules.MembersOf(was.Ranges, was.Addresses), -1)
		count(n.Rules.MembersOf(is.Ranges, is.Addresses), 1)
	}

	changes := map[setID]setChange{}
	for member, gain := range gains {
		if gain == 0 {
			continue
		}
		id, p := setID{member.Set, inet.FamilyOf(member.Prefix.Addr())}, member.Prefix
		if m[id] == nil {
			m[id] = map[netip.Prefix]int32{}
		}
		m[id][p] += gain
		change := changes[id]
		switch m[id][p] {
		case 0:
			delete(m[id], p)
			change.removed = append(change.removed, p)
		case gain:
			change.added = append(change.added, p)
		default:
			continue
		}
		changes[id] = change
	}
	return changes
}

func (m members) sorted(id setID) []netip.Prefix {
	return slices.SortedFunc(maps.Keys(m[id]), netip.Prefix.Compare)
}
