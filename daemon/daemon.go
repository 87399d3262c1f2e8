// Package daemon is k3snet's per-node agent. It follows the cluster's Nodes and
// keeps the node's tunnels, routes, rules and CNI configuration as they should
// be.
package daemon

import (
	"context"
	"log/slog"

	"k3snet.io/k3snet/daemon/internal/dataplane/node"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/parts"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/serve"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

// Run serves the node until ctx ends, and then leaves everything in place, so
// that traffic flows while the daemon is down. It returns an error only for
// what waiting cannot mend; other faults become health conditions.
func Run(ctx context.Context, cfg config.Config) (err error) {
	node.TakeBridge(&cfg)
	if err := cfg.Validate(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	shared := parts.Shared{Config: &cfg, Health: status.NewHealth()}
	if cfg.Mode == config.ModeDisabled {
		slog.Info("the mode is disabled, so this node is left as it is")
		return (&serve.Server{Config: &cfg, Health: shared.Health}).Idle(ctx)
	}

	if cfg.Node.NodesFile == "" {
		shared.Client, err = kube.Connect(cfg.Node.Kubeconfig, cfg.Node.APIURL)
		if err != nil {
			return err
		}
	}
	shared.Conn, err = rtnl.Dial()
	if err != nil {
		return err
	}
	defer shared.Conn.Close()
	list, server := parts.List(shared)
	server.Loop = loop.New(plan.Facts{Config: &cfg}, list, shared.Health)
	return server.Loop.Run(ctx)
}
