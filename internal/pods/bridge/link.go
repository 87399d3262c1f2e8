package bridge

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// Kernel constants that package unix lacks.
const (
	vethInfoPeer    = 1
	portForwarding  = 3
	addrGenModeNone = 1
	skipStats       = 1 << 3

	// Places in a link's list of sysctl values.
	confForwarding, confAcceptRA, confDisableIPv6 = 0, 3, 26
)

// The GSO and GRO sizes with and without BIG TCP.
const (
	bigTCPSize = 192 << 10
	usualSize  = 64 << 10
)

// Link is a network device as the kernel reports it.
type Link struct {
	Index, Master, MTU int
	Name, Alias, Kind  string
	MAC                net.HardwareAddr
	// Qdisc is the kind of the root queueing discipline.
	Qdisc   string
	Hairpin bool
	// Peer is the index of a veth's far end. NetNSID identifies that end's
	// namespace, and is negative if it is this one.
	Peer, NetNSID int

	flags            uint32
	blocked          bool // it is a port, and does not forward
	stp              bool
	skipsNetfilter   bool
	gsoSize, tsoSize int
	// These save reading sysctls, whose lookup slows with every namespace.
	hasIPv6, ipv6Off, acceptsRA bool
	forwards4, forwards6        bool
}

// Up reports whether the link is administratively up.
func (l Link) Up() bool { return l.flags&unix.IFF_UP != 0 }

// Promiscuous reports whether the link was set promiscuous. A running packet
// capture does not count.
func (l Link) Promiscuous() bool { return l.flags&unix.IFF_PROMISC != 0 }

func (l Link) running() bool { return l.flags&unix.IFF_RUNNING != 0 }

// IsGone reports whether err says that a link does not exist.
func IsGone(err error) bool { return errors.Is(err, unix.ENODEV) }

func linkHeader(index int, flags, mask uint32) []byte {
	b := make([]byte, unix.SizeofIfInfomsg)
	native.PutUint32(b[4:], uint32(index))
	native.PutUint32(b[8:], flags)
	native.PutUint32(b[12:], mask)
	return b
}

func parseLink(b []byte) Link {
	l := Link{Index: int(u32(b[4:])), flags: u32(b[8:]), NetNSID: -1}
	for kind, v := range attrs(b, unix.SizeofIfInfomsg) {
		switch kind {
		case unix.IFLA_IFNAME:
			l.Name = unix.ByteSliceToString(v)
		case unix.IFLA_IFALIAS:
			l.Alias = unix.ByteSliceToString(v)
		case unix.IFLA_QDISC:
			l.Qdisc = unix.ByteSliceToString(v)
		case unix.IFLA_ADDRESS:
			l.MAC = slices.Clone(v)
		case unix.IFLA_MTU:
			l.MTU = int(u32(v))
		case unix.IFLA_MASTER:
			l.Master = int(u32(v))
		case unix.IFLA_LINK:
			l.Peer = int(u32(v))
		case unix.IFLA_LINK_NETNSID:
			l.NetNSID = int(int32(u32(v)))
		case unix.IFLA_GSO_MAX_SIZE:
			l.gsoSize = int(u32(v))
		case unix.IFLA_TSO_MAX_SIZE:
			l.tsoSize = int(min(u32(v), bigTCPSize))
		case unix.IFLA_LINKINFO:
			l.parseInfo(v)
		case unix.IFLA_AF_SPEC:
			l.parseSysctls(v)
		}
	}
	return l
}

func (l *Link) parseSysctls(families []byte) {
	for family, list := range attrs(families, 0) {
		for kind, v := range attrs(list, 0) {
			on := func(place int) bool { return u32(v[min(4*place, len(v)):]) != 0 }
			if family == unix.AF_INET && kind == unix.IFLA_INET_CONF {
				l.forwards4 = on(confForwarding)
			} else if family == unix.AF_INET6 && kind == unix.IFLA_INET6_CONF {
				l.hasIPv6, l.forwards6, l.acceptsRA, l.ipv6Off = true, on(confForwarding), on(confAcceptRA), on(confDisableIPv6)
			}
		}
	}
}

func (l *Link) parseInfo(info []byte) {
	var master string
	for kind, v := range attrs(info, 0) {
		switch {
		case kind == unix.IFLA_INFO_KIND:
			l.Kind = unix.ByteSliceToString(v)
		case kind == unix.IFLA_INFO_SLAVE_KIND:
			master = unix.ByteSliceToString(v)
		case kind == unix.IFLA_INFO_DATA && l.Kind == "bridge":
			for kind, v := range attrs(v, 0) {
				switch kind {
				case unix.IFLA_BR_STP_STATE:
					l.stp = u32(v) != 0
				case unix.IFLA_BR_NF_CALL_IPTABLES, unix.IFLA_BR_NF_CALL_IP6TABLES:
					l.skipsNetfilter = l.skipsNetfilter || !isSet(v)
				}
			}
		case kind == unix.IFLA_INFO_SLAVE_DATA && master == "bridge":
			for kind, v := range attrs(v, 0) {
				switch kind {
				case unix.IFLA_BRPORT_MODE:
					l.Hairpin = isSet(v)
				case unix.IFLA_BRPORT_STATE:
					l.blocked = len(v) == 0 || v[0] != portForwarding
				}
			}
		}
	}
}

// Get looks a link up by name.
func (c *Conn) Get(name string) (Link, error) {
	var l Link
	err := c.query(unix.RTM_GETLINK, 0, func(b []byte) { l = parseLink(b) },
		linkHeader(0, 0, 0), attrString(unix.IFLA_IFNAME, name), attrInt(unix.IFLA_EXT_MASK, skipStats))
	if err != nil {
		return Link{}, fmt.Errorf("link %s: %w", name, err)
	}
	return l, nil
}

// MayExist is false only if the kernel says that there is no such link.
func (c *Conn) MayExist(name string) bool {
	_, err := c.Get(name)
	return !IsGone(err)
}

// List returns all links. If complete is false, changes kept interrupting the
// dump, and a link's absence proves nothing.
func (c *Conn) List() (links []Link, complete bool, err error) {
	links, err = dump(c, unix.RTM_GETLINK, parseLink, linkHeader(0, 0, 0), attrInt(unix.IFLA_EXT_MASK, skipStats))
	if errors.Is(err, errInterrupted) {
		seen := map[int]bool{}
		return slices.DeleteFunc(links, func(l Link) bool {
			repeated := seen[l.Index]
			seen[l.Index] = true
			return repeated
		}), false, nil
	} else if err != nil {
		return nil, false, fmt.Errorf("list links: %w", err)
	}
	return links, true, nil
}

// set changes a link's attributes.
func (c *Conn) set(l Link, parts ...[]byte) error { return c.setFlags(l, 0, 0, parts...) }

// setUp changes a link's attributes and brings it up.
func (c *Conn) setUp(l Link, parts ...[]byte) error {
	return c.setFlags(l, unix.IFF_UP, unix.IFF_UP, parts...)
}

func (c *Conn) setFlags(l Link, flags, mask uint32, parts ...[]byte) error {
	if err := c.change(unix.RTM_NEWLINK, 0, linkHeader(l.Index, flags, mask), slices.Concat(parts...)); err != nil {
		return fmt.Errorf("configure link %s: %w", l.Name, err)
	}
	return nil
}

func (c *Conn) create(name, kind string, data []byte, parts ...[]byte) error {
	return c.change(unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL, linkHeader(0, 0, 0),
		attrString(unix.IFLA_IFNAME, name), slices.Concat(parts...), linkInfo(kind, data))
}

func linkInfo(kind string, data []byte) []byte {
	if data != nil {
		data = attr(unix.IFLA_INFO_DATA, data)
	}
	return attr(unix.IFLA_LINKINFO, attrString(unix.IFLA_INFO_KIND, kind), data)
}

// Delete deletes a link, if it still exists, and waits until the kernel is done.
func (c *Conn) Delete(l Link) error {
	if err := c.change(unix.RTM_DELLINK, 0, linkHeader(l.Index, 0, 0)); err != nil && !IsGone(err) {
		return fmt.Errorf("delete link %s: %w", l.Name, err)
	}
	return nil
}

// EnsureIFB returns the named IFB device, made and brought up if need be.
func (c *Conn) EnsureIFB(name string, mtu int) (Link, error) {
	if err := c.create(name, "ifb", nil, attrInt(unix.IFLA_MTU, mtu)); err != nil && !errors.Is(err, unix.EEXIST) {
		return Link{}, fmt.Errorf("create %s (the kernel needs the ifb module): %w", name, err)
	}
	l, err := c.Get(name)
	if err != nil || l.Up() {
		return l, err
	}
	_, _ = SetSysctl(conf6(name, "disable_ipv6"), "1") // only spares the node some routes
	return l, c.setUp(l)
}

// bigTCP returns the attributes that turn BIG TCP on or off, or nil if l is as
// wanted or cannot do it.
func (l Link) bigTCP(on bool) []byte {
	size := usualSize
	if on && l.tsoSize == bigTCPSize {
		size = bigTCPSize
	}
	if (size == bigTCPSize) == (l.gsoSize == bigTCPSize) {
		return nil
	}
	return slices.Concat(attrInt(unix.IFLA_GSO_MAX_SIZE, size), attrInt(unix.IFLA_GRO_MAX_SIZE, size),
		attrInt(unix.IFLA_GSO_IPV4_MAX_SIZE, size), attrInt(unix.IFLA_GRO_IPV4_MAX_SIZE, size))
}

// noLinkLocal stops the kernel from making a link-local address, which would
// be unusable for the second or two of duplicate address detection.
func noLinkLocal() []byte {
	return attr(unix.AF_INET6, attr(unix.IFLA_INET6_ADDR_GEN_MODE, []byte{addrGenModeNone}))
}
