// Package nflog receives the packets that rules log to a group.
package nflog

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	messagePacket = unix.NFNL_SUBSYS_ULOG<<8 | iota
	messageConfig

	headerSize = 4

	configCommand, configMode, configThreshold                = 1, 2, 5
	commandBind, copyPacket                                   = 1, 2
	packetHeader, packetIn, packetData, packetText, packetVia = 1, 4, 9, 10, 6

	// copied covers the headers, with room for options.
	copied = 128
)

// Packet is the start of a logged packet. What it does not have is zero.
type Packet struct {
	Prefix string
	// Link is the index of the link that it came in by: behind a bridge, of the port.
	Link                int
	Source, Destination netip.Addr
	Protocol            uint8
	Port                uint16
}

// Listener has a group to itself.
type Listener struct {
	*kernel.Listener
}

// Listen binds a group. It fails if another program has it.
func Listen(group uint16) (Listener, error) {
	l, err := kernel.Listen(unix.NETLINK_NETFILTER)
	if err != nil {
		return Listener{}, err
	}
	attributes, _ := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: configCommand, Data: []byte{commandBind}},
		{Type: configMode, Data: append(binary.BigEndian.AppendUint32(nil, copied), copyPacket, 0)},
		{Type: configThreshold, Data: binary.BigEndian.AppendUint32(nil, 1)},
	})
	header := binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, group)
	if err := l.Subscribe(messageConfig, append(header, attributes...)); err != nil {
		return Listener{}, fmt.Errorf("bind NFLOG group %d: %w", group, err)
	}
	return Listener{l}, nil
}

// Run calls each for every packet until ctx ends, and then frees the group.
func (l Listener) Run(ctx context.Context, each func(Packet)) error {
	return l.Listener.Run(ctx, func(m kernel.Message) {
		if m.Header.Type == messagePacket {
			each(parse(m.Data))
		}
	}, func() {})
}

func parse(body []byte) (p Packet) {
	var etherType uint16
	var data []byte
	for kind, value := range kernel.Attributes(body, headerSize) {
		switch {
		case kind == packetHeader && len(value) >= 2:
			etherType = binary.BigEndian.Uint16(value)
		case len(value) == 4 && (kind == packetVia || kind == packetIn && p.Link == 0):
			p.Link = int(binary.BigEndian.Uint32(value))
		case kind == packetText:
			p.Prefix = unix.ByteSliceToString(value)
		case kind == packetData:
			data = value
		}
	}
	address := func(offset, size int) netip.Addr {
		a, _ := netip.AddrFromSlice(data[offset : offset+size])
		return a
	}
	var transport []byte
	switch {
	case etherType == unix.ETH_P_IP && len(data) >= 20:
		p.Source, p.Destination, p.Protocol = address(12, 4), address(16, 4), data[9]
		transport = data[min(4*int(data[0]&15), len(data)):]
	case etherType == unix.ETH_P_IPV6 && len(data) >= 40:
		p.Source, p.Destination, p.Protocol, transport = address(8, 16), address(24, 16), data[6], data[40:]
	case etherType == unix.ETH_P_ARP && len(data) >= 28:
		p.Source, p.Destination = address(14, 4), address(24, 4)
	}
	hasPorts := p.Protocol == unix.IPPROTO_TCP || p.Protocol == unix.IPPROTO_UDP || p.Protocol == unix.IPPROTO_SCTP
	if hasPorts && len(transport) >= 4 {
		p.Port = binary.BigEndian.Uint16(transport[2:])
	}
	return p
}
