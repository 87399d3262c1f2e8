// Package inet makes the IP family data, so that one code path serves both.
package inet

import (
	"net"
	"net/netip"
	"slices"
)

// Family indexes whatever exists once per IP family.
type Family int

// The families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both, IPv4 first.
var Families = [2]Family{IPv4, IPv6}

// FamilyOf returns a's family.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return IPv4
	}
	return IPv6
}

// Other returns the other family.
func (f Family) Other() Family { return 1 - f }

func (f Family) String() string { return [2]string{"IPv4", "IPv6"}[f] }

// EtherType returns the type of the frames that carry the family.
func (f Family) EtherType() uint16 { return [2]uint16{0x0800, 0x86dd}[f] }

// Pair holds at most one address of each family.
type Pair [2]netip.Addr

// PairOf takes the first address of each family.
func PairOf(addrs ...netip.Addr) Pair {
	var p Pair
	for _, a := range slices.Backward(addrs) {
		if a.IsValid() {
			p[FamilyOf(a)] = a
		}
	}
	return p
}

// List returns the addresses that are set.
func (p Pair) List() []netip.Addr {
	return slices.DeleteFunc(p[:], func(a netip.Addr) bool { return !a.IsValid() })
}

// MAC is an Ethernet address.
type MAC [6]byte

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// LinkLocal returns the IPv6 address that the kernel would derive from m.
func (m MAC) LinkLocal() netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]})
}

// IsLinkLocal6 reports whether a is in fe80::/10.
func IsLinkLocal6(a netip.Addr) bool { return a.Is6() && a.IsLinkLocalUnicast() }

// Single returns the prefix that holds only a.
func Single(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

// Contains reports whether one of the prefixes holds a.
func Contains(prefixes []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(a) })
}

// Covers reports whether one of the prefixes holds all of inner.
func Covers(prefixes []netip.Prefix, inner netip.Prefix) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Bits() <= inner.Bits() && p.Contains(inner.Addr()) })
}

// First returns the first prefix of a family, or the zero Prefix.
func First(prefixes []netip.Prefix, f Family) netip.Prefix {
	for _, p := range prefixes {
		if FamilyOf(p.Addr()) == f {
			return p
		}
	}
	return netip.Prefix{}
}
