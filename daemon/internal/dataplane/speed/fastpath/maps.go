package fastpath

import (
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
)

// These mirror bpf/state.h, and a test compares the layouts. Byte arrays hold
// network order.

const (
	firstDoorTag = 4
	maxDoors     = 4096
)

type kind uint32

const (
	kindPod kind = iota + 1
	kindTunnel
	kindUplink
)

type doorEntry struct {
	Ifindex uint32
	Kind    kind
}

type address [16]byte

type tunnel struct {
	Local   address
	Ifindex uint32
	VNI     [4]byte
	MaxLen  uint32
	Port    [2]byte
	MAC     [6]byte
}

type settings struct {
	Generation, Bridge, AnyDirect uint32
	OnTrial, HZ                   uint32
	PortMin, PortRange            uint32
	Tunnels                       [2]tunnel
}

type vtepKey struct {
	MAC [6]byte
	V6  uint16
}

type vtep struct {
	Remote address
	_      [64]byte // what the programs learn
}

type prefixKey struct {
	Bits, V6 uint32
	Addr     address
}

func addressOf(a netip.Addr) (out address) {
	copy(out[:], a.AsSlice())
	return out
}

func prefixKeyOf(p netip.Prefix) prefixKey {
	return prefixKey{Bits: 32 + uint32(p.Bits()), V6: uint32(inet.FamilyOf(p.Addr())), Addr: addressOf(p.Masked().Addr())}
}
