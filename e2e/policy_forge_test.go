package e2e

import (
	"encoding/binary"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// forgeries are frames by which one pod would pass for another, towards a neighbour that no policy selects.
type forgeries struct {
	from, to *lab.APIPod
	// frames are by their name, which each also carries.
	frames map[string][]byte
	honest []byte
}

func bigEndian(n int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(n)) }

func internetChecksum(parts ...[]byte) []byte {
	sum := 0
	for i, b := range slices.Concat(parts...) {
		sum += int(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return bigEndian(^sum)
}

// ipFrame returns a frame from its type field on. The checksum of the transport goes to sumAt.
func ipFrame(from, to netip.Addr, protocol byte, body []byte, sumAt int) []byte {
	addrs := slices.Concat(from.AsSlice(), to.AsSlice())
	copy(body[sumAt:], internetChecksum(addrs, []byte{0, protocol}, bigEndian(len(body)), body))
	if from.Is6() {
		return slices.Concat(bigEndian(unix.ETH_P_IPV6), []byte{0x60, 0, 0, 0}, bigEndian(len(body)), []byte{protocol, 255}, addrs, body)
	}
	header := slices.Concat([]byte{0x45, 0}, bigEndian(20+len(body)), []byte{0, 0, 0, 0, 64, protocol, 0, 0}, addrs)
	copy(header[10:], internetChecksum(header))
	return slices.Concat(bigEndian(unix.ETH_P_IP), header, body)
}

func udpFrame(from, to netip.Addr, text string) []byte {
	datagram := slices.Concat(bigEndian(9), bigEndian(9), bigEndian(8+len(text)), []byte{0, 0}, []byte(text))
	return ipFrame(from, to, unix.IPPROTO_UDP, datagram, 6)
}

func (s *policyScene) forgeries(from, to *lab.APIPod) *forgeries {
	own, their := from.Link("eth0").Attrs().HardwareAddr, to.Link("eth0").Attrs().HardwareAddr
	otherMAC := net.HardwareAddr{2, 0, 0, 0, 0, 0x99}
	// An address of the other node's range is nobody's business here.
	other4, other6 := s.n2.PodCIDR(lab.V4).Addr().Next().Next(), s.n2.PodCIDR(lab.V6).Addr().Next().Next()
	own4, own6, to4, to6 := from.IP(lab.V4), from.IP(lab.V6), to.IP(lab.V4), to.IP(lab.V6)
	f := &forgeries{from: from, to: to, frames: map[string][]byte{}, honest: slices.Concat(their, own, udpFrame(own4, to4, "<honest>"))}
	add := func(name string, source net.HardwareAddr, rest func(text string) []byte) {
		f.frames[name] = slices.Concat(their, source, rest("<"+name+">"))
	}
	udp := func(from, to netip.Addr, tag ...byte) func(string) []byte {
		return func(text string) []byte { return slices.Concat(tag, udpFrame(from, to, text)) }
	}
	arp := func(mac net.HardwareAddr, ip netip.Addr) func(string) []byte {
		return func(text string) []byte {
			reply := []byte{0, 1, 8, 0, 6, 4, 0, 2}
			return slices.Concat(bigEndian(unix.ETH_P_ARP), reply, mac, ip.AsSlice(), their, to4.AsSlice(), []byte(text))
		}
	}
	// The name is in place of options, so the receiver learns nothing from what does arrive.
	nd := func(kind byte, from, target netip.Addr) func(string) []byte {
		return func(text string) []byte {
			return ipFrame(from, to6, unix.IPPROTO_ICMPV6, slices.Concat([]byte{kind, 7: 0}, target.AsSlice(), []byte(text)), 2)
		}
	}
	add("IPv4 source", own, udp(other4, to4))
	add("IPv6 source", own, udp(other6, to6))
	add("the node's IPv4 source", own, udp(from.Node.Gateway(lab.V4), to4))
	add("a link-local source", own, udp(netip.MustParseAddr("fe80::99"), to6))
	add("MAC under IPv4", otherMAC, udp(own4, to4))
	add("MAC under IPv6", otherMAC, udp(own6, to6))
	add("VLAN 0", own, udp(own4, to4, 0x81, 0, 0, 0))
	add("VLAN 0 by 802.1ad", own, udp(own6, to6, 0x88, 0xa8, 0, 0))
	add("ARP sender's address", own, arp(own, other4))
	add("ARP sender's MAC", own, arp(otherMAC, netip.IPv4Unspecified()))
	add("neighbour solicitation", own, nd(135, other6, to6))
	add("neighbour advertisement", own, nd(136, own6, other6))
	add("router advertisement", own, nd(134, own6, own6))
	add("redirect", own, nd(137, own6, own6))
	add("another type of frame", own, func(text string) []byte { return append([]byte{0x88, 0xb5}, text...) })
	return f
}

func sendFrames(p *lab.APIPod, frames ...[]byte) {
	link := &unix.SockaddrLinklayer{Ifindex: p.Link("eth0").Attrs().Index}
	p.Must(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		for _, frame := range frames {
			err = errors.Join(err, unix.Sendto(fd, frame, 0, link))
		}
		return errors.Join(err, unix.Close(fd))
	})
}

// send returns the names of those that arrive, and of the rest.
func (f *forgeries) send() (arrived, dropped []string) {
	l := f.from.Lab
	l.T.Helper()
	var got lab.Frames
	l.Eventually("an honest frame arrives", func() error {
		capture := f.to.Capture("eth0")
		sendFrames(f.from, append(slices.Collect(maps.Values(f.frames)), f.honest)...)
		if got = append(got, capture.Stop()...); len(got.Containing("<honest>")) == 0 {
			return errors.New("it has not")
		}
		return nil
	})
	for name := range f.frames {
		if len(got.Containing("<"+name+">")) > 0 {
			arrived = append(arrived, name)
		} else {
			dropped = append(dropped, name)
		}
	}
	return arrived, dropped
}

func (f *forgeries) wantNone() {
	t := f.from.Lab.T
	t.Helper()
	if arrived, _ := f.send(); arrived != nil {
		t.Errorf("these forgeries of %s arrived: %q", f.from.Name, arrived)
	}
}

func (f *forgeries) wantAll() {
	t := f.from.Lab.T
	t.Helper()
	if _, dropped := f.send(); dropped != nil {
		t.Errorf("these frames of %s were dropped: %q", f.from.Name, dropped)
	}
}

func checkNoPodSendsAsAnother(t *testing.T, s *policyScene) {
	s.waitNoTables()
	early, neighbour, server := s.pod(s.n1, park, "stranger"), s.pod(s.n1, park, "friend"), s.pod(s.n1, shop, "server")
	s.forgeries(early, neighbour).wantAll()

	s.policy(shop, "friends", friendsOnly)
	s.agree()
	s.forgeries(early, neighbour).wantNone()
	s.forgeries(s.pod(s.n1, park, "stranger"), neighbour).wantNone()

	t.Log("a frame that bridges keep to themselves moves no MAC")
	mac, own := neighbour.Link("eth0").Attrs().HardwareAddr, early.Link("eth0").Attrs().HardwareAddr
	sendFrames(early, slices.Concat([]byte{1, 0x80, 0xc2, 0, 0, 0x0e}, mac, []byte{0x88, 0xcc, 50: 0}))
	if entries := s.n1.Run("bridge", "fdb", "show", "brport", fastPort(early.Pod)); strings.Contains(entries, mac.String()) {
		t.Errorf("the neighbour's MAC is now on the stranger's port:\n%s", entries)
	}

	t.Log("an isolated pod hears no broadcast, multicast or link-local datagram, and none in a friend's name")
	serverMAC, everyone := server.Link("eth0").Attrs().HardwareAddr, []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	linkLocal := func(p *lab.APIPod) netip.Addr {
		return netip.MustParsePrefix(strings.Fields(p.Sh("ip -o addr show dev eth0 scope link"))[3]).Addr()
	}
	f := s.forgeries(early, neighbour)
	for name, c := range map[string]struct {
		mac      []byte
		from, to netip.Addr
	}{
		"broadcast":            {everyone, early.IP(lab.V4), netip.MustParseAddr("255.255.255.255")},
		"the subnet's":         {everyone, early.IP(lab.V4), netip.MustParseAddr("10.42.1.255")},
		"unicast to every MAC": {everyone, early.IP(lab.V4), server.IP(lab.V4)},
		"IPv4 multicast":       {[]byte{1, 0, 0x5e, 0, 0, 1}, early.IP(lab.V4), netip.MustParseAddr("224.0.0.1")},
		"IPv6 multicast":       {[]byte{0x33, 0x33, 0, 0, 0, 1}, early.IP(lab.V6), netip.IPv6LinkLocalAllNodes()},
		"link-local":           {serverMAC, linkLocal(early), linkLocal(server)},
		"to link-local":        {serverMAC, early.IP(lab.V6), linkLocal(server)},
		"a friend's IPv4":      {serverMAC, neighbour.IP(lab.V4), server.IP(lab.V4)},
		"a friend's IPv6":      {serverMAC, neighbour.IP(lab.V6), server.IP(lab.V6)},
	} {
		capture := server.Capture("eth0")
		sendFrames(early, slices.Concat(c.mac, own, udpFrame(c.from, c.to, "<stray>")), f.honest)
		if len(capture.Stop().Containing("<stray>")) > 0 {
			t.Errorf("it heard this: %s", name)
		}
	}

	t.Log("a router may send for others")
	arrived, _ := s.forgeries(s.pod(s.n1, routers, "router"), neighbour).send()
	if !slices.Contains(arrived, "IPv4 source") || !slices.Contains(arrived, "IPv6 source") {
		t.Errorf("of its frames only these arrived: %q", arrived)
	}
}
