package command

import (
	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/fleet"
)

// Uninstall is the command that removes k3snet from a cluster, under the given name.
func Uninstall(name string, connect Connect) *cobra.Command {
	var o fleet.UninstallOptions
	cmd := &cobra.Command{
		Use:   name,
		Short: "Remove a DaemonSet installation from every node, and from the API",
		Long: "Stop the daemons, run uninstall on every node, and delete the manifest's objects.\n" +
			"It uses your kubeconfig. If it is interrupted, run it again. It also works after helm uninstall.",
		Args: NoArgs,
	}
	open := runsPods(cmd, connect, &o.Namespace, &o.Timeout)
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "list what each node would lose, and remove nothing")
	cmd.Flags().BoolVar(&o.Force, "force", false, "go on although pods are running; they lose their network")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := open()
		if err != nil {
			return err
		}
		return fleet.Uninstall(cmd.Context(), client, o, cmd.OutOrStdout())
	}
	return cmd
}
