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
	// advertised is the uplink, if it is known to take router advertisements.
	advertised string
}

// Apply writes the settings that are not as planned.
func (f *Forwarding) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n, want := p.Network, p.Network.Forwarding()
	if !audit && slices.Equal(want, f.written) {
		return o
	}
	changed, err := ensureSysctls(want)
	if n.Has(inet.IPv6) {
		did, failed := sysctl.ForwardIPv6(n.Pods.Bridge)
		if errors.Is(failed, fs.ErrNotExist) {
			failed = fmt.Errorf("this node has IPv6 pods, but its kernel has IPv6 turned off: %w", failed)
		}
		changed, err = changed || did, errors.Join(err, failed, f.followUplink(n.Uplink.Link().Name))
	}
	f.written = want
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

// followUplink gives an uplink that was made again, and so is back at the
// kernel's default, the accept_ra that it had.
func (f *Forwarding) followUplink(name string) (err error) {
	setting := sysctl.IPv6(name, "accept_ra")
	switch now, _ := sysctl.Get(setting); {
	case now == "2":
		f.advertised = name
	case now == "1" && f.advertised == name:
		_, err = sysctl.Ensure(setting, "2")
	}
	return err
}
