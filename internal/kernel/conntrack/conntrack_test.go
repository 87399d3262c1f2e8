package conntrack

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/nft"
)

var must, sh = kerneltest.Must, kerneltest.Sh

// withFlows makes four flows, with the source ports 1 to 4.
func withFlows(t *testing.T) *nft.Conn {
	kerneltest.Isolate(t)
	sh(t, `add() { conntrack -I -t 600 "$@"; }
		add -p udp -s 10.0.0.1 -d 10.0.0.2 --sport 1 --dport 53 -r 10.0.0.9 -q 10.0.0.8 --reply-port-src 5353 --reply-port-dst 1
		add -p udp -s fd00::1 -d fd00::2 --sport 2 --dport 53 --zone 7
		add -p tcp -s 10.0.0.1 -d 10.0.0.2 --sport 3 --dport 80 --state ESTABLISHED -u SEEN_REPLY
		add -p tcp -s fd00::1 -d fd00::2 --sport 4 --dport 80 --state ESTABLISHED`)
	c := &nft.Conn{}
	t.Cleanup(c.Close)
	return c
}

func TestWalk(t *testing.T) {
	c := withFlows(t)
	flows := []string{
		"{17 {10.0.0.1:1 10.0.0.2:53} {10.0.0.9:5353 10.0.0.8:1} false false}",
		"{17 {[fd00::1]:2 [fd00::2]:53} {[fd00::2]:53 [fd00::1]:2} false false}",
		"{6 {10.0.0.1:3 10.0.0.2:80} {10.0.0.2:80 10.0.0.1:3} true false}",
		"{6 {[fd00::1]:4 [fd00::2]:80} {[fd00::2]:80 [fd00::1]:4} false false}",
	}
	for _, test := range []struct {
		filter Filter
		want   []string
	}{
		{Filter{}, flows},
		{Filter{Protocol: unix.IPPROTO_UDP}, flows[:2]},
		{Filter{Protocol: unix.IPPROTO_UDP, Port: 53}, flows[:2]},
		{Filter{Protocol: unix.IPPROTO_UDP, Port: 5353}, nil},
		{Filter{Unanswered: true}, []string{flows[0], flows[1], flows[3]}},
		{Filter{Families: []inet.Family{inet.IPv4}}, []string{flows[0], flows[2]}},
		{Filter{Families: []inet.Family{inet.IPv6}, Protocol: unix.IPPROTO_TCP}, flows[3:]},
	} {
		var got []string
		must(t, walk(c, test.filter, func(f Flow, _ []byte) { got = append(got, fmt.Sprint(f)) }))
		if slices.Sort(got); !slices.Equal(got, test.want) {
			t.Errorf("%+v gave %q, want %q", test.filter, got, test.want)
		}
	}
}

// What the kernel leaves out costs the caller nothing.
func TestKernelAppliesTheFilter(t *testing.T) {
	c := withFlows(t)
	sh(t, "conntrack -I -t 600 -p udp -s 10.0.0.1 -d 10.0.0.2 --sport 5 --dport 54 --src-nat 10.0.0.7 -u SEEN_REPLY")
	for _, filter := range []Filter{
		{Protocol: unix.IPPROTO_UDP, Port: 54},
		{Masqueraded: true},
		{Protocol: unix.IPPROTO_TCP, Unanswered: true},
	} {
		var sent []Flow
		for _, request := range filter.requests() {
			must(t, c.Do(request, func(m netlink.Message) { sent = append(sent, parseFlow(m.Data)) }))
		}
		if len(sent) != 1 || !filter.passes(sent[0]) {
			t.Errorf("for %+v the kernel sent %v", filter, sent)
		}
	}
}

func TestDelete(t *testing.T) {
	c := withFlows(t)
	must(t, Delete(c, Filter{}, func(f Flow) bool {
		if f.Original.Source.Port() == 3 {
			sh(t, "conntrack -D -p tcp --sport 3") // someone else is quicker
		}
		return f.Original.Source.Port() != 4
	}))
	if left := sh(t, "conntrack -L -f ipv4; conntrack -L -f ipv6"); strings.Count(left, "dport=80") != 1 || strings.Contains(left, "udp") {
		t.Errorf("left: %s", left)
	}
}

func TestRelax(t *testing.T) {
	c := withFlows(t)
	// The conntrack program makes its flows liberal.
	strict := []netlink.Attribute{{Type: tcpFlagsOfOriginal, Data: []byte{0, 8}}, {Type: tcpFlagsOfTheReply, Data: []byte{0, 8}}}
	all := func(Flow) bool { return true }
	must(t, change(c, Filter{Protocol: unix.IPPROTO_TCP}, all, requestChange, kernel.Nested(flowProtocolInfo, kernel.Nested(infoTCP, strict...))))
	must(t, Relax(c, func(f Flow) bool { return f.Original.Source.Addr().Is6() }))
	find := func(data []byte, path ...uint16) []byte {
		for _, wanted := range path {
			data = maps.Collect(kernel.Attributes(data, 0))[wanted]
		}
		return data
	}
	flags := map[uint16]string{}
	must(t, walk(c, Filter{Protocol: unix.IPPROTO_TCP}, func(f Flow, body []byte) {
		tcp := find(body[headerSize:], flowProtocolInfo, infoTCP)
		flags[f.Original.Source.Port()] = fmt.Sprint(find(tcp, tcpFlagsOfOriginal)[0]&8, find(tcp, tcpFlagsOfTheReply)[0]&8)
	}))
	if flags[4] != "8 8" || flags[3] != "0 0" {
		t.Errorf("the flag be-liberal, by source port: %v", flags)
	}
}

func TestWalkDoesNotHoldTheTable(t *testing.T) {
	c := withFlows(t)
	sh(t, `ip link set lo up
		nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }; add rule ip t c ct state new'`)
	conn, err := net.ListenUDP("udp4", nil)
	must(t, err)
	defer conn.Close()
	const count = 20_000
	for port := range uint16(count) {
		_, err := conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.2"), port+1))
		must(t, err)
	}
	live := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	seen, before, grown := 0, live(), -1
	must(t, walk(c, Filter{}, func(Flow, []byte) {
		if seen++; seen == count {
			grown = max(0, live()-before)
		}
	}))
	if grown < 0 || grown > 256<<10 {
		t.Errorf("saw %d flows, and the heap grew by %d bytes", seen, grown)
	}
}
