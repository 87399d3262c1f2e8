package rtnl

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
	must   = kerneltest.Must
	sh     = kerneltest.Sh
)

// isolated returns a socket in a new namespace, whose eth0 is up with two addresses.
func isolated(t testing.TB) (c *Conn, eth0 Link) {
	t.Helper()
	kerneltest.Isolate(t)
	sh(t, `ip link add eth0 type veth peer name far; ip link set eth0 addrgenmode none
		ip link set eth0 up; ip link set far up; ip link set lo up
		ip address add 192.0.2.1/24 dev eth0; ip address add fd00::1/64 dev eth0 nodad`)
	c, err := Dial()
	must(t, err)
	t.Cleanup(c.Close)
	return c, link(t, c, "eth0")
}

func link(t testing.TB, c *Conn, name string) Link {
	t.Helper()
	l, err := c.LinkByName(name)
	must(t, err)
	return l
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q lacks %q", got, part)
		}
	}
}

func wantSet[E comparable](t *testing.T, got []E, err error, want ...E) {
	t.Helper()
	if err != nil || len(got) != len(want) || slices.ContainsFunc(want, func(e E) bool { return !slices.Contains(got, e) }) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}

func ours(r Route) bool { return r.Protocol == 107 }

// manyRoutes returns routes to distinct ranges.
func manyRoutes(n, link int) (routes []Route) {
	for i := range n {
		dst := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 0}), 24)
		routes = append(routes, Route{Dst: dst, Gateway: addr("192.0.2.2"), Link: link, Type: unix.RTN_UNICAST, Protocol: 107})
	}
	return routes
}

func TestVXLAN(t *testing.T) {
	c, eth0 := isolated(t)
	mac := inet.MAC{2, 0, 0, 0, 0, 1}
	for name, x := range map[string]VXLAN{
		"four": {VNI: 7, Port: 8472, Local: addr("192.0.2.1"), GBP: true},
		"six":  {VNI: 8, Port: 4789, Local: addr("fd00::1"), Parent: eth0.Index, Learning: true},
	} {
		must(t, c.CreateVXLAN(name, x, MTU(1400), MAC(mac)))
		if l := link(t, c, name); l.VXLAN != x || l.MTU != 1400 || l.MAC != mac || !l.Ethernet || l.Up {
			t.Errorf("%s is %+v", name, l)
		}
		if err := c.CreateVXLAN("twin", x); !errors.Is(err, unix.EEXIST) {
			t.Errorf("a second device with the VNI gave %v", err)
		}
	}
	wantText(t, sh(t, "ip -d link show four"), "vxlan id 7 local 192.0.2.1", "dstport 8472", "nolearning", "gbp")
	found, err := c.Links("vxlan")
	wantSet(t, found, err, link(t, c, "four"), link(t, c, "six"))
	found, err = c.Links("unheard-of")
	wantSet(t, found, err)
	if err := c.CreateLink("x", "unheard-of"); !errors.Is(err, unix.EOPNOTSUPP) {
		t.Errorf("an unknown kind gave %v", err)
	}
}

func TestSetLink(t *testing.T) {
	c, eth0 := isolated(t)
	sh(t, "ip link add old type bridge stp_state 1")
	br := link(t, c, "old")
	must(t, c.SetLink(br, FilteredBridge(), Name("cni0"), Up(true), Promiscuous(true)))
	must(t, c.SetLink(eth0, Master(br.Index), Alias("text"), MTU(1300), MaxSizes(Sizes{GSO: 30000, GRO: 40000})))
	must(t, c.SetLink(eth0, Hairpin(true)))
	wantText(t, sh(t, "ip -d link show eth0"), "mtu 1300", "master cni0", "hairpin on", "gso_max_size 30000", "alias text")
	now, err := c.LinkByIndex(br.Index)
	if err != nil || !br.Bridge.STP || now.Bridge != (Bridge{}) || now.Name != "cni0" || !now.Up || !now.Promiscuous {
		t.Errorf("the bridge is %+v, %v", now, err)
	}
	if l := link(t, c, "eth0"); l.Master != br.Index || !l.Port.Hairpin || l.Alias != "text" || l.Sizes.GSO != 30000 {
		t.Errorf("the port is %+v", l)
	}
	must(t, c.SetLink(eth0, Master(0), Alias(""), Up(false)))
	if l := link(t, c, "eth0"); l.Master != 0 || l.Alias != "" || l.Up || l.Peer != link(t, c, "far").Index {
		t.Errorf("the veth is %+v", l)
	}
}

func TestDeleteLink(t *testing.T) {
	c, eth0 := isolated(t)
	for range 2 {
		done, err := c.DeleteLinkDetached(eth0, -1)
		_, lookup := c.LinkByIndex(eth0.Index)
		done()
		if err != nil || !IsGone(lookup) || c.MayExist("eth0") {
			t.Errorf("deleting gave %v, and a lookup then %v", err, lookup)
		}
	}
	must(t, c.DeleteLink(eth0))
	done, err := c.DeleteLinkDetached(link(t, c, "lo"), -1)
	done()
	if !errors.Is(err, unix.EOPNOTSUPP) {
		t.Errorf("deleting lo gave %v", err)
	}
}

func TestAddresses(t *testing.T) {
	c, eth0 := isolated(t)
	sh(t, "ip address flush dev eth0; ip address add 10.0.0.1 peer 10.9.0.0/24 dev eth0")
	four := Address{Prefix: prefix("10.42.1.1/24"), Link: eth0.Index, Flags: unix.IFA_F_PERMANENT}
	six := Address{Prefix: prefix("fd42::1/64"), Link: eth0.Index, Flags: unix.IFA_F_PERMANENT | unix.IFA_F_NOPREFIXROUTE}
	must(t, errors.Join(c.AddAddress(four), c.AddAddress(four), c.AddAddress(six)))
	wantText(t, sh(t, "ip address show eth0"), "10.42.1.1/24 brd 10.42.1.255", "fd42::1/64 scope global nodad noprefixroute")

	six.Flags |= unix.IFA_F_NODAD
	pointed := Address{Prefix: prefix("10.0.0.1/32"), Peer: prefix("10.9.0.0/24"), Link: eth0.Index, Flags: unix.IFA_F_PERMANENT}
	found, err := c.Addresses(eth0.Index)
	wantSet(t, found, err, four, six, pointed)
	for _, a := range append(found, found...) {
		must(t, c.DeleteAddress(a))
	}
	all, err := c.Addresses(0)
	left := slices.ContainsFunc(all, func(a Address) bool { return a.Link == eth0.Index })
	if err != nil || all[0].Prefix != prefix("127.0.0.1/8") || left {
		t.Errorf("left: %v, %v", all, err)
	}
}

func TestRoutesReadBackAsWritten(t *testing.T) {
	c, eth0 := isolated(t)
	main := []Route{
		{Dst: prefix("10.1.0.0/24"), Gateway: addr("10.1.0.0"), OnLink: true, MTU: 1400, Metric: 5},
		{Dst: prefix("10.2.0.0/24"), Gateway: addr("fd00::2"), Source: addr("192.0.2.1")},
		{Dst: prefix("0.0.0.0/0")},
		{Dst: prefix("fd42::/64"), Gateway: addr("fd00::2"), MTU: 1400, Metric: 1024},
	}
	for i := range main {
		main[i].Link, main[i].Type, main[i].Protocol = eth0.Index, unix.RTN_UNICAST, 107
	}
	main = append(main, Route{Dst: prefix("fd43::/48"), Type: unix.RTN_UNREACHABLE, Metric: 9, Protocol: 107})
	all := append(slices.Clone(main), Route{Dst: prefix("10.1.0.0/24"), Table: 7000, Type: unix.RTN_BLACKHOLE, Protocol: 107})
	must(t, ReplaceAll(c, all))
	wantText(t, sh(t, "ip route show table all"),
		"10.1.0.0/24 via 10.1.0.0 dev eth0 proto 107 metric 5 onlink mtu 1400",
		"via inet6 fd00::2 dev eth0 proto 107 src 192.0.2.1", "table 7000")
	found, err := c.Routes(ours)
	wantSet(t, found, err, main...)
	found, err = c.AllRoutes(ours)
	wantSet(t, found, err, all...)
	if added, err := c.AddRoute(main[0]); added || err != nil {
		t.Errorf("adding it again gave %v, %v", added, err)
	}
	must(t, errors.Join(DeleteAll(c, all), DeleteAll(c, all)))
	found, err = c.AllRoutes(ours)
	wantSet(t, found, err)
}

func TestLookups(t *testing.T) {
	c, eth0 := isolated(t)
	sh(t, "ip route add 10.0.0.0/8 nexthop via 192.0.2.7 nexthop via 192.0.2.8")
	if r, err := c.PathTo(addr("10.1.1.1")); err != nil || r.Link != eth0.Index || r.Source != addr("192.0.2.1") {
		t.Errorf("the path is %+v, %v", r, err)
	}
	if r, err := c.RouteTo(addr("10.1.1.1")); err != nil || r.Dst != prefix("10.0.0.0/8") || r.Gateway != addr("192.0.2.7") {
		t.Errorf("the route is %+v, %v", r, err)
	}
	if _, err := c.PathTo(addr("fd99::1")); !errors.Is(err, unix.ENETUNREACH) {
		t.Errorf("no route gave %v", err)
	}
	broadcast := addr("192.0.2.255")
	before, _ := c.RouteTo(broadcast)
	must(t, errors.Join(c.DeleteBroadcastRoute(broadcast), c.DeleteBroadcastRoute(broadcast)))
	if after, _ := c.RouteTo(broadcast); before.Type != unix.RTN_BROADCAST || after.Type != unix.RTN_UNICAST {
		t.Errorf("its type went from %d to %d", before.Type, after.Type)
	}
}

func TestNeighbours(t *testing.T) {
	c, eth0 := isolated(t)
	sh(t, "ip link add vx up type vxlan id 1 dstport 8472")
	vx, mac := link(t, c, "vx").Index, inet.MAC{2, 0, 0, 0, 0, 9}
	four := Neighbour{Addr: addr("10.42.2.0"), Link: vx, MAC: mac, Permanent: true}
	six := Neighbour{Addr: addr("fd42:2::"), Link: vx, MAC: mac, Permanent: true}
	forward := Neighbour{Addr: addr("192.0.2.9"), Link: vx, MAC: mac, Permanent: true, FDB: true}
	must(t, errors.Join(ReplaceAll(c, []Neighbour{four, six, forward}), c.SeedNeighbour(eth0.Index, addr("192.0.2.5"), mac)))
	wantText(t, sh(t, "ip neigh; bridge fdb show dev vx"),
		"192.0.2.5 dev eth0 lladdr 02:00:00:00:00:09 STALE", "dst 192.0.2.9 self permanent")
	found, err := c.Neighbours(vx)
	wantSet(t, slices.DeleteFunc(found, func(n Neighbour) bool { return n.Addr.IsMulticast() }), err, four, six)
	found, err = c.FDB(vx)
	wantSet(t, found, err, forward)
	must(t, errors.Join(DeleteAll(c, found), DeleteAll(c, found)))
	found, err = c.FDB(vx)
	wantSet(t, found, err)
}

func TestRefusalsCostOnlyTheirEntries(t *testing.T) {
	c, eth0 := isolated(t)
	routes := manyRoutes(2000, eth0.Index)
	var good, bad []Route
	for i := range routes {
		// The first, a middle and the last of a batch, a whole batch, and the very last.
		if i == 0 || i == 30 || i == batchSize-1 || i/batchSize == 2 || i == len(routes)-1 {
			routes[i].Gateway = addr("198.51.100.1")
			bad = append(bad, routes[i])
		} else {
			good = append(good, routes[i])
		}
	}
	writes, dumps := Writes.Load(), Dumps.Load()
	refused, err := Replace(c, routes)
	wantSet(t, slices.Collect(maps.Keys(refused)), err, bad...)
	found, err := c.Routes(ours)
	wantSet(t, found, err, good...)
	_, _ = c.AllLinks()
	_, _ = c.Addresses(0)
	if w, d := Writes.Load()-writes, Dumps.Load()-dumps; w != 2000 || d != 1 {
		t.Errorf("it counted %d writes and %d dumps", w, d)
	}
	wantText(t, fmt.Sprint(ReplaceAll(c, routes[1:])), "the route to 10.0.30.0/24 via 198.51.100.1: ", "(Nexthop has invalid gateway)")
}

func TestOverrunFailsOneBatchAndNotTheSocket(t *testing.T) {
	c, eth0 := isolated(t)
	must(t, c.socket.SetReadBuffer(4<<10))
	const noSuchLink = 99
	if _, err := Replace(c, manyRoutes(batchSize, noSuchLink)); !errors.Is(err, unix.ENOBUFS) {
		t.Fatalf("got %v", err)
	}
	must(t, c.socket.SetReadDeadline(time.Now().Add(time.Minute)))
	must(t, ReplaceAll(c, manyRoutes(batchSize, eth0.Index)))
}

func TestLinkThatAppearsInADumpRestartsIt(t *testing.T) {
	c, _ := isolated(t)
	sh(t, "seq -f 'link add b%%g type bridge' 80 | ip -batch -")
	parsed := 0
	names, err := list(c, query{kind: unix.RTM_GETLINK, body: linkQuery(0, nil)}, func(body []byte) (string, bool) {
		parsed++
		if parsed == 1 {
			sh(t, "ip link add late type bridge")
		}
		l, ok := ParseLink(body)
		return l.Name, ok
	})
	if err != nil || !slices.Contains(names, "late") || parsed <= len(names) {
		t.Errorf("it parsed %d messages for %d links: %v", parsed, len(names), err)
	}
}

func BenchmarkReplace(b *testing.B) {
	c, eth0 := isolated(b)
	routes := manyRoutes(50_000, eth0.Index)
	b.ReportAllocs()
	for b.Loop() {
		must(b, ReplaceAll(c, routes))
	}
}

func TestRefusalHasTheKernelsExplanation(t *testing.T) {
	kerneltest.Isolate(t)
	c, err := Dial()
	must(t, err)
	defer c.Close()
	route := Route{Dst: prefix("10.1.0.0/16"), Gateway: addr("192.0.2.1"), Type: unix.RTN_UNICAST}
	_, alone := c.AddRoute(route)
	for _, err := range []error{alone, ReplaceAll(c, []Route{route})} {
		if !errors.Is(err, unix.ENETUNREACH) || !strings.Contains(err.Error(), "(Nexthop has invalid gateway)") {
			t.Errorf("got %v", err)
		}
	}
}

func TestListenerCanIgnoreOneSocketsWrites(t *testing.T) {
	kerneltest.Isolate(t)
	c, err := Dial()
	must(t, err)
	defer c.Close()
	l, err := kernel.Listen(unix.NETLINK_ROUTE, unix.RTNLGRP_IPV4_ROUTE)
	must(t, err)
	must(t, l.Ignore(c.Port(), unix.RTM_NEWROUTE, unix.RTM_NEWNEIGH))
	own := []Route{{Dst: prefix("10.1.0.0/16"), Type: unix.RTN_BLACKHOLE}}
	must(t, errors.Join(ReplaceAll(c, own), DeleteAll(c, own)))
	kerneltest.Sh(t, "ip route add blackhole 10.2.0.0/16")

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var heard []string
	must(t, l.Run(ctx, func(m kernel.Message) {
		r, _ := ParseRoute(m.Data)
		if heard = append(heard, fmt.Sprint(m.Header.Type == unix.RTM_NEWROUTE, r.Dst)); len(heard) == 2 {
			cancel()
		}
	}, func() {}))
	if want := []string{"false 10.1.0.0/16", "true 10.2.0.0/16"}; !slices.Equal(heard, want) {
		t.Errorf("heard %q, want %q", heard, want)
	}
}
