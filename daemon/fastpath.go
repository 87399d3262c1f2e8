package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/dataplane/speed/bigtcp"
	"k3snet.io/k3snet/daemon/internal/dataplane/speed/fastpath"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
)

const (
	// A burst of pods costs the fast path one look at the links in this time.
	accelerateEvery = 100 * time.Millisecond
	// Loading is dear, and a kernel rarely changes its mind.
	lastLoadRetry = 10 * time.Minute

	slowAdvice = "Traffic takes the ordinary path meanwhile"
)

// accelerator runs the fast path and BIG TCP. It follows the loop's snapshots on
// a goroutine of its own: they are only speed, and must never delay a route.
type accelerator struct {
	wake   chan struct{}
	open   atomic.Pointer[fastpath.FastPath]
	result atomic.Pointer[fastpath.Result]
}

func (a *accelerator) poke() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// accelerate runs until ctx ends, or until both settings' leftovers are gone if
// both are off. It begins with the first snapshot.
func (d *daemon) accelerate(ctx context.Context) {
	a, cfg := &d.accelerator, d.cfg
	defer func() {
		if f := a.open.Swap(nil); f != nil {
			if err := f.Close(); err != nil {
				slog.Warn("detaching the fast path", "error", err)
			}
		}
	}()
	if cfg.FastPath || cfg.BigTCP {
		d.tasks.Go(func() {
			if err := fastpath.Watch(ctx, a.poke); err != nil {
				d.report(status.FastPath, err, degraded, slowAdvice)
			}
		})
	}
	poll := time.NewTicker(pollEvery)
	defer poll.Stop()
	var again <-chan time.Time
	var nextLoad time.Time
	for loadDelay := time.Second; ; {
		select {
		case <-ctx.Done():
			return
		case <-a.wake:
		case <-again:
		case <-poll.C:
			// Conntrack's settings change without a notification.
			if a.open.Load() == nil || fastpath.ConntrackRelaxed() {
				continue
			}
		}
		s := d.shown.Load()
		if s.released {
			d.decelerate()
		}
		if s.plan == nil {
			continue
		}

		wait, err := auditEvery, d.applyBigTCP(s)
		switch {
		case !cfg.FastPath:
			err = errors.Join(err, d.removeFastPath())
			if err == nil && !cfg.BigTCP {
				return
			}
		case a.open.Load() == nil && time.Now().After(nextLoad):
			f, refused := fastpath.Open()
			if a.open.Store(f); refused != nil {
				d.report(status.FastPath, errors.Join(refused, kernel.Remove(fastpath.Owned())), degraded, slowAdvice)
				nextLoad, loadDelay = time.Now().Add(loadDelay), min(4*loadDelay, lastLoadRetry)
			}
		}
		if f := a.open.Load(); f != nil {
			result, failed := f.Apply(d.fastPathState(s))
			a.result.Store(&result)
			d.report(status.FastPath, failed, degraded, slowAdvice)
			if err = errors.Join(err, failed); result.Again > 0 {
				wait = result.Again
			}
		} else if cfg.FastPath {
			wait = min(wait, time.Until(nextLoad))
		}
		if err != nil {
			wait = min(wait, lastRetry)
		}
		again = time.After(wait)
		select {
		case <-ctx.Done():
		case <-time.After(accelerateEvery):
		}
	}
}

// decelerate undoes both settings on a node that goes back to flannel.
func (d *daemon) decelerate() {
	var err error
	if f := d.accelerator.open.Swap(nil); f != nil {
		err = f.Close()
	}
	d.reportLeftover(status.FastPath, errors.Join(err, kernel.Remove(fastpath.Owned())))
	err = kernel.Remove(bigtcp.Owned())
	d.reportLeftover(status.BigTCP, err)
}

// reportLeftover is report for a setting that is off, which has a condition
// only once undoing it has failed.
func (d *daemon) reportLeftover(name string, err error) {
	if err != nil || slices.ContainsFunc(d.conditions.List(), func(c status.Condition) bool { return c.Name == name }) {
		d.report(name, err, degraded, "It is off, but not all that it changed could be restored")
	}
}

func (d *daemon) removeFastPath() error {
	err := kernel.Remove(fastpath.Owned())
	d.reportLeftover(status.FastPath, err)
	return err
}

func (d *daemon) applyBigTCP(s *snapshot) error {
	if !d.cfg.BigTCP {
		err := kernel.Remove(bigtcp.Owned())
		d.reportLeftover(status.BigTCP, err)
		return err
	}
	links := uplinks(s)
	for _, t := range d.vxlanTunnels(s) {
		links = append(links, t.Index)
	}
	unable, err := bigtcp.Apply(links)
	fault := err
	if len(unable) > 0 {
		fault = fmt.Errorf("segments over 64 KiB cannot pass %s", strings.Join(unable, ", "))
	}
	d.report(status.BigTCP, fault, degraded, "Turn bigTCP off: the NIC, its driver and the kernel must all support it")
	return err
}

func uplinks(s *snapshot) []int {
	indexes := map[int]bool{}
	for f, l := range s.plan.Uplink.Links {
		if s.plan.Uplink.Local[f].IsValid() {
			indexes[int(l.Index)] = true
		}
	}
	return slices.Sorted(maps.Keys(indexes))
}

func (d *daemon) vxlanTunnels(s *snapshot) (tunnels []fastpath.Tunnel) {
	for _, t := range s.plan.Tunnels {
		if dev, ok := s.devices[t.Name]; ok && t.Path == plan.VXLAN {
			tunnels = append(tunnels, fastpath.Tunnel{Index: int(dev.Index), Local: t.Local, DeviceOnly: !d.cfg.VXLAN.ChecksumOffload})
		}
	}
	return tunnels
}

func (d *daemon) fastPathState(s *snapshot) fastpath.State {
	state := fastpath.State{Bridge: d.cfg.Bridge, PodCIDRs: s.plan.PodCIDRs, Tunnels: d.vxlanTunnels(s)}
	for i := range s.plan.Peers {
		for _, h := range s.plan.Peers[i].Hops {
			switch h.Path {
			case plan.VXLAN:
				state.Peers = append(state.Peers, fastpath.Peer{PodCIDR: h.CIDR, Address: h.Endpoint, MAC: h.MAC})
			case plan.Direct, plan.External:
				state.Peers = append(state.Peers, fastpath.Peer{PodCIDR: h.CIDR, Direct: true})
			}
		}
	}
	if len(state.Peers) > 0 {
		state.Uplinks = uplinks(s)
	}
	return state
}

// status returns nil unless the fast path runs.
func (a *accelerator) status() *status.FastPathStatus {
	f, result := a.open.Load(), a.result.Load()
	if f == nil || result == nil {
		return nil
	}
	c, err := f.Counters()
	if err != nil {
		return nil
	}
	return &status.FastPathStatus{
		Pods: result.Pods, ShapedPods: result.Shaped, Limits: result.Limits,
		Packets:      map[string]uint64{"local": c.Local, "vxlan": c.VXLAN, "direct": c.Direct},
		Encapsulated: c.Encapsulated, Decapsulated: c.Decapsulated, Leases: c.Permits,
	}
}
