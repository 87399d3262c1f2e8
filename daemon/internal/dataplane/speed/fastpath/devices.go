package fastpath

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/kernel/tc"
)

// settleTime is how long a new port is left alone. A chained plugin may yet
// shape it, and could not add its ingress qdisc beside a clsact one.
const settleTime = 2 * time.Second

// findings are a State as the kernel's devices allow it.
type findings struct {
	settings settings
	doors    map[int]device
	result   Result
	// bridge is zero if its ports are left to the kernel.
	bridge int
}

// find looks for the devices that can serve want.
func (f *FastPath) find(want State) (*findings, error) {
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	links, err := conn.AllLinks()
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	controls, err := ourFilters.Controls()
	if err != nil {
		return nil, err
	}
	ipsec, err := tc.HasIPsec()
	if err != nil {
		return nil, err
	}
	found := &findings{doors: map[int]device{}}
	found.settings, err = settingsOf(want)
	if err != nil {
		return nil, err
	}
	for _, l := range links {
		found.considerLink(want, l, controls[l.Index], ipsec)
	}
	f.seen = found.considerPorts(links, controls, f.seen)
	return found, nil
}

// settingsOf fills in all but the devices.
func settingsOf(want State) (s settings, _ error) {
	var portMax uint32
	ports, err := sysctl.Get("ipv4/ip_local_port_range")
	if err == nil {
		_, err = fmt.Sscan(ports, &s.PortMin, &portMax)
	}
	if err != nil {
		return s, fmt.Errorf("reading the range of local ports: %w", err)
	}
	// The coarse clock moves once a jiffy.
	var jiffy unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &jiffy); err != nil {
		return s, fmt.Errorf("reading the kernel's tick: %w", err)
	}
	s.PortRange, s.HZ = portMax-s.PortMin, uint32(time.Second.Nanoseconds()/jiffy.Nano())
	if want.AnyDirect {
		s.AnyDirect = 1
	}
	if want.OnTrial {
		s.OnTrial = 1
	}
	return s, nil
}

func (found *findings) add(l rtnl.Link, k kind, c tc.Control) {
	found.doors[l.Index] = device{kind: k, name: l.Name, filters: c.Ours, clsact: c.Clsact}
}

// considerLink takes l on if it is the bridge, a tunnel or an uplink.
func (found *findings) considerLink(want State, l rtnl.Link, c tc.Control, ipsec bool) {
	limit := func(what string) { found.result.Limits = append(found.result.Limits, l.Name+" "+what) }
	i := slices.IndexFunc(want.Tunnels, func(t Tunnel) bool { return t.Index == l.Index })
	isBridge, isTunnel, isUplink := l.Name == want.Bridge, i >= 0, slices.Contains(want.Uplinks, l.Index)
	if isBridge {
		found.settings.Bridge = uint32(l.Index)
	}
	switch {
	case !isBridge && !isTunnel && !isUplink:
	case c.Ingress, c.Egress && !isUplink:
		limit("is left to the kernel: it has traffic control")
	case isBridge:
		found.bridge = l.Index
	case isTunnel && l.Kind == "vxlan":
		found.add(l, kindTunnel, c)
		if t := want.Tunnels[i]; t.DeviceOnly || l.VXLAN.GBP {
			limit("does its own encapsulation: it has GBP on or checksum offload off")
		} else if t.Local.IsValid() {
			found.settings.Tunnels[inet.FamilyOf(t.Local)] = tunnelOf(l, t)
		}
	case !l.Ethernet:
		limit("is left to the kernel: it is not Ethernet")
	case ipsec:
		// The hooks cannot tell a decrypted packet from a forged one.
		limit("is left to the kernel: the node has IPsec policies")
	case !isTunnel:
		found.add(l, kindUplink, c)
	}
}

// considerPorts takes on the bridge's ports that have settled. before says when
// each was first listed, and so does the result.
func (found *findings) considerPorts(links []rtnl.Link, controls map[int]tc.Control, before map[int]time.Time) map[int]time.Time {
	now, seen := time.Now(), map[int]time.Time{}
	for _, l := range links {
		isPort := l.Master != 0 && l.Master == found.bridge
		// Only a veth whose peer is in another namespace can be redirected to.
		if !isPort || l.Kind != "veth" || l.NetNSID < 0 {
			continue
		}
		seen[l.Index] = cmp.Or(before[l.Index], now)
		switch c, wait := controls[l.Index], settleTime-now.Sub(seen[l.Index]); {
		case c.Ingress || c.Egress:
			found.result.Shaped++
		case wait > 0 && c.Ours == 0:
			found.result.Again = max(found.result.Again, wait)
		default:
			found.add(l, kindPod, c)
		}
	}
	return seen
}

func tunnelOf(dev rtnl.Link, t Tunnel) tunnel {
	out := tunnel{Local: addressOf(t.Local), Ifindex: uint32(dev.Index), MaxLen: 0xffff, MAC: dev.MAC}
	// The device's GSO limits are raised only where BIG TCP works in tunnels.
	if limit := min(dev.Sizes.GSO, dev.Sizes.GSOIPv4); limit > 1<<16 {
		out.MaxLen = limit
	}
	binary.BigEndian.PutUint32(out.VNI[:], uint32(dev.VXLAN.VNI)<<8)
	binary.BigEndian.PutUint16(out.Port[:], uint16(dev.VXLAN.Port))
	return out
}
