package routing

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// sessionLife is how long a handshake vouches for an endpoint.
const sessionLife = 3 * time.Minute

const nudgeEvery = 25 * time.Second

type wireGuard struct {
	preshared wgtypes.Key
	// devices are by the tunnel's name in the plan.
	devices map[string]*wgDevice
}

type wgPeers = map[wgtypes.Key]wgPeer

type wgDevice struct {
	want wgPeers
	// before has what was last written for each peer that has changed since.
	before wgPeers
	// written is set once the device has been configured.
	written bool
}

// wgPeer is zero for a peer that does not exist.
type wgPeer struct {
	endpoint netip.AddrPort
	allowed  []netip.Prefix
	// nudged gives it keepalives although they are off. Nothing else would start the handshake that it is on trial for.
	nudged bool
}

func (p wgPeer) keepalive(s plan.WireGuardSettings) time.Duration {
	if p.nudged {
		return nudgeEvery
	}
	return s.Keepalive
}

func (p wgPeer) equal(q wgPeer) bool {
	return p.endpoint == q.endpoint && p.nudged == q.nudged && slices.Equal(p.allowed, q.allowed)
}

// last returns what was last written for a peer.
func (d *wgDevice) last(key wgtypes.Key) wgPeer {
	if peer, changed := d.before[key]; changed {
		return peer
	}
	return d.want[key]
}

// Open reads the preshared key, if there is one.
func (r *Routes) Open(context.Context, *plan.Facts) (err error) {
	source := "the WireGuard PSK"
	switch s := r.secrets; {
	case s.PSKFile != "":
		source += " file " + s.PSKFile
		r.wireGuard.preshared, err = ReadKey(s.PSKFile)
	case s.PSK != "":
		r.wireGuard.preshared, err = parseKey(s.PSK)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	return nil
}

func (w *wireGuard) device(tunnel string) *wgDevice {
	if w.devices == nil {
		w.devices = map[string]*wgDevice{}
	}
	if w.devices[tunnel] == nil {
		w.devices[tunnel] = &wgDevice{want: wgPeers{}, before: wgPeers{}}
	}
	return w.devices[tunnel]
}

// allow adds a peer's podCIDRs to what its key may send, or takes them away.
func (w *wireGuard) allow(peer *plan.Peer, allowed bool, s plan.WireGuardSettings) {
	for _, h := range slices.Concat(peer.Hops, peer.Trials) {
		key, err := inet.ParseKey(h.Key)
		if h.Path != plan.WireGuard || err != nil {
			continue
		}
		d := w.device(h.Tunnel)
		d.before[key] = d.last(key)
		cidrs := slices.DeleteFunc(slices.Clone(d.want[key].allowed), func(c netip.Prefix) bool { return c == h.CIDR })
		if allowed {
			cidrs = append(cidrs, h.CIDR)
			slices.SortFunc(cidrs, netip.Prefix.Compare)
		}
		d.want[key] = wgPeer{netip.AddrPortFrom(h.Endpoint, uint16(h.Port)), cidrs, len(peer.Trials) > 0 && s.Keepalive == 0}
		if len(cidrs) == 0 {
			delete(d.want, key)
		}
	}
}

func (r *Routes) ensureWireGuard(last, n *plan.Network, audit bool, o *loop.Outcome) (err error) {
	if !n.Offer.Accepts(plan.WireGuard) {
		return nil
	}
	for was := range plan.Changes(last, n) {
		r.wireGuard.allow(was, false, n.WireGuard)
	}
	for _, is := range plan.Changes(last, n) {
		r.wireGuard.allow(is, true, n.WireGuard)
	}
	rekeyed := last == nil || last.WireGuard != n.WireGuard
	for _, t := range n.Tunnels {
		if t.Path != plan.WireGuard || t.Device.Index == 0 {
			continue
		}
		d := r.wireGuard.device(t.Name)
		drifted, failed := r.wireGuard.configure(d, t, n.WireGuard, audit || rekeyed)
		if failed == nil {
			o.RepairedIf(drifted && d.written && !rekeyed, "wireguard")
			d.before, d.written = wgPeers{}, true
			failed = r.tunnels.userspace.up(t.Device.Name)
		}
		if failed != nil {
			err = errors.Join(err, explain(t, failed, nil))
		}
	}
	return err
}

// configure reports whether the device differed from what was last written.
func (w *wireGuard) configure(d *wgDevice, t plan.Tunnel, s plan.WireGuardSettings, audit bool) (drifted bool, err error) {
	if !audit && len(d.before) == 0 {
		return false, nil
	}
	// A client knows only the implementations that existed when it was made.
	client, err := wgctrl.New()
	if err != nil {
		return false, err
	}
	defer func() { _ = client.Close() }()

	var change wgtypes.Config
	var stalled map[wgtypes.Key]*net.UDPAddr
	have, keys := d.before, maps.Keys(d.before)
	if audit {
		dev, err := client.Device(t.Device.Name)
		if err != nil {
			return false, fmt.Errorf("reading its settings: %w", err)
		}
		// A device hands the private key back clamped, which the file's need not be.
		if private := wgtypes.Key(s.PrivateKey); dev.PublicKey != private.PublicKey() {
			change.PrivateKey = &private
		}
		if dev.ListenPort != t.Port {
			change.ListenPort = &t.Port
		}
		have, keys, stalled = w.presentPeers(dev, d, s), maps.Keys(d.want), stalledPeers(dev)
	}
	for key := range have {
		if _, wanted := d.want[key]; !wanted {
			change.Peers = append(change.Peers, wgtypes.PeerConfig{PublicKey: key, Remove: true})
		}
	}
	drifted = change.PrivateKey != nil || change.ListenPort != nil
	for key := range keys {
		peer, wanted := d.want[key]
		heardFrom, restart := stalled[key]
		if !wanted || have[key].equal(peer) && !restart {
			continue
		}
		drifted = drifted || !restart && d.last(key).equal(peer)
		c := wgtypes.PeerConfig{
			PublicKey: key, PresharedKey: &w.preshared, PersistentKeepaliveInterval: new(peer.keepalive(s)), ReplaceAllowedIPs: true,
		}
		if have[key].endpoint != peer.endpoint {
			c.Endpoint = net.UDPAddrFromAddrPort(peer.endpoint)
		}
		if restart {
			change.Peers = append(change.Peers, wgtypes.PeerConfig{PublicKey: key, Remove: true})
			if d.last(key).endpoint == peer.endpoint || c.Endpoint == nil {
				c.Endpoint = heardFrom
			}
		}
		for _, cidr := range peer.allowed {
			c.AllowedIPs = append(c.AllowedIPs, *netipx.PrefixIPNet(cidr))
		}
		change.Peers = append(change.Peers, c)
	}
	if drifted || len(change.Peers) > 0 {
		err = client.ConfigureDevice(t.Device.Name, change)
	}
	return drifted, err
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

// presentPeers reads a device's peers in the terms of the plan.
func (w *wireGuard) presentPeers(dev *wgtypes.Device, d *wgDevice, s plan.WireGuardSettings) wgPeers {
	have := make(wgPeers, len(dev.Peers))
	for _, p := range dev.Peers {
		peer := wgPeer{nudged: d.want[p.PublicKey].nudged}
		if p.Endpoint != nil {
			peer.endpoint, _ = netipx.FromStdAddr(p.Endpoint.IP, p.Endpoint.Port, "")
		}
		// WireGuard learns where a peer behind NAT really is. Leave that alone
		// while it works, unless the peer has published a new address.
		planned, last := d.want[p.PublicKey].endpoint, d.last(p.PublicKey).endpoint
		if moved := last.IsValid() && last != planned; !moved && time.Since(p.LastHandshakeTime) < sessionLife {
			peer.endpoint = planned
		}
		if p.PresharedKey == w.preshared && p.PersistentKeepaliveInterval == peer.keepalive(s).Truncate(time.Second) {
			for _, n := range p.AllowedIPs {
				cidr, _ := netipx.FromStdIPNet(&n)
				peer.allowed = append(peer.allowed, cidr)
			}
			slices.SortFunc(peer.allowed, netip.Prefix.Compare)
		}
		have[p.PublicKey] = peer
	}
	return have
}
