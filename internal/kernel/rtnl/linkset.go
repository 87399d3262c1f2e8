package rtnl

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// Kernel constants that package unix lacks.
const (
	vethInfoPeer    = 1 // VETH_INFO_PEER
	addrGenModeNone = 1 // IN6_ADDR_GEN_MODE_NONE
)

// A Setting is one thing to give a link.
type Setting struct {
	flags, mask uint32
	attributes  []byte
}

func flag(bit uint32, on bool) Setting {
	if on {
		return Setting{flags: bit, mask: bit}
	}
	return Setting{mask: bit}
}

func setting(attributes ...[]byte) Setting { return Setting{attributes: slices.Concat(attributes...)} }

// Up brings a link up or down.
func Up(on bool) Setting { return flag(unix.IFF_UP, on) }

// Promiscuous turns that mode on or off.
func Promiscuous(on bool) Setting { return flag(unix.IFF_PROMISC, on) }

// Name renames a link. Before Linux 6.2 one that is up refuses, with EBUSY.
func Name(name string) Setting { return setting(stringAttribute(unix.IFLA_IFNAME, name)) }

// Alias sets the alias. An empty one removes it.
func Alias(alias string) Setting { return setting(attribute(unix.IFLA_IFALIAS, []byte(alias))) }

// MTU sets the MTU.
func MTU(mtu int) Setting { return setting(intAttribute(unix.IFLA_MTU, mtu)) }

// MAC sets the MAC.
func MAC(mac inet.MAC) Setting { return setting(attribute(unix.IFLA_ADDRESS, mac[:])) }

// Master makes a link a port of another, or of none for index zero.
func Master(index int) Setting { return setting(intAttribute(unix.IFLA_MASTER, index)) }

// MaxSizes sets those of the sizes that are not zero.
func MaxSizes(s Sizes) Setting {
	var b []byte
	kinds := [...]uint16{unix.IFLA_GSO_MAX_SIZE, unix.IFLA_GRO_MAX_SIZE, unix.IFLA_GSO_IPV4_MAX_SIZE, unix.IFLA_GRO_IPV4_MAX_SIZE}
	for i, size := range [...]uint32{s.GSO, s.GRO, s.GSOIPv4, s.GROIPv4} {
		if size != 0 {
			b = appendUint32(b, kinds[i], size)
		}
	}
	return setting(b)
}

// NoLinkLocal stops the kernel from making an IPv6 link-local address. It fails
// on a link without IPv6.
func NoLinkLocal() Setting {
	mode := attribute(unix.IFLA_INET6_ADDR_GEN_MODE, []byte{addrGenModeNone})
	return setting(attribute(unix.IFLA_AF_SPEC, attribute(unix.AF_INET6, mode)))
}

// Hairpin lets a bridge send a frame back through the port that it came from.
func Hairpin(on bool) Setting {
	return setting(attribute(unix.IFLA_LINKINFO, stringAttribute(unix.IFLA_INFO_SLAVE_KIND, "bridge"),
		attribute(unix.IFLA_INFO_SLAVE_DATA, boolAttribute(unix.IFLA_BRPORT_MODE, on))))
}

// FilteredBridge gives a bridge the zero Bridge: no STP, netfilter for both families, and no learning past it.
func FilteredBridge() Setting {
	valueAndMask := native.AppendUint32(native.AppendUint32(nil, noLinkLocalLearning), noLinkLocalLearning)
	return setting(linkInfo("bridge", intAttribute(unix.IFLA_BR_STP_STATE, 0), attribute(unix.IFLA_BR_MULTI_BOOLOPT, valueAndMask),
		boolAttribute(unix.IFLA_BR_NF_CALL_IPTABLES, true), boolAttribute(unix.IFLA_BR_NF_CALL_IP6TABLES, true)))
}

func linkInfo(kind string, data ...[]byte) []byte {
	info := stringAttribute(unix.IFLA_INFO_KIND, kind)
	if len(data) > 0 {
		info = append(info, attribute(unix.IFLA_INFO_DATA, data...)...)
	}
	return attribute(unix.IFLA_LINKINFO, info)
}

func linkRequest(index int, settings []Setting) []byte {
	var all Setting
	for _, s := range settings {
		all = Setting{all.flags | s.flags, all.mask | s.mask, append(all.attributes, s.attributes...)}
	}
	return append(linkHeader(index, all.flags, all.mask), all.attributes...)
}

// SetLink changes a link in one request. Of l it needs the index, and the name for errors.
func (c *Conn) SetLink(l Link, settings ...Setting) error {
	if err := c.change(unix.RTM_NEWLINK, 0, linkRequest(l.Index, settings)); err != nil {
		return fmt.Errorf("configure link %s: %w", l.Name, err)
	}
	return nil
}

// CreateLink makes a link of a kind that needs no settings of its own, such as
// bridge, ifb or wireguard. It returns the kernel's bare reason: EEXIST if the
// name is taken, and EOPNOTSUPP if it has no such kind.
func (c *Conn) CreateLink(name, kind string, settings ...Setting) error {
	return c.create(name, linkInfo(kind), settings)
}

// CreateVXLAN is CreateLink for a VXLAN device. EEXIST may also mean that another has its VNI and port.
func (c *Conn) CreateVXLAN(name string, x VXLAN, settings ...Setting) error {
	data := [][]byte{
		intAttribute(unix.IFLA_VXLAN_ID, x.VNI),
		attribute(unix.IFLA_VXLAN_PORT, binary.BigEndian.AppendUint16(nil, uint16(x.Port))),
		intAttribute(unix.IFLA_VXLAN_LINK, x.Parent),
		boolAttribute(unix.IFLA_VXLAN_LEARNING, x.Learning),
	}
	if x.Local.Is4() {
		data = append(data, attribute(unix.IFLA_VXLAN_LOCAL, x.Local.AsSlice()))
	} else if x.Local.Is6() {
		data = append(data, attribute(unix.IFLA_VXLAN_LOCAL6, x.Local.AsSlice()))
	}
	if x.GBP {
		data = append(data, attribute(unix.IFLA_VXLAN_GBP))
	}
	return c.create(name, linkInfo("vxlan", data...), settings)
}

// CreateVeth is CreateLink for a veth pair. The far end is made inside the
// namespace with that descriptor: moving it there would take twenty times as long.
func (c *Conn) CreateVeth(name, farName string, farNamespace, mtu int) error {
	// By default the kernel sets up, and later tears down, a pair of queues for every CPU.
	oneQueue := setting(intAttribute(unix.IFLA_NUM_TX_QUEUES, 1), intAttribute(unix.IFLA_NUM_RX_QUEUES, 1))
	far := linkRequest(0, []Setting{Name(farName), setting(intAttribute(unix.IFLA_NET_NS_FD, farNamespace)), MTU(mtu), oneQueue})
	return c.create(name, linkInfo("veth", attribute(vethInfoPeer, far)), []Setting{MTU(mtu), oneQueue})
}

func (c *Conn) create(name string, info []byte, settings []Setting) error {
	return c.change(unix.RTM_NEWLINK, netlink.Create|netlink.Excl, linkRequest(0, settings), Name(name).attributes, info)
}

// DeleteLink deletes a link, if it still exists, and waits until the kernel is done.
func (c *Conn) DeleteLink(l Link) error {
	return deleteError(l, c.change(unix.RTM_DELLINK, 0, linkHeader(l.Index, 0, 0)))
}

func deleteError(l Link, err error) error {
	if err == nil || IsGone(err) {
		return nil
	}
	return fmt.Errorf("delete link %s: %w", l.Name, err)
}
