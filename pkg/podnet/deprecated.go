package podnet

import (
	"context"
	"errors"
	"fmt"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/pods"
)

// WriteNode replaces node.json atomically, unless it says n already.
//
// Deprecated: the daemon writes this file. Use daemon.Run, or a standalone [Network].
func WriteNode(n Node) (changed bool, err error) { return pods.WriteSettings(n.settings()) }

// Repair makes the bridge, its ports, the leases, the host ports and the
// shaping what n and the running pods call for. It returns the kinds of thing
// that it changed: bridge, port, lease, hostport and shaping.
//
// It writes nothing when all is right, carries on past errors, needs only
// CAP_NET_ADMIN, and is safe beside running ADDs and DELs.
//
// Deprecated: the daemon repairs the node. Use daemon.Run.
func Repair(n Node) (repaired []string, err error) {
	ctx, settings := context.Background(), n.settings()
	links, err := pods.RepairLinks(ctx, settings)
	if errors.Is(err, ErrInvalid) {
		return nil, err
	}
	repaired, errs := links.Repaired, []error{err}
	if links.LeasesOff {
		changed, err := pods.RepairLeases(ctx, settings)
		errs = append(errs, err)
		if changed {
			repaired = append(repaired, "lease")
		}
	}
	changed, err := pods.RepairHostPorts(ctx, settings)
	errs = append(errs, err)
	if changed {
		repaired = append(repaired, "hostport")
	}
	if !pods.HasBridgeNetfilter() {
		const advice = "run modprobe br_netfilter, or Services will fail between pods of this node"
		errs = append(errs, fmt.Errorf("%w: %s", ErrNoBridgeNetfilter, advice))
	}
	return repaired, errors.Join(errs...)
}

// Remove deletes all that this package made, which cuts off running pods, and
// returns a line for each thing. It needs no saved state, and carries on past
// errors. A bridge that k3snet never took on stays, with its pods and leases.
//
// Deprecated: use k3snet-daemon uninstall, which also removes what the daemon made.
func Remove(bridge string, dryRun bool) (removed []string, err error) {
	items, err := pods.Owned(bridge)
	if !dryRun {
		err = errors.Join(err, kernel.Remove(items))
	}
	return kernel.Names(items), err
}

// HandToFlannel makes sure that our pods are still deleted once flannel's
// conflist is in force: it has flannel's plugin pass their DEL on to ours.
//
// Deprecated: the daemon does this in a rollback.
func HandToFlannel() error { return pods.HandToFlannel(context.Background()) }

// HostPortPackets counts the connections that reached a host port on loopback,
// and on an address other than the primary ones. The counts start again when
// the rules are rebuilt.
//
// Deprecated: read the daemon's metrics.
func HostPortPackets(n Node) (loopback, nonPrimary uint64, err error) {
	return pods.HostPortPackets(n.settings())
}
