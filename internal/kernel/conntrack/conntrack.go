// Package conntrack walks the kernel's table of connections. That table is other
// people's and may have millions of entries, so it is never held in memory.
//
// Requests go over the caller's netfilter socket, because closing one of their
// own would wait for the kernel.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	requestChange = unix.NFNL_SUBSYS_CTNETLINK<<8 | iota
	requestGet
	requestDelete

	headerSize = 4

	flowOriginal, flowReply, flowStatus, flowProtocolInfo, flowID, flowZone, flowFilter, flowStatusMask = 1, 2, 3, 4, 12, 18, 25, 26

	tupleAddresses, tupleProtocol                   = 1, 2
	source4, destination4, source6, destination6    = 1, 2, 3, 4
	protocolNumber, sourcePort, destinationPort     = 1, 2, 3
	filterOriginal, byProtocolNumber, byPort        = 1, 1 << 3, 1 << 5
	infoTCP, tcpFlagsOfOriginal, tcpFlagsOfTheReply = 1, 4, 5
	statusSeenReply, statusSourceNAT                = 1 << 1, 1 << 4
)

// Tuple is one direction of a flow. Its ports are zero if the protocol has none.
type Tuple struct {
	Source, Destination netip.AddrPort
}

// Flow is a tracked connection. Where Reply is not Original reversed, NAT is at work.
type Flow struct {
	Protocol        uint8
	Original, Reply Tuple
	Answered        bool
	// Masqueraded is set if NAT has changed the source.
	Masqueraded bool
}

// Filter narrows a walk, in the kernel where it can. The zero Filter passes everything.
type Filter struct {
	// Families are all, if there are none.
	Families []inet.Family
	Protocol uint8
	// Port is the original destination's, and needs a Protocol.
	Port uint16
	// Each of these, if set, passes only such flows.
	Masqueraded, Unanswered bool
}

// passes repeats the kernel's tests. It has none for tuples before Linux 5.8, or for the status before 5.15.
func (f Filter) passes(flow Flow) bool {
	byTuple := (f.Protocol == 0 || flow.Protocol == f.Protocol) && (f.Port == 0 || flow.Original.Destination.Port() == f.Port)
	return byTuple && (flow.Masqueraded || !f.Masqueraded) && (!flow.Answered || !f.Unanswered)
}

// Each calls see for every flow. see must not use c.
func Each(c *nft.Conn, see func(Flow)) error {
	return walk(c, Filter{}, func(f Flow, _ []byte) { see(f) })
}

// Delete deletes the chosen flows.
func Delete(c *nft.Conn, filter Filter, chosen func(Flow) bool) error {
	return change(c, filter, chosen, requestDelete)
}

// Relax has conntrack accept any window and any RST in the chosen TCP connections.
func Relax(c *nft.Conn, chosen func(Flow) bool) error {
	// From linux/netfilter/nf_conntrack_tcp.h. The second would keep a short timeout, and the third has RSTs checked.
	const beLiberal, unacknowledged, maxAckSet = 0x08, 0x10, 0x20
	valueAndMask := []byte{beLiberal, beLiberal | unacknowledged | maxAckSet}
	info := kernel.Nested(flowProtocolInfo, kernel.Nested(infoTCP,
		netlink.Attribute{Type: tcpFlagsOfOriginal, Data: valueAndMask}, netlink.Attribute{Type: tcpFlagsOfTheReply, Data: valueAndMask}))
	return change(c, Filter{Protocol: unix.IPPROTO_TCP}, chosen, requestChange, info)
}

// change sends a request for each chosen flow, once the walk has freed the socket.
func change(c *nft.Conn, filter Filter, chosen func(Flow) bool, kind netlink.HeaderType, more ...netlink.Attribute) error {
	var requests []nft.Request
	err := walk(c, filter, func(f Flow, body []byte) {
		if chosen(f) {
			requests = append(requests, nft.Request{Type: kind, Flags: netlink.Acknowledge, Family: nft.Family(body[0]),
				Attributes: append(identity(body), more...)})
		}
	})
	if err != nil {
		return err
	}
	for _, r := range requests {
		if err := c.Do(r, func(netlink.Message) {}); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("changing a tracked connection: %w", err)
		}
	}
	return nil
}

// identity copies the attributes by which the kernel finds a flow again.
func identity(body []byte) (attributes []netlink.Attribute) {
	for kind, value := range kernel.Attributes(body, headerSize) {
		switch kind {
		case flowOriginal:
			attributes = append(attributes, netlink.Attribute{Type: kind | netlink.Nested, Data: slices.Clone(value)})
		case flowZone, flowID:
			attributes = append(attributes, netlink.Attribute{Type: kind, Data: slices.Clone(value)})
		}
	}
	return attributes
}

func (f Filter) byTuple() []netlink.Attribute {
	if f.Protocol == 0 {
		return nil
	}
	fields, flags := []netlink.Attribute{{Type: protocolNumber, Data: []byte{f.Protocol}}}, uint32(byProtocolNumber)
	if f.Port != 0 {
		fields, flags = append(fields, netlink.Attribute{Type: destinationPort, Data: nft.Port(f.Port)}), flags|byPort
	}
	return []netlink.Attribute{
		kernel.Nested(flowOriginal, kernel.Nested(tupleProtocol, fields...)),
		kernel.Nested(flowFilter, netlink.Attribute{Type: filterOriginal, Data: binary.NativeEndian.AppendUint32(nil, flags)}),
	}
}

func (f Filter) byStatus() []netlink.Attribute {
	var set, unset uint32
	if f.Masqueraded {
		set = statusSourceNAT
	}
	if f.Unanswered {
		unset = statusSeenReply
	}
	if set|unset == 0 {
		return nil
	}
	return []netlink.Attribute{
		{Type: flowStatus, Data: binary.BigEndian.AppendUint32(nil, set)},
		{Type: flowStatusMask, Data: binary.BigEndian.AppendUint32(nil, set|unset)},
	}
}

// requests returns the listings that together cover the filter.
func (f Filter) requests() (requests []nft.Request) {
	request := nft.Request{Type: requestGet, Flags: netlink.Dump, Attributes: append(f.byTuple(), f.byStatus()...)}
	if f.Protocol == 0 && len(f.Families) == 0 {
		return []nft.Request{request}
	}
	// The kernel filters by protocol only within one family.
	for _, family := range inet.Families {
		if len(f.Families) == 0 || slices.Contains(f.Families, family) {
			request.Family = nft.FamilyOf(family)
			requests = append(requests, request)
		}
	}
	return requests
}

// walk calls each for every flow, and each must not use c. Flows that come or go meanwhile may be missed.
func walk(c *nft.Conn, filter Filter, each func(f Flow, body []byte)) error {
	for _, request := range filter.requests() {
		err := c.Do(request, func(m netlink.Message) {
			f := parseFlow(m.Data)
			// A deletion with no tuple would empty the table.
			if f.Original.Source.IsValid() && filter.passes(f) {
				each(f, m.Data)
			}
		})
		if err != nil {
			return fmt.Errorf("listing tracked connections: %w", err)
		}
	}
	return nil
}

func parseFlow(body []byte) (f Flow) {
	for kind, value := range kernel.Attributes(body, headerSize) {
		switch {
		case kind == flowOriginal:
			f.Original, f.Protocol = parseTuple(value)
		case kind == flowReply:
			f.Reply, _ = parseTuple(value)
		case kind == flowStatus && len(value) == 4:
			status := binary.BigEndian.Uint32(value)
			f.Answered, f.Masqueraded = status&statusSeenReply != 0, status&statusSourceNAT != 0
		}
	}
	return f
}

func parseTuple(tuple []byte) (_ Tuple, protocol uint8) {
	var from, to netip.Addr
	var fromPort, toPort uint16
	for part, fields := range kernel.Attributes(tuple, 0) {
		for kind, value := range kernel.Attributes(fields, 0) {
			switch {
			case part == tupleAddresses && (kind == source4 || kind == source6):
				from, _ = netip.AddrFromSlice(value)
			case part == tupleAddresses && (kind == destination4 || kind == destination6):
				to, _ = netip.AddrFromSlice(value)
			case part == tupleProtocol && kind == protocolNumber && len(value) == 1:
				protocol = value[0]
			case part == tupleProtocol && kind == sourcePort && len(value) == 2:
				fromPort = binary.BigEndian.Uint16(value)
			case part == tupleProtocol && kind == destinationPort && len(value) == 2:
				toPort = binary.BigEndian.Uint16(value)
			}
		}
	}
	return Tuple{netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort)}, protocol
}
