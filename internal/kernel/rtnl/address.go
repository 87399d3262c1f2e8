package rtnl

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Address is an address on a link.
type Address struct {
	// Prefix keeps its host bits.
	Prefix netip.Prefix
	// Peer is the far side of a point-to-point address. Prefix is then a single address.
	Peer netip.Prefix
	Link int
	// Flags are the kernel's IFA_F_ flags.
	Flags uint32
}

// ParseAddress reads an address message. ok is false unless it is about IP.
func ParseAddress(body []byte) (a Address, ok bool) {
	if len(body) < unix.SizeofIfAddrmsg || body[0] != unix.AF_INET && body[0] != unix.AF_INET6 {
		return a, false
	}
	a = Address{Link: intOf(body[4:]), Flags: uint32(body[2])}
	var local, far netip.Addr
	for kind, v := range kernel.Attributes(body, unix.SizeofIfAddrmsg) {
		switch kind {
		case unix.IFA_LOCAL:
			local = addrOf(v)
		case unix.IFA_ADDRESS:
			far = addrOf(v)
		case unix.IFA_FLAGS:
			a.Flags = u32(v)
		}
	}
	a.Prefix = netip.PrefixFrom(cmp.Or(far, local), int(body[1]))
	if local.IsValid() && local != a.Prefix.Addr() {
		a.Prefix, a.Peer = inet.Single(local), a.Prefix
	}
	return a, a.Prefix.IsValid()
}

// addressHeader is a struct ifaddrmsg.
func addressHeader(family uint8, bits, link int) []byte {
	return native.AppendUint32([]byte{family, uint8(bits), 0, 0}, uint32(link))
}

func (a Address) encode() []byte {
	far := cmp.Or(a.Peer, a.Prefix)
	b := addressHeader(family(far.Addr()), far.Bits(), a.Link)
	return appendAttribute(appendAttribute(b, unix.IFA_LOCAL, a.Prefix.Addr().AsSlice()), unix.IFA_ADDRESS, far.Addr().AsSlice())
}

// Addresses returns a link's addresses, IPv4 first; for index zero, those of all links.
func (c *Conn) Addresses(link int) ([]Address, error) { return c.addresses(link, nil) }

// FarAddresses returns the addresses at a veth's far end. It does not enter that
// end's namespace, and so needs only CAP_NET_ADMIN.
func (c *Conn) FarAddresses(veth Link) ([]Address, error) {
	if veth.NetNSID < 0 {
		return c.addresses(veth.Peer, nil)
	}
	return c.addresses(veth.Peer, intAttribute(unix.IFA_TARGET_NETNSID, veth.NetNSID))
}

func (c *Conn) addresses(link int, filter []byte) (all []Address, err error) {
	// One family at a time: a dump of all of them drops the filters' errors.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		// Any new link counts as a change, so in a burst of pods every try may be interrupted.
		q := query{kind: unix.RTM_GETADDR, body: append(addressHeader(family, 0, link), filter...), onePart: 16}
		found, err := list(c, q, func(body []byte) (Address, bool) {
			// A kernel without IPv6 answers with its other families, or refuses.
			a, ok := ParseAddress(body)
			return a, ok && body[0] == family
		})
		noIPv6 := family == unix.AF_INET6 && errors.Is(err, unix.EOPNOTSUPP)
		if err != nil && !noIPv6 {
			return nil, fmt.Errorf("list addresses: %w", err)
		}
		all = append(all, found...)
	}
	return all, nil
}

// AddAddress adds or updates an address. IPv6 ones get IFA_F_NODAD beside a.Flags:
// ours are unique by construction, and must be usable at once.
func (c *Conn) AddAddress(a Address) error {
	body := a.encode()
	if a.Prefix.Addr().Is6() {
		a.Flags |= unix.IFA_F_NODAD
	} else if a.Prefix.Bits() < 31 {
		broadcast := a.Prefix.Addr().AsSlice()
		for i, mask := range net.CIDRMask(a.Prefix.Bits(), 32) {
			broadcast[i] |= ^mask
		}
		body = appendAttribute(body, unix.IFA_BROADCAST, broadcast)
	}
	if err := c.change(unix.RTM_NEWADDR, netlink.Create|netlink.Replace, appendUint32(body, unix.IFA_FLAGS, a.Flags)); err != nil {
		return fmt.Errorf("add address %s: %w", a.Prefix, err)
	}
	return nil
}

// DeleteAddress removes an address, if it and its link are still there.
func (c *Conn) DeleteAddress(a Address) error {
	err := c.change(unix.RTM_DELADDR, 0, a.encode())
	if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) && !IsGone(err) {
		return fmt.Errorf("remove address %s: %w", a.Prefix, err)
	}
	return nil
}
