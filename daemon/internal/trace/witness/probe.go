package witness

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/packet"
	"k3snet.io/k3snet/internal/layout"
)

// A probe is a trace.Probe that has been checked.
type probe struct {
	trace.Probe
	family inet.Family
	// number is the protocol's, and tokenAt the token's place in its header or payload.
	number  uint8
	tokenAt uint32
}

// smallest is the size of a probe, but for its IP header.
const smallest = 24

func check(t trace.Probe) (probe, error) {
	p := probe{Probe: t, family: inet.FamilyOf(t.To.Addr())}
	switch t.Protocol {
	case trace.TCP:
		p.number, p.tokenAt = unix.IPPROTO_TCP, 4 // the sequence number
	case trace.UDP:
		p.number, p.tokenAt = unix.IPPROTO_UDP, 20 // behind an empty DNS query, which servers answer
	case trace.ICMP:
		p.number, p.tokenAt = packet.ICMP[p.family], 8
	default:
		return p, fmt.Errorf("the protocol %.20q is not tcp, udp or icmp", t.Protocol)
	}
	if !t.To.Addr().IsGlobalUnicast() && !t.To.Addr().IsLinkLocalUnicast() || t.From.IsValid() && inet.FamilyOf(t.From) != p.family {
		return p, fmt.Errorf("%s cannot send to %s", t.From, t.To.Addr())
	}
	return p, nil
}

func (p probe) table() string { return fmt.Sprintf("%s%08x", layout.TraceTable, p.Token) }

func word(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

// build returns the packet, with that many bytes in all.
func (p probe) build(from netip.Addr, size int) []byte {
	const syn, window, mssOption, mss = smallest/4<<12 | 0x02, 64240, 2<<8 | 4, 1220
	transport := make([]byte, size-packet.HeaderSize[p.family])
	copy(transport, map[trace.Protocol][]byte{
		trace.TCP:  packet.Words(p.FromPort, p.To.Port(), 0, 0, 0, 0, syn, window, 0, 0, mssOption, mss),
		trace.UDP:  packet.Words(p.FromPort, p.To.Port(), uint16(len(transport))),
		trace.ICMP: packet.Words(uint16(packet.EchoRequest[p.family])<<8, 0, p.FromPort),
	}[p.Protocol])
	copy(transport[p.tokenAt:], word(p.Token))
	return packet.IP(from, p.To.Addr(), p.number, transport)
}

// parse reads the start of two headers. What they lack stays zero.
func parse(network, transport []byte) (p trace.Packet) {
	var ip [40]byte
	var next [20]byte
	copy(ip[:], network)
	copy(next[:], transport)
	from, to, protocol := netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:])), ip[6]
	p.TTL = ip[7]
	if ip[0]>>4 == 4 {
		from, to, protocol, p.TTL = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:])), ip[9], ip[8]
	}
	fromPort, toPort := binary.BigEndian.Uint16(next[:]), binary.BigEndian.Uint16(next[2:])
	switch protocol {
	case unix.IPPROTO_TCP:
		p.Kind = segmentKind(next[13])
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		fromPort, toPort, p.Kind = 0, 0, icmpKind(inet.FamilyOf(to), next[0], next[1])
		if p.Kind == trace.TooBig {
			p.MTU = int(binary.BigEndian.Uint16(next[6:]))
		}
	default:
		p.Kind = trace.Datagram
	}
	p.From, p.To = netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort)
	return p
}

func segmentKind(flags byte) trace.Kind {
	const syn, rst, ack = 0x02, 0x04, 0x10
	switch {
	case flags&rst != 0:
		return trace.Reset
	case flags&(syn|ack) == syn|ack:
		return trace.SYNACK
	case flags&syn != 0:
		return trace.SYN
	}
	return trace.Segment
}

func icmpKind(f inet.Family, kind, code byte) trace.Kind {
	unreachable := kind == [2]byte{3, 1}[f]
	byCode := [2]map[byte]trace.Kind{
		{3: trace.ClosedPort, 4: trace.TooBig, 9: trace.Prohibited, 10: trace.Prohibited, 13: trace.Prohibited},
		{1: trace.Prohibited, 4: trace.ClosedPort, 5: trace.Prohibited},
	}[f][code]
	switch {
	case kind == packet.EchoRequest[f]:
		return trace.Echo
	case kind == packet.EchoReply[f]:
		return trace.EchoReply
	case kind == [2]byte{11, 3}[f]:
		return trace.Expired
	case f == inet.IPv6 && kind == 2:
		return trace.TooBig
	case unreachable && byCode != "":
		return byCode
	}
	return trace.Unreachable
}
