package bridge

import (
	"errors"
	"strings"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

const tagStart = "k3snet:"

// The GSO and GRO sizes with and without BIG TCP.
const (
	bigTCPSize = 192 << 10
	usualSize  = 64 << 10
)

// Tag says whose port a veth is. It is kept in the link's alias, where it
// outlives every file, and it is the last thing that an ADD writes: a port
// without one is still being set up, or is not ours.
type Tag struct {
	Bridge, IfName, ContainerID string
}

// No link name or container ID can hold a colon.
func (t Tag) alias() string { return tagStart + t.Bridge + ":" + t.IfName + ":" + t.ContainerID }

// TagOf returns a port's tag, if it has one.
func TagOf(l rtnl.Link) (Tag, bool) {
	rest, ok := strings.CutPrefix(l.Alias, tagStart)
	fields := strings.Split(rest, ":")
	if !ok || l.Kind != "veth" || len(fields) != 3 {
		return Tag{}, false
	}
	return Tag{Bridge: fields[0], IfName: fields[1], ContainerID: fields[2]}, true
}

// EnsurePort makes a veth a working port of the bridge, with the given tag.
func EnsurePort(c *rtnl.Conn, br rtnl.Link, cfg Config, port rtnl.Link, tag Tag) (changed bool, err error) {
	plugged := port.Master == br.Index
	if !plugged || !port.Up {
		changed = true
		if err := c.SetLink(port, rtnl.Master(br.Index), rtnl.Up(true)); err != nil {
			return true, err
		}
	}
	hairpin := plugged && port.Port.Hairpin // a new port starts without
	sizes := bigTCP(port, cfg.BigTCP)
	if hairpin == cfg.Hairpin && port.Alias == tag.alias() && sizes == nil {
		return changed, nil
	}
	return true, c.SetLink(port, append(sizes, rtnl.Alias(tag.alias()), rtnl.Hairpin(cfg.Hairpin))...)
}

// Announce makes a link tell its neighbours which MAC its addresses are at.
// The kernel does that when the MAC is set, even to what it was.
func Announce(c *rtnl.Conn, l rtnl.Link) error {
	return errors.Join(
		sysctl.SetIfPresent(sysctl.IPv4(l.Name, "arp_notify"), "1"),
		sysctl.SetIfPresent(sysctl.IPv6(l.Name, "ndisc_notify"), "1"),
		c.SetLink(l, rtnl.MAC(l.MAC)))
}

// bigTCP returns what turns BIG TCP on or off. It is nil if l is as wanted, or cannot do it.
func bigTCP(l rtnl.Link, on bool) []rtnl.Setting {
	wantsBig, isBig := on && l.MaxTSO >= bigTCPSize, l.Sizes.GSO == bigTCPSize
	if wantsBig == isBig {
		return nil
	}
	size := uint32(usualSize)
	if wantsBig {
		size = bigTCPSize
	}
	return []rtnl.Setting{rtnl.MaxSizes(rtnl.Sizes{GSO: size, GRO: size, GSOIPv4: size, GROIPv4: size})}
}
