package routing

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

const (
	// A handshake sends no notification. It is looked for soon, then less and less often, and for at most a thousandth of the time.
	firstLook, lastLook, lookFactor = 20 * time.Millisecond, 2 * time.Second, 1000
	// overdueAfter leaves room for two attempts to be lost.
	overdueAfter = 12 * time.Second
)

// Handshakes tells the plan which peers WireGuard has reached. Neither a later fault nor
// a restart puts such a pair back in clear: whoever can drop packets could cause one.
type Handshakes struct {
	loop.OwnsNothing
	// Absent reports whether a podCIDR's node answers by no path.
	Absent func(netip.Prefix) bool
	Store  HandshakeStore

	last   *plan.Network
	shaken map[string]bool
	// waiting has the start of each trial, by the peer's name.
	waiting map[string]time.Time
	pause   time.Duration
}

func wireGuardKey(hops []plan.Hop) string {
	if i := slices.IndexFunc(hops, func(h plan.Hop) bool { return h.Path == plan.WireGuard }); i >= 0 {
		return hops[i].Key
	}
	return ""
}

// Open recalls an earlier daemon's handshakes.
func (h *Handshakes) Open(_ context.Context, f *plan.Facts) error {
	h.shaken = h.Store.read()
	f.Shaken = h.shaken
	return nil
}

// Apply reads the device only while a peer is on trial.
func (h *Handshakes) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n := p.Network
	if !n.Offer.Accepts(plan.Proving) || !n.DevicesKnown {
		return o
	}
	shaken := map[string]bool{}
	maps.Copy(shaken, h.shaken)
	if joined := h.follow(n, shaken); len(h.waiting) > 0 && (joined || audit) {
		start := time.Now()
		h.look(n, shaken)
		if h.pause = min(2*h.pause, max(lastLook, lookFactor*time.Since(start))); joined {
			h.pause = firstLook
		}
		o.Again = h.pause
	}
	if !maps.Equal(shaken, h.shaken) {
		h.shaken, o.Learn = shaken, func(f *plan.Facts) { f.Shaken = shaken }
		h.Store.wanted.Store(&shaken)
		o.Then = []loop.Part{&h.Store}
	}
	o.Checks = []loop.Check{h.check(n)}
	return o
}

// follow forgets the handshakes of peers that have left WireGuard, and reports whether a trial has begun.
func (h *Handshakes) follow(n *plan.Network, shaken map[string]bool) (joined bool) {
	if h.last == nil {
		h.waiting = map[string]time.Time{}
		published := map[string]bool{}
		for _, peer := range n.Peers {
			if offer := peer.Node.Offer; offer != nil {
				published[offer.WireGuardKey] = true
			}
		}
		maps.DeleteFunc(shaken, func(key string, _ bool) bool { return !published[key] })
	}
	for was, is := range plan.Changes(h.last, n) {
		if key := wireGuardKey(was.Hops); key != wireGuardKey(is.Hops) {
			delete(shaken, key)
		}
		before, now := wireGuardKey(was.Trials), wireGuardKey(is.Trials)
		if before != now && before != "" {
			delete(h.waiting, was.Node.Name)
		}
		if before != now && now != "" {
			h.waiting[is.Node.Name], joined = time.Now(), true
		}
	}
	h.last = n
	return joined
}

// look takes a device that cannot be read for one with no handshake. Routes reports on it.
func (h *Handshakes) look(n *plan.Network, shaken map[string]bool) {
	client, err := wgctrl.New()
	if err != nil {
		return
	}
	defer func() { _ = client.Close() }()
	device, err := client.Device(n.Tunnel(plan.WireGuardName).Device.Name)
	if err != nil {
		return
	}
	onTrial := map[string]bool{}
	for name := range h.waiting {
		onTrial[wireGuardKey(n.Peer(name).Trials)] = true
	}
	for _, peer := range device.Peers {
		if key := peer.PublicKey.String(); onTrial[key] && !peer.LastHandshakeTime.IsZero() {
			shaken[key] = true
		}
	}
}

func (h *Handshakes) check(n *plan.Network) loop.Check {
	var overdue []string
	for name, since := range h.waiting {
		if time.Since(since) > overdueAfter && !h.Absent(n.Peer(name).Trials[0].CIDR) {
			overdue = append(overdue, name)
		}
	}
	if len(overdue) == 0 {
		return loop.Check{Name: status.Encryption}
	}
	first := slices.Min(overdue)
	return loop.Check{
		Name: status.Encryption, Quiet: status.FewOfMany(len(overdue), len(n.Peers)),
		Err: fmt.Errorf("WireGuard's handshake fails with %d of %d peers, such as node %s, so their pods' traffic stays on VXLAN, in clear",
			len(overdue), len(n.Peers), first),
		Advice: fmt.Sprintf("Allow UDP port %d between the nodes, and give all the same preshared key", n.Peer(first).Trials[0].Port),
	}
}

// Stop keeps the handshakes, as the facts do.
func (h *Handshakes) Stop() { h.last = nil }
