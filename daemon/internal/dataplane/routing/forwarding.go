package routing

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

// Forwarding turns it on for the pods' families. It stays on after k3snet has
// gone, since other programs may have come to depend on it.
type Forwarding struct {
	loop.OwnsNothing
	written []plan.Sysctl
	links   []string
}

// Apply writes the settings that are not as planned.
func (f *Forwarding) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n, want := p.Network, p.Network.Forwarding()
	if !audit && slices.Equal(want, f.written) && slices.Equal(n.Links, f.links) {
		return o
	}
	changed, err := ensureSysctls(want)
	if n.Has(inet.IPv6) {
		did, failed := sysctl.ForwardIPv6(n.Pods.Bridge)
		if errors.Is(failed, fs.ErrNotExist) {
			failed = fmt.Errorf("this node has IPv6 pods, but its kernel has IPv6 turned off: %w", failed)
		}
		changed, err = changed || did, errors.Join(err, failed, sysctl.KeepAdvertisements(n.Links))
	}
	f.written, f.links = want, n.Links
	o.Tried(status.Forwarding, err, loop.Unready, "In a container, mount the host's /proc/sys/net at /host/proc/sys/net")
	o.RepairedIf(changed && err == nil && p.Gate.Served, "sysctl")
	return o
}

func ensureSysctls(settings []plan.Sysctl) (changed bool, err error) {
	for _, s := range settings {
		did, failed := sysctl.EnsureIfPresent(s.Name, s.Value)
		changed, err = changed || did, errors.Join(err, failed)
	}
	return changed, err
}
