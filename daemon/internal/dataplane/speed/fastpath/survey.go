package fastpath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/underlay"
)

// settleTime is how long a new port is left alone. A chained plugin may yet
// shape it, and could not add its ingress qdisc beside our clsact one.
const settleTime = 2 * time.Second

// findings are a State as the kernel's devices allow it.
type findings struct {
	settings settings
	doors    map[int]device
	result   Result
}

// control is the traffic control on a device.
type control struct {
	// A redirect from or past the device would skip these.
	ingress, egress bool
	// ours counts our own clsact filters.
	ours int
}

func (f *FastPath) survey(want State) (findings, error) {
	found := findings{doors: map[int]device{}}
	links, err := underlay.Retry(netlink.LinkList)
	if err != nil {
		return found, fmt.Errorf("listing links: %w", err)
	}
	controls, err := listControls()
	if err != nil {
		return found, err
	}
	limit := func(format string, args ...any) {
		found.result.Limits = append(found.result.Limits, fmt.Sprintf(format, args...))
	}
	add := func(l *netlink.LinkAttrs, k kind) {
		found.doors[l.Index] = device{kind: k, name: l.Name, filters: controls[l.Index].ours}
	}
	ipsec, err := hasIPsec()
	if err != nil {
		return found, err
	}

	bridge := 0
	for _, link := range links {
		l, c := link.Attrs(), controls[link.Attrs().Index]
		i := slices.IndexFunc(want.Tunnels, func(t Tunnel) bool { return t.Index == l.Index })
		switch vxlan, isVXLAN := link.(*netlink.Vxlan); {
		case l.Name != want.Bridge && i < 0 && !slices.Contains(want.Uplinks, l.Index):
		case c.ingress || c.egress && !slices.Contains(want.Uplinks, l.Index):
			limit("%s is left to the kernel: it has traffic control", l.Name)
		case l.Name == want.Bridge:
			bridge = l.Index
		case i >= 0 && isVXLAN:
			add(l, kindTunnel)
			if t := want.Tunnels[i]; t.DeviceOnly || vxlan.GBP {
				limit("%s does its own encapsulation: it has GBP on or checksum offload off", l.Name)
			} else if t.Local.IsValid() {
				found.settings.Tunnels[family(t.Local)] = tunnelOf(vxlan, t)
			}
		case l.EncapType != "ether":
			limit("%s is left to the kernel: it is not Ethernet", l.Name)
		case ipsec:
			// The hooks cannot tell a decrypted packet from a forged one.
			limit("%s is left to the kernel: the node has IPsec policies", l.Name)
		case i < 0:
			add(l, kindUplink)
		}
	}
	found.settings.Bridge = uint32(bridge)

	now, seen := time.Now(), map[int]time.Time{}
	for _, link := range links {
		l, c := link.Attrs(), controls[link.Attrs().Index]
		// Only a veth whose peer is in another namespace can be redirected to.
		if bridge == 0 || l.MasterIndex != bridge || link.Type() != "veth" || l.NetNsID < 0 {
			continue
		}
		since, ok := f.seen[l.Index]
		if !ok {
			since = now
		}
		seen[l.Index] = since
		switch wait := settleTime - now.Sub(since); {
		case c.ingress || c.egress:
			found.result.Shaped++
		case wait > 0:
			found.result.Again = max(found.result.Again, wait)
		default:
			add(l, kindPod)
		}
	}
	f.seen = seen
	return found, nil
}

func tunnelOf(dev *netlink.Vxlan, t Tunnel) tunnel {
	out := tunnel{Local: addressOf(t.Local), Ifindex: uint32(dev.Index), MaxLen: 0xffff}
	// The device's GSO limits are raised only where BIG TCP works in tunnels.
	if limit := min(dev.GSOMaxSize, dev.GSOIPv4MaxSize); limit > 1<<16 {
		out.MaxLen = limit
	}
	binary.BigEndian.PutUint32(out.VNI[:], uint32(dev.VxlanId)<<8)
	binary.BigEndian.PutUint16(out.Port[:], uint16(dev.Port))
	copy(out.MAC[:], dev.HardwareAddr)
	return out
}

func listControls() (map[int]control, error) {
	qdiscs, err := listQdiscs()
	if err != nil {
		return nil, err
	}
	controls := map[int]control{}
	for _, q := range qdiscs {
		index := q.Attrs().LinkIndex
		c := controls[index]
		switch q.Type() {
		case "noqueue":
			continue
		case "ingress":
			c.ingress = true
		case "clsact":
			found, err := listFilters(index)
			if err != nil {
				return nil, err
			}
			c = control{ingress: found.foreignIngress, egress: c.egress || found.foreignExit, ours: len(found.ours)}
		default:
			c.egress = true
		}
		controls[index] = c
	}
	return controls, nil
}

func listQdiscs() ([]netlink.Qdisc, error) {
	qdiscs, err := underlay.Retry(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("listing qdiscs: %w", err)
	}
	return qdiscs, nil
}

func hasIPsec() (bool, error) {
	policies, err := underlay.Retry(func() ([]netlink.XfrmPolicy, error) { return netlink.XfrmPolicyList(netlink.FAMILY_ALL) })
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("listing IPsec policies: %w", err)
	}
	// Directions past these three belong to single sockets.
	return slices.ContainsFunc(policies, func(p netlink.XfrmPolicy) bool { return p.Dir <= netlink.XFRM_DIR_FWD }), nil
}
