package main

import (
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/checkup"
	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
)

// doctorPatience lets each of a node's checks wait in vain.
const doctorPatience = time.Minute

func doctorCommand(s *session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for faults in the cluster, and print their cause and fix",
		Long: "Run every node's checks, and the cluster's own: kube-proxy, DNS, the API's Service, versions and settings\n" +
			"that differ, and policies that nothing enforces. It changes nothing, and exits 1 if it finds a fault.",
	}
	format := command.OutputFlag(cmd)
	return onNodes(s, cmd, doctorPatience, func(c *remote.Cluster, scope overview.Scope) error {
		survey, err := overview.Survey(cmd.Context(), c, scope)
		if err != nil {
			return err
		}
		report, err := checkup.Run(cmd.Context(), c, scope, survey)
		if err != nil {
			return err
		}
		if err := format.Write(cmd.OutOrStdout(), report, report.Print); err != nil || report.OK {
			return err
		}
		return command.ErrReported
	})
}
