package routing

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/underlay"
)

// sessionLife is how long a handshake vouches for an endpoint.
const sessionLife = 3 * time.Minute

type wireGuard struct {
	private, preshared wgtypes.Key
	// written has the peers last configured on each tunnel.
	written map[string]map[wgtypes.Key]wgPeer
	// userspace has the devices that run in this process.
	userspace map[string]*userspaceDevice
}

type wgPeer struct {
	endpoint netip.AddrPort
	allowed  []netip.Prefix
}

func plannedPeers(p *plan.Plan, tunnel string) map[wgtypes.Key]wgPeer {
	peers := map[wgtypes.Key]wgPeer{}
	for _, peer := range p.Peers {
		for _, h := range peer.Hops {
			if h.Tunnel != tunnel {
				continue
			}
			if key, err := wgtypes.ParseKey(h.Key); err == nil {
				allowed := append(peers[key].allowed, h.CIDR)
				slices.SortFunc(allowed, netip.Prefix.Compare)
				peers[key] = wgPeer{netip.AddrPortFrom(h.Endpoint, uint16(h.Port)), allowed}
			}
		}
	}
	return peers
}

func (r *Router) wireGuardPeers(p *plan.Plan, audit bool) error {
	written := map[string]map[wgtypes.Key]wgPeer{}
	var errs []error
	for _, t := range p.Tunnels {
		dev, ok := r.devices[t.Name]
		if t.Path != plan.WireGuard || !ok {
			continue
		}
		want := plannedPeers(p, t.Name)
		if err := r.configureWireGuard(t, dev.Name, want, audit); err != nil {
			errs = append(errs, r.explain(t, err, nil))
			want = r.wg.written[t.Name]
		}
		written[t.Name] = want
	}
	r.wg.written = written
	return errors.Join(errs...)
}

func (r *Router) configureWireGuard(t plan.Tunnel, name string, want map[wgtypes.Key]wgPeer, audit bool) error {
	// A client knows only the implementations that existed when it was made.
	client, err := wgctrl.New()
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()

	var change wgtypes.Config
	last := r.wg.written[t.Name]
	have := last
	var stalled map[wgtypes.Key]*net.UDPAddr
	if audit {
		dev, err := client.Device(name)
		if err != nil {
			return fmt.Errorf("reading its settings: %w", err)
		}
		// A device hands the private key back clamped, which the file's need not be.
		if dev.PublicKey != r.wg.private.PublicKey() {
			change.PrivateKey = &r.wg.private
		}
		if dev.ListenPort != t.Port {
			change.ListenPort = &t.Port
		}
		have, stalled = r.presentPeers(dev, want, last), stalledPeers(dev)
	}
	for key := range have {
		if _, ok := want[key]; !ok {
			change.Peers = append(change.Peers, wgtypes.PeerConfig{PublicKey: key, Remove: true})
		}
	}
	drift := change.PrivateKey != nil || change.ListenPort != nil
	for key, peer := range want {
		now := have[key]
		heardFrom, restart := stalled[key]
		if now.equal(peer) && !restart {
			continue
		}
		drift = drift || !restart && last[key].equal(peer)
		c := wgtypes.PeerConfig{PublicKey: key, PresharedKey: &r.wg.preshared, PersistentKeepaliveInterval: &r.cfg.WireGuard.Keepalive, ReplaceAllowedIPs: true}
		if now.endpoint != peer.endpoint {
			c.Endpoint = net.UDPAddrFromAddrPort(peer.endpoint)
		}
		if restart {
			change.Peers = append(change.Peers, wgtypes.PeerConfig{PublicKey: key, Remove: true})
			if last[key].endpoint == peer.endpoint || c.Endpoint == nil {
				c.Endpoint = heardFrom
			}
		}
		for _, cidr := range peer.allowed {
			c.AllowedIPs = append(c.AllowedIPs, *netipx.PrefixIPNet(cidr))
		}
		change.Peers = append(change.Peers, c)
	}
	if change.PrivateKey != nil || change.ListenPort != nil || len(change.Peers) > 0 {
		if err := client.ConfigureDevice(name, change); err != nil {
			return err
		}
	}
	if drift && last != nil {
		r.repaired("wireguard")
	}
	return r.wg.up(name)
}

// stalledPeers returns those that were heard from but have no session, and
// where they were heard. Two handshakes that cross both fail, and under steady
// traffic both ends try again exactly 5 s later, and so cross again. A peer that
// is made anew tries at once, out of step. Only the end with the lower key does it.
func stalledPeers(dev *wgtypes.Device) map[wgtypes.Key]*net.UDPAddr {
	stalled := map[wgtypes.Key]*net.UDPAddr{}
	for _, p := range dev.Peers {
		if p.ReceiveBytes > 0 && time.Since(p.LastHandshakeTime) > sessionLife && slices.Compare(dev.PublicKey[:], p.PublicKey[:]) < 0 {
			stalled[p.PublicKey] = p.Endpoint
		}
	}
	return stalled
}

func (p wgPeer) equal(q wgPeer) bool {
	return p.endpoint == q.endpoint && slices.Equal(p.allowed, q.allowed)
}

// presentPeers reads a device's peers in the terms of the plan.
func (r *Router) presentPeers(dev *wgtypes.Device, want, last map[wgtypes.Key]wgPeer) map[wgtypes.Key]wgPeer {
	have := make(map[wgtypes.Key]wgPeer, len(dev.Peers))
	for _, p := range dev.Peers {
		var peer wgPeer
		if p.Endpoint != nil {
			peer.endpoint = netip.AddrPortFrom(underlay.Addr(p.Endpoint.IP), uint16(p.Endpoint.Port))
		}
		// WireGuard learns where a peer behind NAT really is. Leave that alone
		// while it works, unless the peer has published a new address.
		before, known := last[p.PublicKey]
		if time.Since(p.LastHandshakeTime) < sessionLife && (!known || before.endpoint == want[p.PublicKey].endpoint) {
			peer.endpoint = want[p.PublicKey].endpoint
		}
		if p.PresharedKey == r.wg.preshared && p.PersistentKeepaliveInterval == r.cfg.WireGuard.Keepalive.Truncate(time.Second) {
			for _, n := range p.AllowedIPs {
				peer.allowed = append(peer.allowed, underlay.Prefix(&n))
			}
			slices.SortFunc(peer.allowed, netip.Prefix.Compare)
		}
		have[p.PublicKey] = peer
	}
	return have
}
