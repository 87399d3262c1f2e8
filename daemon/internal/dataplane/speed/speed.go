// Package speed has the parts that only make packets faster: the fast path and
// BIG TCP. Both run beside the loop, since they must never delay a route.
package speed

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/dataplane/speed/bigtcp"
	"k3snet.io/k3snet/daemon/internal/dataplane/speed/fastpath"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
)

const (
	// A burst of pods costs the fast path one look at the links in this time.
	restAfterApply = 100 * time.Millisecond
	// Loading and checking are dear, and a kernel or a NIC rarely changes its mind.
	lastRetry = 10 * time.Minute

	slowAdvice = "Traffic takes the ordinary path meanwhile"
)

// FastPath runs the BPF programs. They stand down when the daemon stops.
type FastPath struct {
	open   atomic.Pointer[fastpath.FastPath]
	result atomic.Pointer[fastpath.Result]
	// fault says why the programs must not run until the next start.
	fault atomic.Pointer[error]
	trial trial

	// peersOf and state are what the programs were last given.
	peersOf *plan.Network
	state   fastpath.State
	// next is the earliest time for the next load, or the next look.
	next      time.Time
	loadDelay time.Duration
}

func longer(delay time.Duration) time.Duration { return min(max(4*delay, time.Second), lastRetry) }

// Watch follows what the fast path reads from the kernel, and keeps it on duty.
func (f *FastPath) Watch(ctx context.Context, e loop.Events) error {
	f.trial.wake = e.Wake
	// A fault costs only speed, so it must not end the daemon.
	fail := func(err error) {
		if err != nil && f.fault.CompareAndSwap(nil, &err) {
			e.Wake()
		}
	}
	e.Go(func() error {
		fail(fastpath.Watch(ctx, fastpath.Changes{
			Devices: func(link int) {
				f.trial.linkChanged(link)
				e.Wake()
			},
			Neighbour: func() {
				// If this fails, they end within a second.
				if open := f.open.Load(); open != nil {
					_ = open.EndPermits()
				}
			},
		}))
		return nil
	})
	e.Go(func() error {
		poll := time.NewTicker(loop.PollEvery)
		defer poll.Stop()
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-poll.C:
			}
			if open := f.open.Load(); open != nil {
				fail(open.Sweep())
			}
		}
	})
	return nil
}

// Apply loads the programs if need be, and attaches them.
func (f *FastPath) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	if fault := f.fault.Load(); fault != nil {
		f.Stop()
		o.Found(status.FastPath, *fault, loop.Degraded, adviceOn(*fault))
		return o
	}
	open := f.open.Load()
	if open == nil {
		if open, o = f.load(ctx); open == nil {
			return o
		}
		audit = true
	}
	peersErr := open.ChangePeers(peerChanges(f.peersOf, p.Network))
	f.peersOf = p.Network
	want := state(p.Network, open)
	if !audit && peersErr == nil && reflect.DeepEqual(want, f.state) {
		return o
	}
	if wait := time.Until(f.next); wait > 0 {
		return loop.Outcome{Again: wait}
	}
	f.state = want
	want.OnTrial = f.trial.plan(want, p.Network)
	result, err := open.Apply(ctx, want)
	if errors.Is(err, fastpath.ErrUnheard) {
		f.fault.Store(&err)
	}
	f.result.Store(&result)
	f.next, o.Again = time.Now().Add(restAfterApply), result.Again
	if err = errors.Join(peersErr, err); err != nil {
		o.Tried(status.FastPath, err, loop.Degraded, slowAdvice)
	} else {
		o.Found(status.FastPath, f.trial.run(ctx, open), loop.Degraded, trialAdvice)
	}
	return o
}

func adviceOn(fault error) string {
	if errors.Is(fault, fastpath.ErrUnheard) {
		return "Look for a rule that drops or untracks broadcasts on the bridge before conntrack, then restart the daemon. " + slowAdvice
	}
	return "Restart the daemon. " + slowAdvice
}

func (f *FastPath) load(ctx context.Context) (_ *fastpath.FastPath, o loop.Outcome) {
	if wait := time.Until(f.next); wait > 0 {
		return nil, loop.Outcome{Again: wait}
	}
	open, refused := fastpath.Open(ctx)
	if refused != nil && ctx.Err() != nil {
		return nil, o
	} else if refused != nil {
		_, err := loop.Remove(ctx, f)
		o.Found(status.FastPath, errors.Join(refused, err), loop.Degraded, slowAdvice)
		f.loadDelay = longer(f.loadDelay)
		f.next, o.Again = time.Now().Add(f.loadDelay), f.loadDelay
		return nil, o
	}
	f.open.Store(open)
	return open, o
}

func peerChanges(before, after *plan.Network) (added, removed []fastpath.Peer) {
	for was, is := range plan.Changes(before, after) {
		more, fewer := kernel.Difference(inClear(was), inClear(is))
		added, removed = append(added, more...), append(removed, fewer...)
	}
	return added, removed
}

func inClear(peer *plan.Peer) (ways []fastpath.Peer) {
	for _, h := range peer.Hops {
		if h.Path == plan.VXLAN {
			ways = append(ways, fastpath.Peer{PodCIDR: h.CIDR, Address: h.Endpoint, MAC: h.MAC})
		} else if h.Path.Untunnelled() {
			ways = append(ways, fastpath.Peer{PodCIDR: h.CIDR, Direct: true})
		}
	}
	return ways
}

func state(n *plan.Network, open *fastpath.FastPath) fastpath.State {
	anyPeer, anyDirect := open.HasPeers()
	s := fastpath.State{Bridge: n.Pods.Bridge, AnyDirect: anyDirect}
	for _, t := range vxlans(n) {
		s.Tunnels = append(s.Tunnels, fastpath.Tunnel{Index: t.Device.Index, Local: t.Local, DeviceOnly: t.NoChecksumOffload})
	}
	if anyPeer {
		s.Uplinks = uplinks(n)
	}
	return s
}

func vxlans(n *plan.Network) []plan.Tunnel {
	return slices.DeleteFunc(slices.Clone(n.Tunnels), func(t plan.Tunnel) bool { return t.Path != plan.VXLAN || t.Device.Index == 0 })
}

func uplinks(n *plan.Network) (indexes []int) {
	for f, l := range n.Uplink.Links {
		if n.Uplink.Local[f].IsValid() {
			indexes = append(indexes, l.Index)
		}
	}
	slices.Sort(indexes)
	return slices.Compact(indexes)
}

// Stop gives every connection back to the kernel.
func (f *FastPath) Stop() {
	f.trial.reset()
	f.peersOf, f.state = nil, fastpath.State{}
	if open := f.open.Swap(nil); open != nil {
		if err := open.Close(); err != nil {
			slog.Warn("stopping the fast path", "error", err)
		}
	}
}

// Owned lists what outlives the daemon.
func (*FastPath) Owned(ctx context.Context) ([]kernel.Item, error) { return fastpath.Owned(ctx) }

// Describe adds the fast path's counts, while it runs.
func (f *FastPath) Describe(_ context.Context, _ *plan.Network, s *status.Status) {
	s.FastPath = f.status()
}

func (f *FastPath) status() *status.FastPathStatus {
	open, result := f.open.Load(), f.result.Load()
	if open == nil || result == nil {
		return nil
	}
	c, err := open.Counters()
	if err != nil {
		return nil
	}
	return &status.FastPathStatus{
		Pods: result.Pods, ShapedPods: result.Shaped, Limits: result.Limits,
		Packets:      map[string]uint64{"local": c.Local, "vxlan": c.VXLAN, "direct": c.Direct},
		Encapsulated: c.Encapsulated, Decapsulated: c.Decapsulated, Leases: c.Permits,
	}
}

// Measure does the same for a scrape.
func (f *FastPath) Measure(_ context.Context, _ *plan.Network, m status.Metrics) {
	s := f.status()
	if s == nil {
		return
	}
	m.Gauge("fast_path_pods", "Pods on the fast path.", float64(s.Pods))
	m.Gauge("fast_path_shaped_pods", "Pods left out of the fast path for their traffic control.", float64(s.ShapedPods))
	for path, n := range s.Packets {
		m.Counter("fast_path_packets_total", "Packets that skipped netfilter.", n, "path", path)
	}
	m.Counter("fast_path_encapsulated_total", "Packets sent past the VXLAN device.", s.Encapsulated)
	m.Counter("fast_path_decapsulated_total", "Packets received past the VXLAN device.", s.Decapsulated)
	m.Counter("fast_path_leases_total", "Permits granted to flows.", s.Leases)
}

// BigTCP raises the limits of the uplinks and the tunnels.
type BigTCP struct {
	links []int
}

// Apply names the links that cannot take large segments.
func (b *BigTCP) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	links := uplinks(p.Network)
	for _, t := range vxlans(p.Network) {
		links = append(links, t.Device.Index)
	}
	if !audit && slices.Equal(links, b.links) {
		return o
	}
	b.links = links
	unable, err := bigtcp.Apply(links)
	o.Retry = err != nil
	if len(unable) > 0 {
		err = fmt.Errorf("segments over 64 KiB cannot pass %s", strings.Join(unable, ", "))
	}
	o.Found(status.BigTCP, err, loop.Degraded, "Turn bigTCP off: the NIC, its driver and the kernel must all support it")
	return o
}

// Owned lists the limits that were raised.
func (*BigTCP) Owned(context.Context) ([]kernel.Item, error) { return bigtcp.Owned(), nil }
