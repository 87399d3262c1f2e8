package probe

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// A probe is an ICMP echo, which every node's kernel answers. Its payload is a
// magic word, a kind and a token.
const (
	magic       = "k3sn"
	icmpHeader  = 8
	payloadSize = len(magic) + 1 + 8

	// One identifier for all probes keeps them to one conntrack entry per peer.
	echoID = 'k'<<8 | '3'

	kindHealth = 'h'
	kindDirect = 'd'
)

// By family.
var (
	echoRequest  = [2]byte{byte(ipv4.ICMPTypeEcho), byte(ipv6.ICMPTypeEchoRequest)}
	echoReply    = [2]byte{byte(ipv4.ICMPTypeEchoReply), byte(ipv6.ICMPTypeEchoReply)}
	ipHeader     = [2]int{ipv4.HeaderLen, ipv6.HeaderLen}
	icmpProtocol = [2]int{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}
)

// smallest returns the size of the smallest probe, IP header included.
func smallest(f inet.Family) int { return ipHeader[f] + icmpHeader + payloadSize }

type socket struct {
	family inet.Family
	fd     int
	file   *os.File
}

// open returns a raw socket that receives the given types of ICMP.
func open(f inet.Family, types ...byte) (*socket, error) {
	fd, err := unix.Socket([2]int{unix.AF_INET, unix.AF_INET6}[f], unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, icmpProtocol[f])
	if err != nil {
		return nil, os.NewSyscallError("opening an ICMP socket, which needs NET_RAW", err)
	}
	s := &socket{f, fd, os.NewFile(uintptr(fd), "icmp")}
	// Probes are never fragmented, whatever path MTU the kernel has learned.
	if f == inet.IPv4 {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE)
	} else {
		err = errors.Join(
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE),
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_DONTFRAG, 1))
	}
	if err := errors.Join(err, s.accept(types...)); err != nil {
		s.close()
		return nil, err
	}
	// Probes to dead neighbours sit in the send buffer for seconds.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 2<<20)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 1<<20)
	return s, nil
}

// accept chooses the types of ICMP that the socket receives.
func (s *socket) accept(types ...byte) error {
	var blocked unix.ICMPv6Filter
	for i := range blocked.Data {
		blocked.Data[i] = ^uint32(0)
	}
	for _, typ := range types {
		blocked.Data[typ/32] &^= 1 << (typ % 32)
	}
	if s.family == inet.IPv4 {
		return unix.SetsockoptInt(s.fd, unix.SOL_RAW, unix.ICMP_FILTER, int(int32(blocked.Data[0])))
	}
	return unix.SetsockoptICMPv6Filter(s.fd, unix.IPPROTO_ICMPV6, unix.ICMPV6_FILTER, &blocked)
}

// pin makes the socket send from source, and out of one link only.
func (s *socket) pin(source netip.Addr, link int) error {
	return errors.Join(unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, link), unix.Bind(s.fd, sockaddr(source)))
}

func (s *socket) close() {
	if s != nil {
		_ = s.file.Close()
	}
}

func sockaddr(a netip.Addr) unix.Sockaddr {
	if a.Is4() {
		return &unix.SockaddrInet4{Addr: a.As4()}
	}
	return &unix.SockaddrInet6{Addr: a.As16()}
}

// send reports nothing: a probe that cannot leave is a probe lost.
func (s *socket) send(to netip.Addr, size int, kind byte, token uint64) {
	if s != nil {
		_ = unix.Sendto(s.fd, encodeProbe(s.family, size, kind, token), 0, sockaddr(to))
	}
}

// encodeProbe pads the message so that its IP packet has size bytes.
func encodeProbe(f inet.Family, size int, kind byte, token uint64) []byte {
	data := make([]byte, min(max(size, smallest(f)), 0xffff)-ipHeader[f]-icmpHeader)
	copy(data, magic)
	data[len(magic)] = kind
	binary.BigEndian.PutUint64(data[len(magic)+1:], token)
	m := icmp.Message{
		Type: [2]icmp.Type{ipv4.ICMPTypeEcho, ipv6.ICMPTypeEchoRequest}[f],
		Body: &icmp.Echo{ID: echoID, Seq: int(uint16(token)), Data: data},
	}
	b, _ := m.Marshal(nil) // an echo cannot fail, and the kernel adds IPv6's checksum
	return b
}

// echo is a received probe, or the answer to one.
type echo struct {
	from  netip.Addr
	reply bool
	kind  byte
	token uint64
}

// decodeEcho reports false for ICMP that is no probe. Its padding may be cut off.
func decodeEcho(from netip.Addr, b []byte) (echo, bool) {
	m, err := icmp.ParseMessage(icmpProtocol[inet.FamilyOf(from)], b)
	if err != nil {
		return echo{}, false
	}
	body, ok := m.Body.(*icmp.Echo)
	if !ok || len(body.Data) < payloadSize || string(body.Data[:len(magic)]) != magic {
		return echo{}, false
	}
	reply := m.Type == ipv4.ICMPTypeEchoReply || m.Type == ipv6.ICMPTypeEchoReply
	rest := body.Data[len(magic):]
	return echo{from: from, reply: reply, kind: rest[0], token: binary.BigEndian.Uint64(rest[1:])}, true
}

// receive calls each until the socket is closed.
func (s *socket) receive(each func(echo)) {
	raw, err := s.file.SyscallConn()
	if err != nil {
		return
	}
	buf := make([]byte, 128)
	_ = raw.Read(func(fd uintptr) bool {
		for {
			n, from, err := unix.Recvfrom(int(fd), buf, 0)
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			if err != nil {
				continue // an ICMP error about an earlier probe
			}
			var sender netip.Addr
			b := buf[:n]
			switch from := from.(type) {
			case *unix.SockaddrInet4:
				// Only IPv4 comes with its IP header.
				sender, b = netip.AddrFrom4(from.Addr), b[min(n, int(b[0]&15)*4):]
			case *unix.SockaddrInet6:
				sender = netip.AddrFrom16(from.Addr)
			}
			if e, ok := decodeEcho(sender, b); ok {
				each(e)
			}
		}
	})
}
