package speed

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/dataplane/speed/fastpath"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

const (
	trialAdvice = "The VXLAN device carries the traffic meanwhile. Look at the NIC's offloads (ethtool -k), " +
		"and at firewalls that drop UDP with no checksum"

	// One peer's silence should not decide.
	targetsPerTunnel = 3
)

// A trial runs the self-check. Pods' packets skip the VXLAN devices only after
// it, and not while it fails.
type trial struct {
	wake func()

	mu sync.Mutex
	// tried is what the latest check is about.
	tried fastpath.State
	// ways has the targets of the check to come, by tunnel.
	ways   [][]fastpath.Target
	due    bool
	cancel func() // of the check that runs, or of the wait for the next
	busy   bool
	failed error
	delay  time.Duration
}

// linkChanged takes the kernel's word that a link has, which includes its offloads.
func (t *trial) linkChanged(index int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if slices.Contains(t.tried.Uplinks, index) {
		t.due, t.delay = true, 0
	}
}

// plan reports whether s has to be on trial.
func (t *trial) plan(s fastpath.State, n *plan.Network) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !reflect.DeepEqual(s, t.tried) {
		t.tried, t.due, t.delay = s, true, 0
	}
	if t.due {
		t.stop()
		t.ways = targets(n)
		t.busy = len(t.ways) > 0
		// With nobody to ask, it stays due.
		if t.due = !t.busy; t.due {
			t.failed = nil
		}
	}
	return t.busy || t.failed != nil
}

// run starts the check that is planned, if any, and returns why the last one has failed.
func (t *trial) run(ctx context.Context, open *fastpath.FastPath) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ways := t.ways; len(ways) > 0 {
		t.ways = nil
		ctx, t.cancel = context.WithCancel(ctx)
		go func() { t.record(ctx, check(ctx, open, ways)) }()
	}
	return t.failed
}

// check returns the worst of the tunnels' results.
func check(ctx context.Context, open *fastpath.FastPath, ways [][]fastpath.Target) (worst error) {
	for _, targets := range ways {
		if err := open.Check(ctx, targets); errors.Is(err, fastpath.ErrUnchecked) {
			worst = err
		} else if err != nil {
			return err
		}
	}
	return worst
}

func (t *trial) record(ctx context.Context, result error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	t.stop()
	defer t.wake()
	// A host's firewall may well drop the check, so silence is no fault. Nor does it end one.
	if !errors.Is(result, fastpath.ErrUnchecked) {
		t.failed = result
	}
	if result == nil {
		slog.Info("the fast path has passed its self-check")
		return
	}
	t.delay = longer(t.delay)
	again := time.AfterFunc(t.delay, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.due = true
		t.wake()
	})
	t.cancel = func() { again.Stop() }
}

func (t *trial) stop() {
	if t.cancel != nil {
		t.cancel()
	}
	t.cancel, t.busy, t.ways = nil, false, nil
}

func (t *trial) reset() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stop()
	t.tried, t.failed = fastpath.State{}, nil
}

// targets picks a few peers of each tunnel, from a random one on.
func targets(n *plan.Network) (ways [][]fastpath.Target) {
	for _, tunnel := range vxlans(n) {
		var found []fastpath.Target
		for i, start := 0, rand.IntN(len(n.Peers)+1); i < len(n.Peers) && len(found) < targetsPerTunnel; i++ {
			peer := n.Peers[(start+i)%len(n.Peers)]
			for _, h := range peer.Hops {
				if own := inet.First(n.PodCIDRs, inet.FamilyOf(h.CIDR.Addr())); own.IsValid() && h.Path == plan.VXLAN && h.Tunnel == tunnel.Name {
					found = append(found, fastpath.Target{
						Node: peer.Node.Name, Tunnel: tunnel.Device.Index, MTU: min(h.MTU, tunnel.MTU),
						From: own.Addr(), To: h.CIDR.Addr(), FromMAC: tunnel.MAC, ToMAC: h.MAC,
					})
				}
			}
		}
		if len(found) > 0 {
			ways = append(ways, found)
		}
	}
	return ways
}
