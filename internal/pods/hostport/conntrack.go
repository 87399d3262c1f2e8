package hostport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// From linux/netfilter/nfnetlink_conntrack.h. The requests go over the nftables
// socket, because closing a socket of their own would wait for the kernel.
const (
	ctGet    = unix.NFNL_SUBSYS_CTNETLINK<<8 | 1
	ctDelete = unix.NFNL_SUBSYS_CTNETLINK<<8 | 2

	ctaOriginal, ctaReply, ctaZone, ctaFilter = 1, 2, 18, 25
	ctaIP, ctaProto                           = 1, 2
	ctaProtoNumber, ctaSourcePort, ctaDstPort = 1, 2, 3
	ctaFilterOriginal, filterByProtoNumber    = 1, 1 << 3
)

type tuple struct {
	protocol            byte
	source, destination netip.AddrPort
}

func attributes(data []byte) map[uint16][]byte {
	list, _ := netlink.UnmarshalAttributes(data)
	byType := make(map[uint16][]byte, len(list))
	for _, a := range list {
		byType[a.Type&^(netlink.Nested|netlink.NetByteOrder)] = a.Data
	}
	return byType
}

func parseTuple(data []byte) tuple {
	parts := attributes(data)
	ip, proto := attributes(parts[ctaIP]), attributes(parts[ctaProto])
	if len(proto[ctaProtoNumber]) != 1 || len(proto[ctaSourcePort]) != 2 || len(proto[ctaDstPort]) != 2 {
		return tuple{}
	}
	end := func(v4, v6, port uint16) netip.AddrPort {
		a, _ := netip.AddrFromSlice(append(ip[v4], ip[v6]...))
		return netip.AddrPortFrom(a, binary.BigEndian.Uint16(proto[port]))
	}
	return tuple{proto[ctaProtoNumber][0], end(1, 3, ctaSourcePort), end(2, 4, ctaDstPort)}
}

// forgetFlows deletes the tracked UDP flows to the entries' host ports: those
// that lead to the entry's pod if toPod, else those that lead elsewhere. A
// client that keeps sending would otherwise never meet the new rules.
func (t Table) forgetFlows(entries []Entry, toPod bool) error {
	byPort, inFamily := map[uint16][]Entry{}, map[byte]bool{}
	for _, e := range entries {
		if e.Protocol == "udp" {
			byPort[e.Host.Port()] = append(byPort[e.Host.Port()], e)
			inFamily[unix.AF_INET] = inFamily[unix.AF_INET] || e.Pod.Addr().Is4()
			inFamily[unix.AF_INET6] = inFamily[unix.AF_INET6] || e.Pod.Addr().Is6()
		}
	}
	if len(byPort) == 0 {
		return nil
	}
	local, err := t.Links.Addresses(0)
	if err != nil {
		return err
	}
	stale := func(original, reply tuple) bool {
		to := original.destination
		return original.protocol == unix.IPPROTO_UDP && slices.ContainsFunc(byPort[to.Port()], func(e Entry) bool {
			onNode := to.Addr().IsLoopback() || slices.ContainsFunc(local, func(a rtnl.Address) bool { return a.Prefix.Addr() == to.Addr() })
			return (reply.source == e.Pod) == toPod && to.Addr().Is4() == e.Host.Addr().Is4() && (to == e.Host || e.anyAddress() && onNode)
		})
	}
	for family, used := range inFamily {
		if !used {
			continue
		}
		// A kernel without conntrack's netlink interface still gets the pod.
		if err := t.deleteFlows(family, stale); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EOPNOTSUPP) {
			t.NFT.Close()
			return fmt.Errorf("clear the tracked flows of UDP host ports: %w", err)
		}
	}
	return nil
}

func (t Table) deleteFlows(family byte, stale func(original, reply tuple) bool) error {
	socket, err := t.NFT.Socket()
	if err != nil {
		return err
	}
	request := func(kind netlink.HeaderType, flags netlink.HeaderFlags, attrs *netlink.AttributeEncoder) ([]netlink.Message, error) {
		data, err := attrs.Encode()
		if err != nil {
			return nil, err
		}
		return socket.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: append([]byte{family, 0, 0, 0}, data...)})
	}
	// Kernels before 5.8 ignore the filter.
	filter := netlink.NewAttributeEncoder()
	filter.Nested(ctaOriginal, func(e *netlink.AttributeEncoder) error {
		e.Nested(ctaProto, func(e *netlink.AttributeEncoder) error { e.Uint8(ctaProtoNumber, unix.IPPROTO_UDP); return nil })
		return nil
	})
	filter.Nested(ctaFilter, func(e *netlink.AttributeEncoder) error { e.Uint32(ctaFilterOriginal, filterByProtoNumber); return nil })
	flows, err := request(ctGet, netlink.Dump, filter)
	if err != nil {
		return err
	}
	for _, m := range flows {
		flow := attributes(m.Data[min(4, len(m.Data)):])
		if !stale(parseTuple(flow[ctaOriginal]), parseTuple(flow[ctaReply])) {
			continue
		}
		key := netlink.NewAttributeEncoder()
		key.Bytes(ctaOriginal|netlink.Nested, flow[ctaOriginal])
		if zone := flow[ctaZone]; zone != nil {
			key.Bytes(ctaZone, zone)
		}
		if _, err := request(ctDelete, netlink.Acknowledge, key); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}
