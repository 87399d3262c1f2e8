package packet

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// EthernetSize is that of a frame's header.
const EthernetSize = 14

// These differ by inet.Family.
var (
	// HeaderSize is that of an IP header with no options.
	HeaderSize = [2]int{20, 40}
	// ICMP is the protocol's number, and EchoRequest and EchoReply are its types.
	ICMP        = [2]uint8{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}
	EchoRequest = [2]uint8{8, 128}
	EchoReply   = [2]uint8{0, 129}
)

// Words returns 16-bit numbers as packets hold them.
func Words(words ...uint16) (b []byte) {
	for _, w := range words {
		b = binary.BigEndian.AppendUint16(b, w)
	}
	return b
}

// sum adds up bytes in ones' complement.
func sum(b []byte) uint16 {
	var total uint32
	for i, octet := range b {
		total += uint32(octet) << (8 * (1 - i%2))
		total = total&0xffff + total>>16
	}
	return uint16(total)
}

// PseudoSum is the part of a checksum that the IP header gives. A device that completes one starts from it.
func PseudoSum(from, to netip.Addr, protocol uint8, size int) uint16 {
	return sum(slices.Concat(from.AsSlice(), to.AsSlice(), Words(uint16(protocol), uint16(size))))
}

// Header returns the IP header for size bytes of a protocol, which may not be fragmented.
func Header(from, to netip.Addr, protocol uint8, size int) []byte {
	const ttl, dontFragment = 64, 0x4000
	addresses := slices.Concat(from.AsSlice(), to.AsSlice())
	if to.Is6() {
		return slices.Concat(Words(6<<12, 0, uint16(size), uint16(protocol)<<8|ttl), addresses)
	}
	header := slices.Concat(Words(0x4500, uint16(HeaderSize[inet.IPv4]+size), 0, dontFragment, ttl<<8|uint16(protocol), 0), addresses)
	copy(header[10:], Words(^sum(header)))
	return header
}

// IP returns a whole packet of TCP, UDP or ICMP. It fills in the checksum of transport, which is that header and its payload.
func IP(from, to netip.Addr, protocol uint8, transport []byte) []byte {
	at := map[uint8]int{unix.IPPROTO_TCP: 16, unix.IPPROTO_UDP: 6, unix.IPPROTO_ICMP: 2, unix.IPPROTO_ICMPV6: 2}[protocol]
	body := slices.Clone(transport)
	clear(body[at : at+2])
	if protocol != unix.IPPROTO_ICMP {
		copy(body[at:], Words(PseudoSum(from, to, protocol, len(body))))
	}
	// To UDP a zero means none.
	copy(body[at:], Words(cmp.Or(^sum(body), 0xffff)))
	return append(Header(from, to, protocol, len(body)), body...)
}

// Frame puts an IP packet in an Ethernet frame.
func Frame(from, to inet.MAC, f inet.Family, ip []byte) []byte {
	return slices.Concat(to[:], from[:], Words(f.EtherType()), ip)
}

// SendIP sends a whole IP packet as one of the host's own, by its routes and through its firewall.
func SendIP(to netip.Addr, ip []byte) error {
	domain, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.As16()})
	if to.Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.As4()}
	}
	fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return fmt.Errorf("opening a raw socket, which needs NET_RAW: %w", err)
	}
	defer func() { _ = unix.Close(fd) }()
	// EPERM is a rule's drop, of which no sender on another host would learn either.
	if err := unix.Sendto(fd, ip, 0, address); err != nil && !errors.Is(err, unix.EPERM) {
		return fmt.Errorf("sending %d bytes to %s: %w", len(ip), to, err)
	}
	return nil
}
