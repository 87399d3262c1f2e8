// Package querier asks pods which multicast groups they are in.
//
// The questions go straight down each port. A bridge that saw them, or asked them itself, would stop flooding; and then a new pod
// would miss neighbour discovery until it had been asked.
package querier

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// AnswerWithin is how long a pod may take.
const AnswerWithin = 500 * time.Millisecond

func checksum(parts ...[]byte) []byte {
	var sum uint32
	for i, b := range slices.Concat(parts...) {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return binary.BigEndian.AppendUint16(nil, ^uint16(sum))
}

// The robustness and the interval in seconds that the RFCs suggest, and no source.
var queryEnd = []byte{2, 125, 0, 0}

// igmpQuery returns a general query of IGMPv3, from no address, with the router alert.
func igmpQuery(to netip.Addr) []byte {
	query := append([]byte{0x11, byte(AnswerWithin / (time.Second / 10)), 0, 0, 0, 0, 0, 0}, queryEnd...)
	copy(query[2:], checksum(query))
	header := slices.Concat([]byte{0x46, 0xc0, 0, byte(24 + len(query)), 0, 0, 0x40, 0, 1, unix.IPPROTO_IGMP, 0, 0, 0, 0, 0, 0},
		to.AsSlice(), []byte{0x94, 4, 0, 0})
	copy(header[10:], checksum(header))
	return append(header, query...)
}

// mldQuery returns the same of MLDv2.
func mldQuery(from, to netip.Addr) []byte {
	query := slices.Concat([]byte{130, 0, 0, 0}, binary.BigEndian.AppendUint16(nil, uint16(AnswerWithin.Milliseconds())), make([]byte, 18), queryEnd)
	addresses, alert := append(from.AsSlice(), to.AsSlice()...), []byte{unix.IPPROTO_ICMPV6, 0, 5, 2, 0, 0, 1, 0}
	copy(query[2:], checksum(addresses, []byte{0, byte(len(query)), 0, unix.IPPROTO_ICMPV6}, query))
	return slices.Concat([]byte{0x60, 0, 0, 0, 0, byte(len(alert) + len(query)), unix.IPPROTO_HOPOPTS, 1}, addresses, alert, query)
}

// Ask sends a query of each family down the ports, in the bridge's name.
func Ask(bridge inet.MAC, ports []int) error {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open a packet socket (it needs the capability NET_RAW): %w", err)
	}
	defer unix.Close(fd)
	frame := func(to netip.Addr, etherType uint16, packet []byte) []byte {
		mac := inet.GroupMAC(to)
		return slices.Concat(mac[:], bridge[:], binary.BigEndian.AppendUint16(nil, etherType), packet)
	}
	all4, all6 := netip.AddrFrom4([4]byte{224, 0, 0, 1}), netip.IPv6LinkLocalAllNodes()
	frames := [][]byte{frame(all4, unix.ETH_P_IP, igmpQuery(all4)), frame(all6, unix.ETH_P_IPV6, mldQuery(bridge.LinkLocal(), all6))}
	for _, port := range ports {
		for _, f := range frames {
			// A port that refuses is coming or going.
			if err := unix.Sendto(fd, f, 0, &unix.SockaddrLinklayer{Ifindex: port}); errors.Is(err, unix.EPERM) {
				return fmt.Errorf("ask the pods for their groups: %w", err)
			}
		}
	}
	return nil
}
