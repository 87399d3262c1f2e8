package bridge

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// bridgeAlias starts the alias that remembers the bridge's MAC. Running pods
// have that MAC cached, so a change to it is undone.
const bridgeAlias = "k3snet gateway "

// Bridge is what the bridge and its ports should be.
type Bridge struct {
	Name string
	MTU  int
	// Gateways are the bridge's addresses, with their subnets' lengths.
	Gateways                     []netip.Prefix
	Hairpin, Promiscuous, BigTCP bool
	// OtherNetwork, if set, picks the veths of ours that forbid renumbering.
	OtherNetwork func(veth string) bool
}

// EnsureBridge makes the bridge what b says, and writes nothing if it is. The
// MTU of a working bridge is left to FitBridge. Several processes may call it at once.
func (c *Conn) EnsureBridge(b Bridge) (l Link, changed bool, err error) {
	if l, err = c.Get(b.Name); IsGone(err) {
		changed = true
		// The MTU follows separately: only then does the kernel keep it.
		err = c.create(b.Name, "bridge", nil, attr(unix.IFLA_ADDRESS, DeriveMAC(b.Gateways[0].Addr())))
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return l, false, fmt.Errorf("create bridge %s: %w", b.Name, err)
		}
		l, err = c.Get(b.Name)
	}
	if err != nil {
		return l, changed, err
	}
	if l.Kind != "bridge" {
		return Link{}, false, fmt.Errorf("%s exists and is not a bridge: delete it, or choose another bridge name", b.Name)
	}
	have, err := c.Addresses(l)
	if err != nil {
		return l, changed, err
	}
	stale := slices.DeleteFunc(slices.Clone(have), func(p netip.Prefix) bool {
		return p.Addr().IsLinkLocalUnicast() || slices.Contains(b.Gateways, p)
	})
	if len(stale) > 0 {
		if err := c.refuseShared(l, b, stale[0]); err != nil {
			return Link{}, false, err
		}
	}
	set, setErr := c.configureBridge(&l, b)
	addressed, addrErr := c.addressBridge(l, b, have, stale)
	return l, changed || set || addressed, errors.Join(setErr, addrErr)
}

// refuseShared keeps renumbering from cutting off the host or another network.
func (c *Conn) refuseShared(bridge Link, b Bridge, other netip.Prefix) error {
	links, _, err := c.List()
	var foreign []string
	for _, l := range links {
		// On a bridge that we have taken on, another plugin's pods are ours too.
		ours := l.Kind == "veth" && (IsPodName(l.Name) || bridge.IsOurBridge() && strings.HasPrefix(l.Name, vethPrefix))
		if l.Master == bridge.Index && (!ours || b.OtherNetwork != nil && b.OtherNetwork(l.Name)) {
			foreign = append(foreign, l.Name)
		}
	}
	if len(foreign) == 0 {
		return err
	}
	return fmt.Errorf("bridge %s has the address %s and %d ports of another network (%s), so it cannot become the gateway %v: delete those pods, or choose another bridge name",
		bridge.Name, other, len(foreign), strings.Join(foreign[:min(len(foreign), 5)], ", "), b.Gateways)
}

func (c *Conn) configureBridge(l *Link, b Bridge) (bool, error) {
	var parts [][]byte
	text, marked := strings.CutPrefix(l.Alias, bridgeAlias)
	mac, err := net.ParseMAC(text)
	if marked = marked && err == nil && len(mac) == 6; !marked {
		if mac = l.MAC; bytes.Equal(mac, make([]byte, 6)) {
			mac = DeriveMAC(b.Gateways[0].Addr())
		}
		parts = append(parts, attr(unix.IFLA_IFALIAS, []byte(bridgeAlias+mac.String())))
	}
	if !marked || !bytes.Equal(mac, l.MAC) {
		// Once set, even to what it was, the MAC no longer follows the ports.
		parts = append(parts, attr(unix.IFLA_ADDRESS, mac))
	}
	// On its own and first, since the IPv6 settings come and go with the MTU.
	resized := l.MTU < b.leastMTU() || !marked && !l.Up() && l.MTU != b.MTU
	if resized {
		if err := c.SetMTU(l, b.MTU); err != nil {
			return false, err
		}
	}
	if l.skipsNetfilter || l.stp {
		parts = append(parts, linkInfo("bridge", slices.Concat(attrInt(unix.IFLA_BR_STP_STATE, 0),
			attrBool(unix.IFLA_BR_NF_CALL_IPTABLES, true), attrBool(unix.IFLA_BR_NF_CALL_IP6TABLES, true))))
	}
	if big := l.bigTCP(b.BigTCP); big != nil {
		parts = append(parts, big)
	}
	// A pod must not be able to advertise itself as the node's router.
	var changed bool
	var raErr error
	if l.acceptsRA || resized {
		changed, raErr = SetSysctl(conf6(l.Name, "accept_ra"), "0")
	}
	if len(parts) == 0 && l.Up() && l.Promiscuous() == b.Promiscuous {
		return changed || resized, raErr
	}
	if !l.Up() {
		_ = c.set(*l, attr(unix.IFLA_AF_SPEC, noLinkLocal())) // fails where there is no IPv6
	}
	flags := uint32(unix.IFF_UP)
	if b.Promiscuous {
		flags |= unix.IFF_PROMISC
	}
	l.MAC = mac
	return true, errors.Join(raErr, c.setFlags(*l, flags, unix.IFF_UP|unix.IFF_PROMISC, parts...))
}

func (c *Conn) addressBridge(l Link, b Bridge, have, stale []netip.Prefix) (changed bool, err error) {
	var errs []error
	// The old go first: a new IPv4 address in the same subnet would go with them.
	for _, p := range stale {
		changed, have = true, nil
		errs = append(errs, c.deleteAddress(l, p))
	}
	if changed {
		if have, err = c.Addresses(l); err != nil {
			return true, err
		}
	}
	for _, gateway := range b.Gateways {
		want := []netip.Prefix{gateway}
		if gateway.Addr().Is6() && !slices.ContainsFunc(have, isLinkLocal6) {
			_, err := SetSysctl(conf6(l.Name, "disable_ipv6"), "0")
			errs = append(errs, err)
			want = append(want, linkLocal(l.MAC))
		}
		for _, p := range want {
			if !slices.Contains(have, p) {
				changed = true
				errs = append(errs, c.addAddress(l, p))
			}
		}
		if c.routeTo(neighbourOf(gateway)).Index != l.Index {
			added, err := c.addSubnetRoute(l, gateway)
			changed = changed || added
			errs = append(errs, err)
		}
	}
	return changed, errors.Join(errs...)
}

// neighbourOf returns another host address of the gateway's subnet.
func neighbourOf(gateway netip.Prefix) netip.Addr {
	a := gateway.Masked().Addr().Next()
	if a == gateway.Addr() {
		return a.Next()
	}
	return a
}

// FitBridge gives the bridge the least MTU of its ports among links, or b's if
// it has none. It must not go below its pods' MTU even when b's does: bridge
// netfilter drops the fragments that are larger than the bridge's.
func (c *Conn) FitBridge(b Bridge, links []Link) (changed bool, err error) {
	bridge, err := c.Get(b.Name)
	if err != nil {
		return false, err
	}
	mtu := 0
	for _, l := range links {
		if l.Master == bridge.Index && (mtu == 0 || l.MTU < mtu) {
			mtu = l.MTU
		}
	}
	if mtu = max(cmp.Or(mtu, b.MTU), b.leastMTU()); mtu == bridge.MTU {
		return false, nil
	}
	return true, c.SetMTU(&bridge, mtu)
}

// leastMTU keeps one small port from costing every pod its IPv6 gateway.
func (b Bridge) leastMTU() int {
	if slices.ContainsFunc(b.Gateways, func(p netip.Prefix) bool { return p.Addr().Is6() }) {
		return MinMTU6
	}
	return 0
}

// SetMTU sets a link's MTU.
func (c *Conn) SetMTU(l *Link, mtu int) error {
	l.MTU = mtu
	return c.set(*l, attrInt(unix.IFLA_MTU, mtu))
}

// MinMTU6 is the MTU below which a link loses IPv6.
const MinMTU6 = 1280

// EnsurePort makes a veth a working port of the bridge, with the given mark.
func (c *Conn) EnsurePort(bridge Link, b Bridge, port Link, mark Mark) (changed bool, err error) {
	if port.Master != bridge.Index || !port.Up() {
		changed = true
		if port.Master != bridge.Index {
			port.Hairpin = false
		}
		if err := c.setUp(port, attrInt(unix.IFLA_MASTER, bridge.Index)); err != nil {
			return true, err
		}
	}
	big := port.bigTCP(b.BigTCP)
	if port.Hairpin == b.Hairpin && port.Alias == mark.alias() && big == nil {
		return changed, nil
	}
	return true, c.set(port, big, attr(unix.IFLA_IFALIAS, []byte(mark.alias())),
		attr(unix.IFLA_LINKINFO, attrString(unix.IFLA_INFO_SLAVE_KIND, "bridge"),
			attr(unix.IFLA_INFO_SLAVE_DATA, attrBool(unix.IFLA_BRPORT_MODE, b.Hairpin))))
}

// Announce makes a link tell its neighbours which MAC its addresses are at.
// The kernel does that when the MAC is set, even to what it was.
func (c *Conn) Announce(l Link) error {
	return errors.Join(writeSysctl(conf4(l.Name, "arp_notify"), "1"), writeSysctl(conf6(l.Name, "ndisc_notify"), "1"),
		c.set(l, attr(unix.IFLA_ADDRESS, l.MAC)))
}

// IsOurBridge reports whether EnsureBridge made or adopted l.
func (l Link) IsOurBridge() bool {
	return l.Kind == "bridge" && strings.HasPrefix(l.Alias, bridgeAlias)
}
