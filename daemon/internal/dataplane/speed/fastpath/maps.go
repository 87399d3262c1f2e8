package fastpath

import (
	"errors"
	"net/netip"

	"github.com/cilium/ebpf"

	"k3snet.io/k3snet/internal/inet"
)

// These mirror bpf/state.h, and a test compares the layouts. Byte arrays hold
// network order.

const (
	firstDoorTag = 3
	maxDoors     = 4096
)

type kind uint32

const (
	kindPod kind = iota + 1
	kindTunnel
	kindUplink
)

type door struct {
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
	EstablishedMS, CloseMS        uint32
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

// syncMap brings m, and have with it, to want. It reports whether an entry was
// removed or replaced, and the last error.
func syncMap[K, V comparable](m *ebpf.Map, have, want map[K]V, value func(V) any) (stale bool, failed error) {
	for k, old := range have {
		if v, ok := want[k]; ok && v == old {
			continue
		}
		stale = true
		if err := m.Delete(k); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			failed = err
			continue
		}
		delete(have, k)
	}
	for k, v := range want {
		if _, ok := have[k]; ok {
			continue
		}
		if err := m.Put(k, value(v)); err != nil {
			failed = err
			continue
		}
		have[k] = v
	}
	return stale, failed
}
