package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Below this a link loses IPv6 altogether.
const minIPv6MTU = 1280

// Tunnel is a device that carries pod traffic. It has the network address of
// each of the node's podCIDRs, which is the source of the node's own traffic.
type Tunnel struct {
	// Name is ours. An adopted device has it as its alias.
	Name string
	// Device has no index while the tunnel does not exist.
	Device Device
	// Path is VXLAN or WireGuard.
	Path Path
	Port int
	MTU  int

	// The rest is for VXLAN.
	Local             netip.Addr
	VNI               int
	GBP               bool
	MAC               inet.MAC
	NoChecksumOffload bool
	// Via, if not zero, is the link that outer packets take whatever the host's routes say.
	Via int
}

// WireGuardSettings hold for all WireGuard devices and peers.
type WireGuardSettings struct {
	PrivateKey [32]byte
	Keepalive  time.Duration
}

// TunnelSysctls returns the settings that a tunnel needs before it comes up.
func (n *Network) TunnelSysctls(device string, strictRP bool) []Sysctl {
	settings := []Sysctl{{"ipv6/conf/" + device + "/accept_ra", "0"}, {"ipv6/conf/" + device + "/accept_dad", "0"}}
	// One end of a pair changes path before the other. A filter that is off
	// stays off: a loose one costs each packet a second route lookup.
	if strictRP {
		settings = append(settings, Sysctl{"ipv4/conf/" + device + "/rp_filter", "2"})
	}
	if n.Has(inet.IPv6) {
		settings = append(settings, Sysctl{"ipv6/conf/" + device + "/disable_ipv6", "0"})
	}
	return settings
}

// Overhead returns what a path adds to a packet sent to endpoint. WireGuard
// gets IPv6's figure in both families, since a peer may roam between them.
func Overhead(path Path, endpoint netip.Addr) int {
	switch {
	case path == WireGuard:
		return 80
	case path == VXLAN && endpoint.Is4():
		return 50
	case path == VXLAN:
		return 70
	}
	return 0
}

// limit applies the configured MTU, and IPv6's minimum if needed.
func (v *viewpoint) limit(mtu int, ipv6 bool) int {
	mtu = min(mtu, cmp.Or(v.cfg.MTU, mtu))
	if ipv6 {
		return max(mtu, minIPv6MTU)
	}
	return max(mtu, 68)
}

// underlayMTU is bounded by both nodes' uplinks and by the route between them.
func (v *viewpoint) underlayMTU(endpoint netip.Addr, peerMTU int) int {
	mtu := cmp.Or(v.cfg.UnderlayMTU, v.uplink.MTUTowards(endpoint))
	return min(mtu, cmp.Or(peerMTU, mtu))
}

func (v *viewpoint) pathMTU(h Hop, peerMTU int) int {
	return v.limit(v.underlayMTU(h.Endpoint, peerMTU)-Overhead(h.Path, h.Endpoint), h.CIDR.Addr().Is6())
}

// tooNarrow reports whether VXLAN over IPv6 has no room for IPv6's minimum. Linux
// sends VXLAN in fragments over IPv4 only.
func tooNarrow(underlayMTU int) bool {
	return underlayMTU-Overhead(VXLAN, netip.IPv6Unspecified()) < minIPv6MTU
}

func (v *viewpoint) tunnels(devices map[string]Device, secondWireGuard bool) (tunnels []Tunnel) {
	add := func(t Tunnel) {
		t.Device = cmp.Or(devices[t.Name], Device{Name: t.Name})
		t.MTU = v.limit(v.offer.MTU-Overhead(t.Path, t.Local), v.has(inet.IPv6))
		tunnels = append(tunnels, t)
	}
	vxlan := v.cfg.VXLAN
	for f, mac := range v.offer.MACs {
		if mac != (inet.MAC{}) {
			add(Tunnel{
				Name: v.vxlanNames[f], Path: VXLAN, Port: vxlan.Port, Local: v.offer.Local[f],
				VNI: vxlan.VNI, GBP: vxlan.GBP, MAC: mac, NoChecksumOffload: !vxlan.ChecksumOffload,
			})
		}
	}
	if v.offer.Accepts(WireGuard) {
		add(Tunnel{Name: WireGuardName, Path: WireGuard, Port: v.cfg.WireGuard.Port})
	}
	if secondWireGuard {
		add(Tunnel{Name: WireGuard6Name, Path: WireGuard, Port: v.cfg.WireGuard.PortV6})
	}
	return tunnels
}

// ErrLost is the fate of large IPv6 packets on a narrow underlay that has no IPv4.
var ErrLost = errors.New("lost, since VXLAN is sent in fragments only over IPv4")

// podMTU returns that of new pods. adopted is set if flannel's pods may still run.
func (v *viewpoint) podMTU(tunnels []Tunnel, adopted bool) (mtu int, warning error) {
	fits, native := v.offer.MTU, underlays(v.podCIDRs, v.offer.Public)
	for _, t := range tunnels {
		// A tunnel that only some peers need must not shrink every pod.
		if t.Path != VXLAN || native[inet.FamilyOf(t.Local)] {
			fits = min(fits, v.offer.MTU-Overhead(t.Path, t.Local))
		}
	}
	mtu = fits
	// flannel gives pods IPv4's figure in both families. A bridge with less would
	// stall their open connections wherever ICMP is filtered.
	if adopted && v.cfg.Backend != config.BackendWireGuard && len(tunnels) > 0 {
		mtu = v.offer.MTU - Overhead(VXLAN, netip.IPv4Unspecified())
	}
	mtu = cmp.Or(v.cfg.MTU, mtu)
	room := min(mtu, fits)
	if !v.has(inet.IPv6) || room >= minIPv6MTU {
		return mtu, nil
	}
	fate := errors.New("sent in fragments")
	if v.offer.Paths[0] == VXLAN && !v.offer.Local[inet.IPv4].IsValid() && tooNarrow(v.offer.MTU) {
		fate = ErrLost
	}
	return max(mtu, minIPv6MTU), fmt.Errorf("only %d bytes fit a pod's packet, but IPv6 needs %d: large packets are %w",
		room, minIPv6MTU, fate)
}
