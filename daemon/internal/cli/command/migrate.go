package command

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/migrate"
)

// Migrate is the command that moves a cluster from flannel and back.
// It finds k3snet by itself, so connect may return no namespace.
func Migrate(connect Connect) *cobra.Command {
	var opts migrate.Options
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Move a cluster from flannel to k3snet under running pods, or back",
		Long: `Move a cluster from flannel's DaemonSet to k3snet's, one node at a time. Pods keep
their addresses and connections. Apply k3snet's manifest first.

migrate checks the cluster, gives k3snet flannel's settings, and verifies each node
before the next. It stops at a failure. Run it again to resume.`,
		Args: NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if opts.Timeout <= 0 {
				return UsageError{errors.New("--timeout must be above zero")}
			}
			api, namespace, err := connect(cmd.Context())
			if err != nil {
				return err
			}
			opts.Namespace = namespace
			return migrate.Run(cmd.Context(), api, opts, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&opts.DryRun, "dry-run", false, "check the cluster and print the plan; change nothing")
	flags.BoolVar(&opts.Rollback, "rollback", false, "hand the nodes back to flannel")
	flags.BoolVar(&opts.Force, "force", false, "go on although flannel's pod has other containers, or its ConfigMap no cni-conf.json")
	flags.StringSliceVar(&opts.Nodes, "node", nil, "move only these nodes (default: all)")
	flags.StringVar(&opts.Flannel, "flannel-daemonset", "", "flannel's DaemonSet as namespace/name (default: the one that runs flanneld)")
	flags.DurationVar(&opts.Timeout, "timeout", 3*time.Minute, "how long to wait for each step on a node")
	return cmd
}
