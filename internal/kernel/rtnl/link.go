package rtnl

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Kernel constants that package unix lacks.
const (
	skipStats           = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	portForwarding      = 3      // BR_STATE_FORWARDING
	noLinkLocalLearning = 1 << 0 // BR_BOOLOPT_NO_LL_LEARN

	// Places in a link's list of sysctl values.
	confForwarding, confAcceptRA, confDisableIPv6 = 0, 3, 26
)

// Link is a network device as the kernel reports it.
type Link struct {
	Index, Master, MTU int
	// Kind is the driver's name, such as veth or vxlan. A physical link has none.
	Name, Alias, Kind string
	// MAC is zero if the link's address is of another length.
	MAC inet.MAC
	// Qdisc is the kind of the root queueing discipline.
	Qdisc string
	// Peer is the index of a veth's far end. NetNSID identifies that end's
	// namespace, and is negative if it is this one.
	Peer, NetNSID int

	// Up is what was asked for, and Running says that the link carries packets.
	Up, Running bool
	// Promiscuous is what was asked for. A packet capture does not count.
	Promiscuous        bool
	Ethernet, Loopback bool
	// FromBridge marks a bridge's notification about a port, which has no Kind.
	FromBridge bool
	// TakesGroups is set on a bridge that hands all multicast to the node, whoever has joined.
	TakesGroups bool

	Sizes Sizes
	// MaxTSO is the largest GSO size that the driver can take.
	MaxTSO uint32

	Sysctls Sysctls
	VXLAN   VXLAN
	Bridge  Bridge
	Port    Port
}

// Sizes are the largest packets that GSO and GRO make. One that the kernel lacks is zero.
type Sizes struct {
	GSO, GRO, GSOIPv4, GROIPv4 uint32
}

// Sysctls are those that come with a link, which spares reading them.
type Sysctls struct {
	Forwards                    [2]bool // by inet.Family
	HasIPv6, IPv6Off, AcceptsRA bool
}

// VXLAN holds the settings of a link of that kind.
type VXLAN struct {
	VNI, Port int
	Local     netip.Addr
	// Parent is the index of the link that it is bound to, if any.
	Parent        int
	GBP, Learning bool
}

// Bridge holds the settings of a link of that kind.
type Bridge struct {
	STP bool
	// SkipsNetfilter says that it does not itself ask for iptables, in some family.
	SkipsNetfilter bool
	// LearnsLinkLocal says that frames to 01:80:c2:00:00:0X, which pass no filter, move their source MAC to their port.
	LearnsLinkLocal bool
}

// Port holds the settings of a bridge's port.
type Port struct {
	Hairpin, Blocked bool
}

// IsGone reports whether err says that a link does not exist.
func IsGone(err error) bool { return errors.Is(err, unix.ENODEV) }

// ParseLink reads a link message.
func ParseLink(body []byte) (l Link, ok bool) {
	if len(body) < unix.SizeofIfInfomsg {
		return l, false
	}
	flags := u32(body[8:])
	l = Link{
		Index: intOf(body[4:]), NetNSID: -1, FromBridge: body[0] == unix.AF_BRIDGE,
		Up: flags&unix.IFF_UP != 0, Running: flags&unix.IFF_RUNNING != 0, Promiscuous: flags&unix.IFF_PROMISC != 0,
		Ethernet: native.Uint16(body[2:]) == unix.ARPHRD_ETHER, Loopback: flags&unix.IFF_LOOPBACK != 0,
	}
	for kind, v := range kernel.Attributes(body, unix.SizeofIfInfomsg) {
		switch kind {
		case unix.IFLA_IFNAME:
			l.Name = unix.ByteSliceToString(v)
		case unix.IFLA_IFALIAS:
			l.Alias = unix.ByteSliceToString(v)
		case unix.IFLA_QDISC:
			l.Qdisc = unix.ByteSliceToString(v)
		case unix.IFLA_ADDRESS:
			if len(v) == len(l.MAC) {
				l.MAC = inet.MAC(v)
			}
		case unix.IFLA_MTU:
			l.MTU = intOf(v)
		case unix.IFLA_MASTER:
			l.Master = intOf(v)
		case unix.IFLA_LINK:
			l.Peer = intOf(v)
		case unix.IFLA_LINK_NETNSID:
			l.NetNSID = intOf(v)
		case unix.IFLA_GSO_MAX_SIZE:
			l.Sizes.GSO = u32(v)
		case unix.IFLA_GRO_MAX_SIZE:
			l.Sizes.GRO = u32(v)
		case unix.IFLA_GSO_IPV4_MAX_SIZE:
			l.Sizes.GSOIPv4 = u32(v)
		case unix.IFLA_GRO_IPV4_MAX_SIZE:
			l.Sizes.GROIPv4 = u32(v)
		case unix.IFLA_TSO_MAX_SIZE:
			l.MaxTSO = u32(v)
		case unix.IFLA_LINKINFO:
			l.parseInfo(v)
		case unix.IFLA_AF_SPEC:
			l.Sysctls = parseSysctls(v)
		}
	}
	return l, true
}

func (l *Link) parseInfo(info []byte) {
	var masterKind string
	for kind, v := range kernel.Attributes(info, 0) {
		switch {
		case kind == unix.IFLA_INFO_KIND:
			l.Kind = unix.ByteSliceToString(v)
		case kind == unix.IFLA_INFO_SLAVE_KIND:
			masterKind = unix.ByteSliceToString(v)
		case kind == unix.IFLA_INFO_DATA && l.Kind == "vxlan":
			l.VXLAN = parseVXLAN(v)
		case kind == unix.IFLA_INFO_DATA && l.Kind == "bridge":
			l.Bridge, l.TakesGroups = parseBridge(v), takesGroups(v)
		case kind == unix.IFLA_INFO_SLAVE_DATA && masterKind == "bridge":
			l.Port = parsePort(v)
		}
	}
}

func parseSysctls(families []byte) (s Sysctls) {
	for family, attributes := range kernel.Attributes(families, 0) {
		for kind, values := range kernel.Attributes(attributes, 0) {
			on := func(place int) bool { return u32(values[min(4*place, len(values)):]) != 0 }
			switch {
			case family == unix.AF_INET && kind == unix.IFLA_INET_CONF:
				s.Forwards[inet.IPv4] = on(confForwarding)
			case family == unix.AF_INET6 && kind == unix.IFLA_INET6_CONF:
				s.Forwards[inet.IPv6] = on(confForwarding)
				s.HasIPv6, s.IPv6Off, s.AcceptsRA = true, on(confDisableIPv6), on(confAcceptRA)
			}
		}
	}
	return s
}

func parseVXLAN(data []byte) (x VXLAN) {
	for kind, v := range kernel.Attributes(data, 0) {
		switch kind {
		case unix.IFLA_VXLAN_ID:
			x.VNI = intOf(v)
		case unix.IFLA_VXLAN_PORT:
			if len(v) == 2 {
				x.Port = int(binary.BigEndian.Uint16(v))
			}
		case unix.IFLA_VXLAN_LOCAL, unix.IFLA_VXLAN_LOCAL6:
			x.Local = addrOf(v)
		case unix.IFLA_VXLAN_LINK:
			x.Parent = intOf(v)
		case unix.IFLA_VXLAN_GBP:
			x.GBP = true
		case unix.IFLA_VXLAN_LEARNING:
			x.Learning = isSet(v)
		}
	}
	return x
}

func parseBridge(data []byte) (b Bridge) {
	for kind, v := range kernel.Attributes(data, 0) {
		switch kind {
		case unix.IFLA_BR_STP_STATE:
			b.STP = u32(v) != 0
		case unix.IFLA_BR_NF_CALL_IPTABLES, unix.IFLA_BR_NF_CALL_IP6TABLES:
			b.SkipsNetfilter = b.SkipsNetfilter || !isSet(v)
		case unix.IFLA_BR_MULTI_BOOLOPT:
			b.LearnsLinkLocal = u32(v)&noLinkLocalLearning == 0
		}
	}
	return b
}

func parsePort(data []byte) (p Port) {
	for kind, v := range kernel.Attributes(data, 0) {
		switch kind {
		case unix.IFLA_BRPORT_MODE:
			p.Hairpin = isSet(v)
		case unix.IFLA_BRPORT_STATE:
			p.Blocked = len(v) == 0 || v[0] != portForwarding
		}
	}
	return p
}

// linkHeader is a struct ifinfomsg.
func linkHeader(index int, flags, mask uint32) []byte {
	b := make([]byte, unix.SizeofIfInfomsg)
	native.PutUint32(b[4:], uint32(index))
	native.PutUint32(b[8:], flags)
	native.PutUint32(b[12:], mask)
	return b
}

func linkQuery(index int, filter []byte) []byte {
	return slices.Concat(linkHeader(index, 0, 0), filter, intAttribute(unix.IFLA_EXT_MASK, skipStats))
}

// LinkByName looks a link up. IsGone tells whether there is none.
func (c *Conn) LinkByName(name string) (Link, error) {
	return c.link(name, linkQuery(0, stringAttribute(unix.IFLA_IFNAME, name)))
}

// LinkByIndex looks a link up. IsGone tells whether there is none.
func (c *Conn) LinkByIndex(index int) (Link, error) { return c.link(index, linkQuery(index, nil)) }

// FarLink returns a veth's far end. Like FarAddresses, it does not enter that end's namespace.
func (c *Conn) FarLink(veth Link) (Link, error) {
	if veth.NetNSID < 0 {
		return c.LinkByIndex(veth.Peer)
	}
	return c.link("at the far end of "+veth.Name, linkQuery(veth.Peer, intAttribute(unix.IFLA_TARGET_NETNSID, veth.NetNSID)))
}

func (c *Conn) link(nameOrIndex any, body []byte) (Link, error) {
	reply, err := c.ask(unix.RTM_GETLINK, 0, body)
	if err != nil {
		return Link{}, fmt.Errorf("link %v: %w", nameOrIndex, err)
	}
	l, ok := ParseLink(reply)
	if !ok {
		return Link{}, kernel.ErrMalformed
	}
	return l, nil
}

// MayExist is false only if the kernel says that there is no such link.
func (c *Conn) MayExist(name string) bool {
	_, err := c.LinkByName(name)
	return !IsGone(err)
}

// Links returns the links of one kind. The kernel does the filtering, so that
// pods coming and going rarely interrupt the dump.
func (c *Conn) Links(kind string) ([]Link, error) {
	q := query{kind: unix.RTM_GETLINK, body: linkQuery(0, linkInfo(kind)), counted: true}
	return list(c, q, func(body []byte) (Link, bool) {
		// The kernel ignores the filter while the kind's module is not loaded.
		l, ok := ParseLink(body)
		return l, ok && l.Kind == kind
	})
}

// AllLinks returns every link. Beside kernel.ErrInterrupted it returns each that it saw, once.
func (c *Conn) AllLinks() ([]Link, error) {
	links, err := list(c, query{kind: unix.RTM_GETLINK, body: linkQuery(0, nil)}, ParseLink)
	if err == nil {
		return links, nil
	}
	seen := map[int]bool{}
	return slices.DeleteFunc(links, func(l Link) bool {
		repeated := seen[l.Index]
		seen[l.Index] = true
		return repeated
	}), fmt.Errorf("list links: %w", err)
}

// ParseNetconf reads a notification of changed sysctls, and returns whose they
// are. A negative index stands for "all" or "default".
func ParseNetconf(body []byte) (link int, ok bool) {
	const header, ifindex = 4, 1 // struct netconfmsg, NETCONFA_IFINDEX
	for kind, v := range kernel.Attributes(body, header) {
		if kind == ifindex {
			return intOf(v), true
		}
	}
	return 0, false
}
