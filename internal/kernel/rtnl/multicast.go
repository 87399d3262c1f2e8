package rtnl

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Membership is a port's place in a multicast group, as its bridge has overheard it.
type Membership struct {
	Port  int
	Group netip.Addr
}

// Memberships returns those of a bridge's ports. The bridge's own are left out.
func (c *Conn) Memberships(bridge int) (all []Membership, _ error) {
	// From linux/if_bridge.h: struct br_port_msg, and MDBA_MDB, MDBA_MDB_ENTRY and MDBA_MDB_ENTRY_INFO, which are all 1.
	const header, nested = 8, 1
	var walk func(data []byte, depth int) []Membership
	walk = func(data []byte, depth int) (found []Membership) {
		if depth == 3 {
			return parseMembership(data, bridge)
		}
		for kind, value := range kernel.Attributes(data, 0) {
			if kind == nested {
				found = append(found, walk(value, depth+1)...)
			}
		}
		return found
	}
	request := append([]byte{unix.AF_BRIDGE}, make([]byte, header-1)...)
	parts, err := list(c, query{kind: unix.RTM_GETMDB, body: request}, func(body []byte) ([]Membership, bool) {
		if len(body) < header || intOf(body[4:]) != bridge {
			return nil, false
		}
		return walk(body[header:], 0), true
	})
	if err != nil {
		return nil, fmt.Errorf("list the bridge's multicast groups: %w", err)
	}
	for _, part := range parts {
		all = append(all, part...)
	}
	return all, nil
}

// parseMembership reads a struct br_mdb_entry.
func parseMembership(entry []byte, bridge int) []Membership {
	const address, protocol = 8, 24
	if len(entry) < protocol+2 || intOf(entry) == bridge {
		return nil
	}
	size := map[uint16]int{unix.ETH_P_IP: 4, unix.ETH_P_IPV6: 16}[binary.BigEndian.Uint16(entry[protocol:])]
	if size == 0 {
		return nil
	}
	return []Membership{{intOf(entry), addrOf(entry[address : address+size])}}
}

// IsFlooding reports whether n is one of the forwarding entries of a multicast MAC, which can have many.
func (n Neighbour) IsFlooding() bool { return n.FDB && n.MAC[0]&1 != 0 }

// SetFlooding adds or removes one such entry, and leaves the others of its MAC.
func (c *Conn) SetFlooding(n Neighbour, present bool) error {
	kind, body := n.encode(nil, !present)
	var flags netlink.HeaderFlags
	if present {
		flags = netlink.Create | netlink.Append
	}
	err := c.change(kind, flags, body)
	if err != nil && (present || !IsGone(err) && !errors.Is(err, unix.ENOENT)) {
		return fmt.Errorf("%s: %w", n, err)
	}
	return nil
}

// Snooping has a bridge note which groups its ports join.
func Snooping() Setting {
	return setting(linkInfo("bridge", boolAttribute(unix.IFLA_BR_MCAST_SNOOPING, true)))
}

// From linux/if_bridge.h: MDB_RTR_TYPE_TEMP_QUERY, which is the default, and MDB_RTR_TYPE_PERM.
const routerIfQuerying, routerAlways = 1, 2

// TakeGroups sets Link.TakesGroups.
func TakeGroups(always bool) Setting {
	mode := map[bool]byte{false: routerIfQuerying, true: routerAlways}[always]
	return setting(linkInfo("bridge", attribute(unix.IFLA_BR_MCAST_ROUTER, []byte{mode})))
}

func takesGroups(bridge []byte) bool {
	for kind, v := range kernel.Attributes(bridge, 0) {
		if kind == unix.IFLA_BR_MCAST_ROUTER {
			return len(v) == 1 && v[0] == routerAlways
		}
	}
	return false
}
