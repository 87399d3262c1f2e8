package rtnl

import (
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Neighbour ties an address to a MAC on a link. In a VXLAN device's forwarding
// database the tie runs the other way: frames for MAC are sent to Addr.
type Neighbour struct {
	Addr      netip.Addr
	Link      int32
	MAC       [6]byte
	FDB       bool
	Permanent bool
}

func (n Neighbour) String() string {
	if n.FDB {
		return fmt.Sprintf("forwarding entry %s to %s", net.HardwareAddr(n.MAC[:]), n.Addr)
	}
	return fmt.Sprintf("neighbour %s at %s", n.Addr, net.HardwareAddr(n.MAC[:]))
}

func (Neighbour) types() (add, remove uint16) { return unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH }

func (n Neighbour) encode(b []byte, _ bool) []byte {
	fam, flags := family(n.Addr), uint8(0)
	if n.FDB {
		fam, flags = unix.AF_BRIDGE, unix.NTF_SELF
	}
	b = native.AppendUint32(append(b, fam, 0, 0, 0), uint32(n.Link))
	b = append(native.AppendUint16(b, unix.NUD_PERMANENT), flags, 0)
	return appendAttribute(appendAttribute(b, unix.NDA_DST, n.Addr.AsSlice()), unix.NDA_LLADDR, n.MAC[:])
}

// ParseNeighbour reads a neighbour message. ok is false if it has no address.
func ParseNeighbour(body []byte) (n Neighbour, ok bool) {
	if len(body) < unix.SizeofNdMsg {
		return n, false
	}
	n = Neighbour{
		FDB:       body[0] == unix.AF_BRIDGE,
		Link:      int32(native.Uint32(body[4:])),
		Permanent: native.Uint16(body[8:])&unix.NUD_PERMANENT != 0,
	}
	for typ, value := range Attributes(body, unix.SizeofNdMsg) {
		switch typ {
		case unix.NDA_DST:
			n.Addr, ok = netip.AddrFromSlice(value)
		case unix.NDA_LLADDR:
			copy(n.MAC[:], value)
		}
	}
	return n, ok
}

// Neighbours returns a link's neighbours of both families.
func (c *Conn) Neighbours(link int32) ([]Neighbour, error) {
	header := appendUint32(make([]byte, unix.SizeofNdMsg), unix.NDA_IFINDEX, uint32(link))
	return collect(c, unix.RTM_GETNEIGH, header, ParseNeighbour, func(n Neighbour) bool { return n.Link == link })
}

// FDB returns a VXLAN device's forwarding database.
func (c *Conn) FDB(link int32) ([]Neighbour, error) {
	// The kernel filters by link only when it is asked with a link header.
	header := make([]byte, unix.SizeofIfInfomsg)
	header[0] = unix.AF_BRIDGE
	native.PutUint32(header[4:], uint32(link))
	return collect(c, unix.RTM_GETNEIGH, header, ParseNeighbour, func(n Neighbour) bool { return n.Link == link })
}
