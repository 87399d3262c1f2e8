package rtnl

import (
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Neighbour ties an address to a MAC on a link. In a VXLAN device's forwarding
// database the tie runs the other way: frames for MAC are sent to Addr.
type Neighbour struct {
	Addr netip.Addr
	Link int
	MAC  inet.MAC
	FDB  bool
	// Via, in a forwarding entry, is the link that the outer packets are bound to, or zero.
	Via int
	// Permanent is true of every entry that Replace has written.
	Permanent bool
}

func (n Neighbour) String() string {
	if n.FDB {
		return fmt.Sprintf("forwarding entry %s to %s", n.MAC, n.Addr)
	}
	return fmt.Sprintf("neighbour %s at %s", n.Addr, n.MAC)
}

// appendNeighbourHeader appends a struct ndmsg.
func appendNeighbourHeader(b []byte, family uint8, link int, state uint16, flags uint8) []byte {
	b = native.AppendUint32(append(b, family, 0, 0, 0), uint32(link))
	return append(native.AppendUint16(b, state), flags, 0)
}

func (n Neighbour) encode(b []byte, remove bool) (netlink.HeaderType, []byte) {
	if n.FDB {
		b = appendNeighbourHeader(b, unix.AF_BRIDGE, n.Link, unix.NUD_PERMANENT, unix.NTF_SELF)
	} else {
		b = appendNeighbourHeader(b, family(n.Addr), n.Link, unix.NUD_PERMANENT, 0)
	}
	b = appendAttribute(appendAttribute(b, unix.NDA_DST, n.Addr.AsSlice()), unix.NDA_LLADDR, n.MAC[:])
	if n.Via != 0 {
		b = appendUint32(b, unix.NDA_IFINDEX, uint32(n.Via))
	}
	if remove {
		return unix.RTM_DELNEIGH, b
	}
	return unix.RTM_NEWNEIGH, b
}

// ParseNeighbour reads a neighbour message. ok is false if it has no address.
func ParseNeighbour(body []byte) (n Neighbour, ok bool) {
	if len(body) < unix.SizeofNdMsg {
		return n, false
	}
	n = Neighbour{FDB: body[0] == unix.AF_BRIDGE, Link: intOf(body[4:]), Permanent: native.Uint16(body[8:])&unix.NUD_PERMANENT != 0}
	for kind, v := range kernel.Attributes(body, unix.SizeofNdMsg) {
		switch kind {
		case unix.NDA_DST:
			n.Addr = addrOf(v)
		case unix.NDA_LLADDR:
			copy(n.MAC[:], v)
		case unix.NDA_IFINDEX:
			n.Via = intOf(v)
		}
	}
	return n, n.Addr.IsValid()
}

// Neighbours returns a link's neighbours of both families.
func (c *Conn) Neighbours(link int) ([]Neighbour, error) {
	return c.neighbours(link, appendUint32(make([]byte, unix.SizeofNdMsg), unix.NDA_IFINDEX, uint32(link)))
}

// FDB returns a VXLAN device's forwarding database.
func (c *Conn) FDB(link int) ([]Neighbour, error) {
	return c.neighbours(link, appendNeighbourHeader(nil, unix.AF_BRIDGE, link, 0, 0))
}

func (c *Conn) neighbours(link int, body []byte) ([]Neighbour, error) {
	return list(c, query{kind: unix.RTM_GETNEIGH, body: body, counted: true}, func(body []byte) (Neighbour, bool) {
		n, ok := ParseNeighbour(body)
		return n, ok && n.Link == link
	})
}

// SeedNeighbour tells the kernel a MAC that it would otherwise ask for by
// broadcast. The entry is checked and aged like a learnt one.
func (c *Conn) SeedNeighbour(link int, a netip.Addr, mac inet.MAC) error {
	return c.change(unix.RTM_NEWNEIGH, netlink.Create|netlink.Replace, appendNeighbourHeader(nil, family(a), link, unix.NUD_STALE, 0),
		attribute(unix.NDA_DST, a.AsSlice()), attribute(unix.NDA_LLADDR, mac[:]))
}

// SeedPort likewise tells a bridge which of its ports a MAC is behind.
func (c *Conn) SeedPort(port int, mac inet.MAC) error {
	header := appendNeighbourHeader(nil, unix.AF_BRIDGE, port, unix.NUD_REACHABLE, unix.NTF_MASTER)
	return c.change(unix.RTM_NEWNEIGH, netlink.Create|netlink.Excl, header, attribute(unix.NDA_LLADDR, mac[:]))
}
