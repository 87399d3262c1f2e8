package command

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/smoke"
)

// SmokeTest is the command that tests the network from pods.
func SmokeTest(connect Connect) *cobra.Command {
	var o smoke.Options
	cmd := &cobra.Command{
		Use:   "smoke-test",
		Short: "Test the cluster's pod network from pods on every node",
		Long: "Test from pods on every node: other pods, Services, hairpin, the full MTU, NodePorts,\n" +
			"host ports, network policy, DNS, the API, and the way out to an address of yours.\n" +
			"It uses your kubeconfig and the DaemonSet's image, and removes what it creates.",
		Args: NoArgs,
	}
	format := OutputFlag(cmd)
	open := runsPods(cmd, connect, &o.Namespace, &o.Timeout)
	cmd.Flags().StringVarP(&o.Selector, "selector", "l", "", "test only the nodes with these labels")
	cmd.Flags().DurationVar(&o.Patience, "check-timeout", 20*time.Second, "how long a failing check is tried again")
	cmd.Flags().BoolVar(&o.Force, "force", false, "test even in the modes custom and disabled")
	cmd.Flags().StringSliceVar(&o.Egress, "egress", nil, "a HOST:PORT outside the cluster that pods should reach by TCP")
	cmd.Flags().StringSliceVar(&o.Skip, "skip", nil, "checks to leave out: "+strings.Join(smoke.Skippable(), ", "))
	cmd.Flags().Uint16Var(&o.HostPort, "host-port", 29477, "a TCP port that is free on every node")
	_ = cmd.RegisterFlagCompletionFunc("skip", cobra.FixedCompletions(smoke.Skippable(), cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := o.Validate(); err != nil {
			return UsageError{err}
		}
		client, err := open()
		if err != nil {
			return err
		}
		progress := cmd.OutOrStdout()
		if format.JSON() {
			progress = cmd.ErrOrStderr()
		}
		return smoke.Run(cmd.Context(), client, o, progress, func(r smoke.Report) error { return format.Write(cmd.OutOrStdout(), r, r.Print) })
	}
	return cmd
}
