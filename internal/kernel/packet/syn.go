package packet

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// SYN returns the IP packet that opens a TCP connection.
func SYN(from, to netip.AddrPort, sequence uint32, ttl uint8) []byte {
	const plainSYN, window = 5<<12 | 0x02, 1024
	tcp := Words(from.Port(), to.Port(), uint16(sequence>>16), uint16(sequence), 0, 0, plainSYN, window, 0, 0)
	ip := IP(from.Addr(), to.Addr(), unix.IPPROTO_TCP, tcp)
	if to.Addr().Is6() {
		ip[7] = ttl
		return ip
	}
	ip[8], ip[10], ip[11] = ttl, 0, 0
	copy(ip[10:], Words(^sum(ip[:HeaderSize[inet.IPv4]])))
	return ip
}
