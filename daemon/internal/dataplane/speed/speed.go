// Package speed has the parts that only make packets faster: the fast path and
// BIG TCP. Both run beside the loop, since they must never delay a route.
package speed

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
	// Loading is dear, and a kernel rarely changes its mind.
	lastLoadRetry = 10 * time.Minute

	slowAdvice = "Traffic takes the ordinary path meanwhile"
)

// FastPath runs the BPF programs. They go when the daemon does.
type FastPath struct {
	open   atomic.Pointer[fastpath.FastPath]
	result atomic.Pointer[fastpath.Result]
	// blind says why changes are not seen, without which the programs must not run.
	blind atomic.Pointer[error]
	// next is the earliest time for the next load, or the next look.
	next      time.Time
	loadDelay time.Duration
}

// Watch follows what the fast path reads from the kernel.
func (f *FastPath) Watch(ctx context.Context, e loop.Events) error {
	e.Go(func() error {
		// That costs only speed, so it must not end the daemon.
		if err := fastpath.Watch(ctx, e.Wake); err != nil {
			f.blind.Store(&err)
			e.Wake()
		}
		return nil
	})
	e.Go(func() error {
		// Conntrack's settings change without a notification.
		poll := time.NewTicker(loop.PollEvery)
		defer poll.Stop()
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-poll.C:
			}
			if f.open.Load() != nil && !fastpath.ConntrackRelaxed() {
				e.Wake()
			}
		}
	})
	return nil
}

// Apply loads the programs if need be, and attaches them.
func (f *FastPath) Apply(ctx context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	if blind := f.blind.Load(); blind != nil {
		f.Stop()
		o.Found(status.FastPath, *blind, loop.Degraded, slowAdvice)
		return o
	}
	if wait := time.Until(f.next); wait > 0 {
		return loop.Outcome{Again: wait}
	}
	open := f.open.Load()
	if open == nil {
		var refused error
		open, refused = fastpath.Open()
		if refused != nil {
			_, err := loop.Remove(ctx, f)
			o.Found(status.FastPath, errors.Join(refused, err), loop.Degraded, slowAdvice)
			f.loadDelay = min(max(4*f.loadDelay, time.Second), lastLoadRetry)
			f.next, o.Again = time.Now().Add(f.loadDelay), f.loadDelay
			return o
		}
		f.open.Store(open)
	}
	result, err := open.Apply(state(p.Network))
	f.result.Store(&result)
	f.next, o.Again = time.Now().Add(restAfterApply), result.Again
	o.Tried(status.FastPath, err, loop.Degraded, slowAdvice)
	return o
}

func state(n *plan.Network) fastpath.State {
	s := fastpath.State{Bridge: n.Pods.Bridge, PodCIDRs: n.PodCIDRs}
	for _, t := range vxlans(n) {
		s.Tunnels = append(s.Tunnels, fastpath.Tunnel{Index: t.Device.Index, Local: t.Local, DeviceOnly: t.NoChecksumOffload})
	}
	for _, peer := range n.Peers {
		for _, h := range peer.Hops {
			if h.Path == plan.VXLAN {
				s.Peers = append(s.Peers, fastpath.Peer{PodCIDR: h.CIDR, Address: h.Endpoint, MAC: h.MAC})
			} else if h.Path.Untunnelled() {
				s.Peers = append(s.Peers, fastpath.Peer{PodCIDR: h.CIDR, Direct: true})
			}
		}
	}
	if len(s.Peers) > 0 {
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

// Stop detaches the programs.
func (f *FastPath) Stop() {
	if open := f.open.Swap(nil); open != nil {
		if err := open.Close(); err != nil {
			slog.Warn("detaching the fast path", "error", err)
		}
	}
}

// Owned lists what outlives the daemon.
func (*FastPath) Owned(context.Context) ([]kernel.Item, error) { return fastpath.Owned(), nil }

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
