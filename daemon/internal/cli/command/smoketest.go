package command

import (
	"errors"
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
		Long: "Test pod-to-pod, Service, hairpin and full-MTU traffic from pods on every node.\n" +
			"It uses your kubeconfig and the DaemonSet's image, and removes what it creates.",
		Args: NoArgs,
	}
	open := runsPods(cmd, connect, &o.Namespace, &o.Timeout)
	cmd.Flags().StringVarP(&o.Selector, "selector", "l", "", "test only the nodes with these labels")
	cmd.Flags().DurationVar(&o.Patience, "check-timeout", 20*time.Second, "how long a failing check is tried again")
	cmd.Flags().BoolVar(&o.Force, "force", false, "test even in the modes custom and disabled")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if o.Patience <= 0 {
			return UsageError{errors.New("--check-timeout must be positive")}
		}
		client, err := open()
		if err != nil {
			return err
		}
		return smoke.Run(cmd.Context(), client, o, cmd.OutOrStdout())
	}
	return cmd
}
