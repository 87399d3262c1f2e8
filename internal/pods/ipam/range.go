package ipam

import (
	"fmt"
	"math"
	"math/big"
	"net/netip"
	"slices"
)

// Range is the addresses of one family that pods may get: First to Last,
// without the gateway.
type Range struct {
	Subnet               netip.Prefix
	First, Last, Gateway netip.Addr
}

// Complete checks r and fills in what is unset, as host-local does.
func (r Range) Complete() (Range, error) {
	base := r.Subnet.Addr()
	switch {
	case !r.Subnet.IsValid() || base.Is4In6():
		return r, fmt.Errorf("%s is not an IPv4 or IPv6 range", r.Subnet)
	case r.Subnet != r.Subnet.Masked():
		return r, fmt.Errorf("%s has host bits set: write %s", r.Subnet, r.Subnet.Masked())
	case base.BitLen()-r.Subnet.Bits() < 2:
		return r, fmt.Errorf("%s is too small: a gateway and a pod need at least 4 addresses", r.Subnet)
	case base.IsUnspecified() || base.IsLoopback() || base.IsMulticast() || base.Is6() && base.IsLinkLocalUnicast():
		return r, fmt.Errorf("%s is not a unicast range that pods can use", r.Subnet)
	}
	bytes := base.AsSlice()
	for bit := r.Subnet.Bits(); bit < base.BitLen(); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	first := base.Next()
	last, _ := netip.AddrFromSlice(bytes)
	if last.Is4() {
		last = last.Prev() // the broadcast address
	}
	for _, field := range []struct {
		name     string
		addr     *netip.Addr
		fallback netip.Addr
	}{{"rangeStart", &r.First, first}, {"rangeEnd", &r.Last, last}, {"gateway", &r.Gateway, first}} {
		if !field.addr.IsValid() {
			*field.addr = field.fallback
		}
		if a := *field.addr; !r.Subnet.Contains(a) || a.Less(first) || last.Less(a) {
			return r, fmt.Errorf("%s %s is not a host address of %s", field.name, a, r.Subnet)
		}
	}
	if r.Last.Less(r.First) || r.Size() == 0 {
		return r, fmt.Errorf("%s to %s leaves no address for a pod", r.First, r.Last)
	}
	return r, nil
}

// Contains reports whether a pod may get a.
func (r Range) Contains(a netip.Addr) bool { return r.spans(a) && a != r.Gateway }

func (r Range) spans(a netip.Addr) bool {
	return r.Subnet.Contains(a) && !a.Less(r.First) && !r.Last.Less(a)
}

// Size is the number of pods that fit, or MaxUint64 if it is more.
func (r Range) Size() uint64 {
	n := new(big.Int).SetBytes(r.Last.AsSlice())
	n.Sub(n, new(big.Int).SetBytes(r.First.AsSlice()))
	if !r.spans(r.Gateway) {
		n.Add(n, big.NewInt(1))
	}
	if !n.IsUint64() {
		return math.MaxUint64
	}
	return n.Uint64()
}

// Overlaps reports whether two complete ranges share an address.
func (r Range) Overlaps(o Range) bool { return r.spans(o.First) || o.spans(r.First) }

// Pool is some ranges of one family, from which a pod gets one address.
type Pool []Range

// Contains reports whether a pod may get a.
func (p Pool) Contains(a netip.Addr) bool { return p.RangeOf(a).Contains(a) }

// RangeOf returns the range that a lies in, or the zero Range.
func (p Pool) RangeOf(a netip.Addr) Range {
	if i := p.index(a); i >= 0 {
		return p[i]
	}
	return Range{}
}

func (p Pool) index(a netip.Addr) int {
	return slices.IndexFunc(p, func(r Range) bool { return r.spans(a) })
}

// after returns the address that follows a in round-robin order.
func (p Pool) after(a netip.Addr) netip.Addr {
	if i := p.index(a); i < 0 || a == p[i].Last {
		return p[(i+1)%len(p)].First
	}
	return a.Next()
}

func (p Pool) exhausted() error {
	var size uint64
	for _, r := range p {
		size += r.Size()
	}
	if len(p) > 1 {
		return fmt.Errorf("%w in the %d ranges from %s on: all %d are held by pods", ErrExhausted, len(p), p[0].First, size)
	}
	return fmt.Errorf("%w in %s: all %d are held by pods", ErrExhausted, p[0].Subnet, size)
}
