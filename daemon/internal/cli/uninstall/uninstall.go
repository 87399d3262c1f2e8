// Package uninstall takes k3snet off a node. Each part finds what is its own by
// its marks, so no saved state is needed.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k3snet.io/k3snet/daemon/internal/cli/install"
	"k3snet.io/k3snet/daemon/internal/cluster/membership"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/dataplane/node"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/parts"
	"k3snet.io/k3snet/daemon/internal/serve"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/config"
)

// Options say how far to go.
type Options struct {
	DryRun bool
	// Force goes on under running pods, which lose their network.
	Force bool
}

// Report lists what was removed, or would be, and what the user should know.
type Report struct {
	Removed []string
	Notes   []string
}

// Run carries on past errors, so that a second run has less to do.
func Run(ctx context.Context, cfg *config.Config, opts Options) (report Report, _ error) {
	if !opts.DryRun {
		lock, err := serve.TakeLock()
		if errors.Is(err, serve.ErrLocked) {
			return report, fmt.Errorf("%w and would put everything back; stop it first", err)
		}
		if err != nil {
			return report, err
		}
		defer lock.Release()
	}
	inForce, foreign := node.NewBridge(cfg.Bridge, cfg.CNI.ConfDir).Foreign()
	if foreign {
		report.Notes = append(report.Notes, fmt.Sprintf("The bridge %s and its pods stay, since the runtime now uses %s.", cfg.Bridge, inForce))
	}
	// Whoever starts them, pods depend on our rules and routes while those exist.
	rules, _ := firewall.New(cfg.Firewall.Mode).Table.Owned(ctx)
	running, err := pods.List()
	switch {
	case opts.Force, foreign && len(rules) == 0:
	case err != nil:
		return report, fmt.Errorf("cannot tell whether pods are running, so nothing was removed; --force goes on anyway: %w", err)
	case len(running) > 0 && opts.DryRun:
		report.Notes = append(report.Notes, fmt.Sprintf("%d pods are running here, so a real run needs --force.", len(running)))
	case len(running) > 0:
		return report, fmt.Errorf("%d pods are running on this node and would lose their network; "+
			"stop them (a drain leaves those of DaemonSets), or give --force", len(running))
	}

	list, _ := parts.List(parts.Shared{Config: cfg})
	items, err := loop.Owned(ctx, list)
	if !foreign {
		items = append(items, install.Owned(cfg.CNI.BinDir)...)
	}
	errs := []error{err, report.remove(items, opts.DryRun)}

	// The Node comes last: the API may be slow, and no pod must start meanwhile.
	if cfg.Node.NodesFile == "" {
		client, err := kube.Connect(cfg.Node.Kubeconfig, cfg.Node.APIURL)
		switch {
		case err == nil:
			items, err := (&membership.Publisher{Config: cfg, Client: client}).Owned(ctx)
			errs = append(errs, err, report.remove(items, opts.DryRun))
		case cfg.Node.Kubeconfig != "":
			errs = append(errs, err)
		default:
			report.Notes = append(report.Notes, "The Node object was left as it is; give --kubeconfig to remove its annotations and condition.")
		}
	}
	report.Notes = append(report.Notes, "IP forwarding stays on, since other programs may depend on it.")
	return report, errors.Join(errs...)
}

// remove lists the items that have gone, or would.
func (r *Report) remove(items []kernel.Item, dryRun bool) error {
	var errs []error
	for _, item := range items {
		var err error
		if !dryRun {
			err = item.Remove()
		}
		if err == nil && item.Name != "" {
			r.Removed = append(r.Removed, item.Name)
		}
		errs = append(errs, err)
	}
	return errors.Join(slices.Compact(errs)...)
}
