package node

import (
	"context"
	"fmt"
	"reflect"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/internal/pods"
)

// Bridge repairs the bridge, its ports and their shaping. It takes no lock. The
// leases and the host ports each have one that ADD takes too, and so are parts of
// their own, which follow the bridge.
type Bridge struct {
	Leases, HostPorts LockedRepair

	name, confDir string
	written       *layout.PodSettings
	// restsUntil spaces the audits by what the last one took. On a full node,
	// listing the links holds the kernel's lock that every ADD needs.
	restsUntil time.Time
}

// NewBridge returns the part for the named bridge.
func NewBridge(name, confDir string) *Bridge {
	b := &Bridge{name: name, confDir: confDir}
	b.Leases.kind = "lease"
	b.Leases.repair = func(ctx context.Context, s layout.PodSettings) (bool, error) {
		return pods.RepairLeases(ctx, b.checkReclaim(s))
	}
	b.HostPorts.kind, b.HostPorts.repair = "hostport", pods.RepairHostPorts
	return b
}

// Apply counts as a repair only what the plan does not explain.
func (b *Bridge) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	want, start := p.Network.Pods, time.Now()
	same := reflect.DeepEqual(&want, b.written)
	switch {
	case same && !audit:
		return o
	case same && start.Before(b.restsUntil):
		return loop.Outcome{Again: b.restsUntil.Sub(start)}
	}
	b.written = &want
	did, err := pods.RepairLinks(ctx, b.checkReclaim(want))
	b.restsUntil = start.Add(min(50*time.Since(start), 5*time.Second))
	if same {
		o.Repaired = did.Repaired
	}
	var missing error
	if !pods.HasBridgeNetfilter() {
		missing = fmt.Errorf("%w: run modprobe br_netfilter, or Services will fail between pods of this node", pods.ErrNoBridgeNetfilter)
	}
	o.Found(status.BridgeNetfilter, missing, loop.Degraded, "Services and policies fail between pods of one node. Run: modprobe br_netfilter")
	// One pod's trouble must not close the node to all others.
	o.Tried(status.PodNetwork, err, loop.UnreadyIf(!did.BridgeServes), "")

	b.Leases.order.Store(&order{p.Network.Term, want, did.LeasesOff, same})
	b.HostPorts.order.Store(&order{p.Network.Term, want, true, same})
	o.Then = []loop.Part{&b.Leases, &b.HostPorts}
	return o
}

// checkReclaim looks at the conflists again. The plan's word may be two seconds
// old, and another plugin's first pods must not be taken for ours.
func (b *Bridge) checkReclaim(s layout.PodSettings) layout.PodSettings {
	path, callsUs := conflist.InForce(b.confDir)
	s.Reclaim = s.Reclaim && (callsUs || path == "")
	return s
}

// Stop forgets what was written.
func (b *Bridge) Stop() {
	b.written = nil
	b.Leases.order.Store(nil)
	b.HostPorts.order.Store(nil)
}

// Foreign returns the conflist in force, if that makes the bridge another network's.
func (b *Bridge) Foreign() (path string, foreign bool) {
	path, callsUs := conflist.InForce(b.confDir)
	return path, !callsUs && path != "" && path != conflist.Path(b.confDir)
}

// Owned lists the bridge with all that belongs to its pods.
func (b *Bridge) Owned(context.Context) ([]kernel.Item, error) {
	if _, foreign := b.Foreign(); foreign {
		return nil, nil
	}
	return pods.Owned(b.name)
}

// Describe adds the pods. What cannot be read is left out; a condition tells why.
func (*Bridge) Describe(_ context.Context, n *plan.Network, s *status.Status) {
	list, _ := pods.List()
	s.Pods = append(s.Pods, list...)
	usage, _ := pods.Usage(n.Pods)
	for _, u := range usage {
		s.Addresses = append(s.Addresses, status.Range{PodCIDR: u.CIDR, Used: u.Used, Free: u.Free})
	}
}

// Measure counts addresses, and the use of host ports on legacy addresses.
func (*Bridge) Measure(_ context.Context, n *plan.Network, m status.Metrics) {
	usage, _ := pods.Usage(n.Pods)
	for _, u := range usage {
		m.Gauge("addresses_used", "Pod addresses in use.", float64(u.Used), "cidr", u.CIDR.String())
		m.Gauge("addresses_free", "Pod addresses left.", float64(u.Free), "cidr", u.CIDR.String())
	}
	if loopback, other, err := pods.HostPortPackets(n.Pods); err == nil {
		const help = "Packets that opened a connection to a host port on a legacy address."
		m.Counter("hostport_legacy_packets_total", help, loopback, "address", "loopback")
		m.Counter("hostport_legacy_packets_total", help, other, "address", "non-primary")
	}
}

// LockedRepair is a repair that may wait for a lock, and runs after the bridge's.
// What it keeps is among what the bridge owns.
type LockedRepair struct {
	loop.OwnsNothing
	kind   string
	repair func(context.Context, layout.PodSettings) (changed bool, err error)
	order  atomic.Pointer[order]
	// done is the last order that was carried out.
	done *order
}

// order is what the bridge's last repair leaves to do.
type order struct {
	term     int
	settings layout.PodSettings
	needed   bool
	// unplanned is set if a change would not be one of the plan.
	unplanned bool
}

// Apply waits for the bridge's first repair of the term.
func (r *LockedRepair) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	order := r.order.Load()
	o.Waiting = order == nil || order.term != p.Network.Term
	if o.Waiting || order == r.done && !audit {
		return o
	}
	r.done = order
	var changed bool
	var err error
	if order.needed {
		changed, err = r.repair(ctx, order.settings)
	}
	o.RepairedIf(changed && order.unplanned, r.kind)
	o.Tried(status.PodNetwork, err, loop.Degraded, "")
	return o
}
