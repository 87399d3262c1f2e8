package plan

import (
	"cmp"
	"fmt"
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Below this a link loses IPv6 altogether.
const minIPv6MTU = 1280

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
func (pl *planner) limit(mtu int, ipv6 bool) int {
	mtu = min(mtu, cmp.Or(pl.Config.MTU, mtu))
	if ipv6 {
		return max(mtu, minIPv6MTU)
	}
	return max(mtu, 68)
}

// pathMTU is bounded by both nodes' uplinks and by the route between them.
func (pl *planner) pathMTU(h Hop, peerMTU int) int {
	mtu := cmp.Or(pl.Config.UnderlayMTU, pl.Uplink.MTUTowards(h.Endpoint))
	return pl.limit(min(mtu, cmp.Or(peerMTU, mtu))-Overhead(h.Path, h.Endpoint), h.CIDR.Addr().Is6())
}

func (pl *planner) planTunnels() {
	p, cfg := pl.plan, pl.Config
	for _, f := range inet.Families {
		if mac := p.Offer.MACs[f]; mac != (inet.MAC{}) {
			p.Tunnels = append(p.Tunnels, Tunnel{
				Name: pl.vxlanNames[f], Path: VXLAN, Port: cfg.VXLAN.Port,
				Local: p.Offer.Local[f], VNI: cfg.VXLAN.VNI, GBP: cfg.VXLAN.GBP, MAC: mac,
			})
		}
	}
	if p.Offer.Accepts(WireGuard) {
		p.Tunnels = append(p.Tunnels, Tunnel{Name: WireGuardName, Path: WireGuard, Port: cfg.WireGuard.Port})
	}
	if pl.separateIPv6 {
		p.Tunnels = append(p.Tunnels, Tunnel{Name: WireGuard6Name, Path: WireGuard, Port: cfg.WireGuard.PortV6})
	}

	ipv6 := p.Range(inet.IPv6).IsValid()
	fits := p.Offer.MTU
	for i := range p.Tunnels {
		t := &p.Tunnels[i]
		room := p.Offer.MTU - Overhead(t.Path, t.Local)
		t.MTU, fits = pl.limit(room, ipv6), min(fits, room)
	}
	p.MTU = cmp.Or(cfg.MTU, fits)
	// flannel gives pods IPv4's figure in both families. A bridge with less would
	// stall their open connections wherever ICMP is filtered.
	if pl.Adopted && cfg.MTU == 0 && cfg.Backend != config.BackendWireGuard && len(p.Tunnels) > 0 {
		p.MTU = p.Offer.MTU - Overhead(VXLAN, netip.IPv4Unspecified())
	}
	if ipv6 && min(p.MTU, fits) < minIPv6MTU {
		p.MTUWarning = fmt.Sprintf("only %d bytes fit a pod's packet, but IPv6 needs %d: large packets are sent in fragments", min(p.MTU, fits), minIPv6MTU)
		p.MTU = max(p.MTU, minIPv6MTU)
	}
}
