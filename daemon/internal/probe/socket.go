package probe

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// A probe is an ICMP echo, which every node's kernel answers. Its payload is a
// magic word, a kind and a token.
const (
	magic       = "k3sn"
	icmpHeader  = 8
	payloadSize = len(magic) + 1 + 8

	kindHealth = 'h'
	kindDirect = 'd'
)

var (
	echoRequest = [2]byte{8, 128}
	echoReply   = [2]byte{0, 129}
	ipHeader    = [2]int{20, 40}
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
	fd, err := unix.Socket([2]int{unix.AF_INET, unix.AF_INET6}[f], unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, [2]int{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}[f])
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
	if err = errors.Join(err, s.accept(types...)); err != nil {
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
func (s *socket) pin(source netip.Addr, link int32) error {
	return errors.Join(unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, int(link)), unix.Bind(s.fd, sockaddr(source)))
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
	if s == nil {
		return
	}
	b := make([]byte, min(max(size, smallest(s.family)), 0xffff)-ipHeader[s.family])
	b[0] = echoRequest[s.family]
	// One identifier for all keeps them to one conntrack entry per peer.
	copy(b[4:], magic[:2])
	binary.BigEndian.PutUint16(b[6:], uint16(token))
	binary.BigEndian.AppendUint64(append(append(b[icmpHeader:icmpHeader], magic...), kind), token)
	if s.family == inet.IPv4 {
		binary.BigEndian.PutUint16(b[2:], checksum(b)) // the kernel does IPv6's
	}
	_ = unix.Sendto(s.fd, b, 0, sockaddr(to))
}

func checksum(b []byte) uint16 {
	var sum uint32
	for i, c := range b {
		sum += uint32(c) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}

// echo is a received probe, or the answer to one.
type echo struct {
	from  netip.Addr
	reply bool
	kind  byte
	token uint64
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
			var e echo
			b := buf[:n]
			switch from := from.(type) {
			case *unix.SockaddrInet4:
				e.from, b = netip.AddrFrom4(from.Addr), b[min(n, int(b[0]&15)*4):]
			case *unix.SockaddrInet6:
				e.from = netip.AddrFrom16(from.Addr)
			}
			if len(b) >= icmpHeader+payloadSize && string(b[icmpHeader:][:len(magic)]) == magic {
				rest := b[icmpHeader+len(magic):]
				e.reply, e.kind, e.token = b[0] == echoReply[s.family], rest[0], binary.BigEndian.Uint64(rest[1:])
				each(e)
			}
		}
	})
}
