package rtnl

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

func appendAttribute(b []byte, kind uint16, value []byte) []byte {
	b = native.AppendUint16(native.AppendUint16(b, uint16(unix.NLA_HDRLEN+len(value))), kind)
	padding := -len(value) & 3
	return append(append(b, value...), make([]byte, padding)...)
}

func appendUint32(b []byte, kind uint16, value uint32) []byte {
	var encoded [4]byte
	native.PutUint32(encoded[:], value)
	return appendAttribute(b, kind, encoded[:])
}

// attribute encodes one attribute. Nested attributes are its parts.
func attribute(kind uint16, parts ...[]byte) []byte {
	return appendAttribute(nil, kind, slices.Concat(parts...))
}

func intAttribute(kind uint16, value int) []byte { return appendUint32(nil, kind, uint32(value)) }

func stringAttribute(kind uint16, value string) []byte {
	return attribute(kind, []byte(value), []byte{0})
}

func boolAttribute(kind uint16, on bool) []byte {
	if on {
		return attribute(kind, []byte{1})
	}
	return attribute(kind, []byte{0})
}

// The readers take a value that is too short for zero.

func u32(b []byte) uint32 {
	if len(b) < 4 {
		return 0
	}
	return native.Uint32(b)
}

func intOf(b []byte) int { return int(int32(u32(b))) }

func isSet(b []byte) bool { return len(b) > 0 && b[0] != 0 }

func addrOf(b []byte) netip.Addr {
	a, _ := netip.AddrFromSlice(b)
	return a
}

func family(a netip.Addr) uint8 {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
