package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"k3snet.io/k3snet/pkg/config"
)

func (s *story) withBGP() *story {
	s.Config.BGP.ASN, s.Config.BGP.Peers = 1, []config.BGPPeer{{Address: netip.MustParseAddr("192.168.1.1"), ASN: 2}}
	s.Config.BGP.ServiceCIDRs = prefixes("172.16.0.0/16")
	return s
}

func (s *story) announces(want string) {
	s.Helper()
	s.Last = s.planner.Make(s.Facts)
	got := "no session"
	if s.Last.BGP != nil {
		got = fmt.Sprint(s.Last.BGP.Ranges)
	}
	if got != want {
		s.Fatalf("the routers get %s, want %s", got, want)
	}
}

func TestOnlyARangeThatIsHeldIsAnnounced(t *testing.T) {
	const held = "[10.42.5.0/24 fd00:42:5::/64 172.16.0.0/16]"
	s := newStory(t).withBGP()
	s.announces("no session")
	s.finish(Prepare)
	s.announces(held)
	s.serve().loseClaim()
	s.announces("[]")

	// An empty list would make the routers drop what they have kept for the restart.
	s = newStory(t).openedEarlier().withBGP()
	files := s.Files
	s.Synced, s.Ownership, s.Files = false, Ownership{}, nil
	s.announces("no session")
	s.Files = files
	s.announces(held)
	s.Synced, s.Ownership.Owner = true, Ours
	s.announces(held)
	s.serve().renumber()
	s.announces("[]")
	s.finish(Prepare)
	s.announces("[10.42.99.0/24 172.16.0.0/16]")
	s.Ownership.Owner = HandedBack
	s.announces("no session")
}

func TestEachNodeFindsItsRouters(t *testing.T) {
	addr := netip.MustParseAddr
	s := newStory(t).openedEarlier().withBGP()
	s.Host.Links[0].Addresses = prefixes("192.168.1.5/24", "2001:db8::5/64")
	s.Host.Defaults = []HostRoute{
		{Dst: prefixes("::/0")[0], Gateway: addr("fe80::1"), Link: 2}, {Dst: prefixes("0.0.0.0/0")[0], Gateway: addr("192.168.1.1"), Link: 2},
	}
	s.Config.BGP.Peers = []config.BGPPeer{
		{Address: addr("0.0.0.0"), ASN: 2}, {Address: addr("::"), ASN: 3},
		{Address: addr("192.168.1.2"), ASN: 4, Nodes: prefixes("192.168.1.0/24")[0]}, {Address: addr("192.168.2.2"), ASN: 5, Nodes: prefixes("192.168.2.0/24")[0]},
	}
	first := Make(s.Facts)
	b := first.BGP
	if got := fmt.Sprint(b.Routers, b.Problem); got != "[{192.168.1.1 gateway=2} {fe80::1%eth0 gateway6=3} {192.168.1.2 192.168.1.2=4@192.168.1.0/24}] <nil>" {
		t.Errorf("the routers are %s", got)
	}
	if got := fmt.Sprint(b.NextHops(addr("fe80::5%eth0"))); got != "[192.168.1.5 2001:db8::5]" {
		t.Errorf("from a link-local address the next hops are %s", got)
	}
	s.Host = &Host{Links: s.Host.Links}
	if b := Make(s.Facts).BGP; len(b.Routers) != 1 || b.Problem == nil {
		t.Errorf("with no default route: %v, %v", b.Routers, b.Problem)
	}
	if s.Last = first; !slices.Equal(Make(s.Facts).BGP.Routers, b.Routers) {
		t.Error("a default route that goes takes its sessions along")
	}
}
