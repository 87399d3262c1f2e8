// Package uninstall takes k3snet off a node. It finds what is ours by its marks
// and needs no saved state.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/cli/install"
	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/dataplane/routing"
	"k3snet.io/k3snet/daemon/internal/dataplane/speed/bigtcp"
	"k3snet.io/k3snet/daemon/internal/dataplane/speed/fastpath"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/pkg/config"
	"k3snet.io/k3snet/pkg/podnet"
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
func Run(ctx context.Context, cfg *config.Config, opts Options) (report Report, err error) {
	if !opts.DryRun {
		lock, err := nodefiles.Lock()
		if errors.Is(err, nodefiles.ErrLocked) {
			return report, fmt.Errorf("%w and would put everything back; stop it first", err)
		}
		if err != nil {
			return report, err
		}
		defer func() { _ = lock.Close() }()
	}
	// A bridge under another network's conflist is that network's.
	inForce, ours := nodefiles.InForce(cfg.CNI.ConfDir)
	ownPods := ours || inForce == "" || inForce == nodefiles.ConflistPath(cfg.CNI)
	if !ownPods {
		report.Notes = append(report.Notes, fmt.Sprintf("The bridge %s and its pods stay, since the runtime now uses %s.", cfg.Bridge, inForce))
	}
	// Whoever starts them, pods depend on our rules and routes while those exist.
	rules, _ := firewall.Remove(true)
	pods, err := podnet.List()
	switch {
	case opts.Force, !ownPods && len(rules) == 0:
	case err != nil:
		return report, fmt.Errorf("cannot tell whether pods are running, so nothing was removed; --force goes on anyway: %w", err)
	case len(pods) > 0 && opts.DryRun:
		report.Notes = append(report.Notes, fmt.Sprintf("%d pods are running here, so a real run needs --force.", len(pods)))
	case len(pods) > 0:
		return report, fmt.Errorf("%d pods are running on this node and would lose their network; drain it first, or give --force", len(pods))
	}

	var errs []error
	take := func(removed []string, err error) {
		report.Removed, errs = append(report.Removed, removed...), append(errs, err)
	}
	// The conflist goes first, so that no pod starts meanwhile.
	take(nodefiles.Remove(nodefiles.ConflistPath(cfg.CNI), opts.DryRun))
	take(Acceleration(opts.DryRun))
	if ownPods {
		take(podnet.Remove(cfg.Bridge, opts.DryRun))
		plugin := install.Owned(cfg.CNI.BinDir)
		take(kernel.Names(plugin), nil)
		if !opts.DryRun {
			take(nil, kernel.Remove(plugin))
		}
	}
	take(removeRouting(cfg, opts.DryRun))
	take(firewall.Remove(opts.DryRun))
	take(removeFiles(cfg, opts.DryRun))
	if cfg.Node.NodesFile == "" {
		if client, err := kube.Connect(cfg.Node.Kubeconfig, cfg.Node.APIURL); err == nil {
			take(withdraw(ctx, client, cfg, opts.DryRun))
		} else if cfg.Node.Kubeconfig != "" {
			take(nil, err)
		} else {
			report.Notes = append(report.Notes, "The Node object was left as it is; give --kubeconfig to remove its annotations and condition.")
		}
	}
	report.Notes = append(report.Notes, "IP forwarding stays on, since other programs may depend on it.")
	return report, errors.Join(errs...)
}

// Acceleration undoes the fast path and BIG TCP.
func Acceleration(dryRun bool) (removed []string, err error) {
	items := append(fastpath.Owned(), bigtcp.Owned()...)
	if !dryRun {
		err = kernel.Remove(items)
	}
	return kernel.Names(items), err
}

func removeRouting(cfg *config.Config, dryRun bool) ([]string, error) {
	links, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer links.Close()
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return routing.New(cfg, links, conn, func(string) {}).Remove(dryRun)
}

func removeFiles(cfg *config.Config, dryRun bool) (removed []string, err error) {
	paths := []string{nodefiles.Socket, nodefiles.LockFile, nodefiles.RunDir + "/node.json"}
	dirs := []string{nodefiles.RunDir, nodefiles.StateDir}
	// A key elsewhere is one that the user gave us.
	if key := cfg.WireGuard.KeyFile; filepath.Dir(key) == nodefiles.StateDir {
		paths = append(paths, key)
	}
	if nodefiles.OwnsSubnetEnv(cfg.SubnetFile) {
		paths = append(paths, cfg.SubnetFile)
	}
	dirs = append(dirs, filepath.Dir(config.Default().SubnetFile))
	for _, path := range paths {
		some, failed := nodefiles.Remove(path, dryRun)
		// The lock is there because this run took it.
		if err = errors.Join(err, failed); path != nodefiles.LockFile {
			removed = append(removed, some...)
		}
	}
	if !dryRun {
		for _, dir := range dirs {
			_ = os.Remove(dir) // unless it has other files, or is a mount
		}
	}
	return removed, err
}

func withdraw(ctx context.Context, client *kube.Client, cfg *config.Config, dryRun bool) ([]string, error) {
	name, err := cluster.OwnName(ctx, client, cfg.Node)
	if err != nil {
		return nil, err
	}
	view, err := cluster.Load(ctx, client, cfg, name)
	if err != nil {
		return nil, fmt.Errorf("the Node's annotations stay: %w", err)
	}
	self := view.Node(name)
	if self == nil {
		return nil, nil
	}
	patch := cluster.Withdraw(self, cfg.AnnotationPrefix)
	if patch == nil {
		return nil, nil
	}
	if !dryRun {
		if err := patch.Send(ctx, client); err != nil {
			return nil, fmt.Errorf("the Node's annotations stay: %w", err)
		}
	}
	return slices.Sorted(slices.Values(patch.Describe())), nil
}
