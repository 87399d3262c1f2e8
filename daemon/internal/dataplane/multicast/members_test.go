package multicast

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// joins returns a port's memberships in that many groups, of the longest spelling.
func joins(port, count int) (members []rtnl.Membership) {
	group := netip.MustParseAddr("ff15:1111:1111:1111:1111:1111:1111:1111").As16()
	for i := range count {
		group[13], group[15] = byte(port), byte(i)
		members = append(members, rtnl.Membership{Port: port, Group: netip.AddrFrom16(group)})
	}
	return members
}

func TestWhatIsPublished(t *testing.T) {
	m, now := &Members{leaves: map[netip.Addr]time.Time{}}, time.Now()
	expect := func(what string, count int, limited bool, members ...[]rtnl.Membership) {
		t.Helper()
		if err := m.choose(slices.Concat(members...), now); len(m.leaves) != count || (err != nil) != limited {
			t.Fatalf("%s: %d groups, %v", what, len(m.leaves), err)
		}
	}
	var ownLink []rtnl.Membership
	for _, text := range []string{"224.0.0.251", "ff02::1:ff00:2", "ff02::6a", "ff01::9"} {
		ownLink = append(ownLink, rtnl.Membership{Port: 1, Group: netip.MustParseAddr(text)})
	}
	expect("the link's own groups", 0, false, ownLink)
	expect("a greedy pod", perPod, true, joins(1, 200))
	expect("and a modest one", perPod+2, true, joins(1, 200), joins(2, 2))
	expect("many pods", plan.MaxGroups, true, joins(3, 200), joins(4, 200), joins(1, 200), joins(2, 2))
	if _, kept := m.leaves[joins(2, 2)[1].Group]; !kept {
		t.Error("a group that was published has lost its place")
	}
	var groups []netip.Addr
	for group := range m.leaves {
		groups = append(groups, group)
	}
	if size := len(cluster.FormatGroups(groups)); size > 4096 {
		t.Errorf("the annotation has %d bytes, which peers cut off", size)
	}
	expect("those that have just left", plan.MaxGroups, false, joins(2, 2))
	expect("a newcomer takes their place", plan.MaxGroups, false, joins(2, 3))
	expect("and leaves", plan.MaxGroups, false, joins(2, 2))
	now = now.Add(linger)
	expect("later", 2, false, joins(2, 2))
}
