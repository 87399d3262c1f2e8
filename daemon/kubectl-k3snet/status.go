package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/kube"
)

func statusCommand(s *session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a line for each node, and the causes of what is wrong",
		Long:  "Show a line for each node, and the causes of what is wrong. It exits 1 if anything is.",
	}
	format := command.OutputFlag(cmd)
	wait := cmd.Flags().Bool("wait", false, "ask again until nothing is wrong")
	timeout := cmd.Flags().Duration("timeout", 5*time.Minute, "how long --wait goes on")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if *timeout <= 0 || cmd.Flags().Changed("timeout") && !*wait {
			return command.UsageError{Err: errors.New("--timeout must be positive, and needs --wait")}
		}
		return nil
	}
	return onNodes(s, cmd, 15*time.Second, func(c *remote.Cluster, scope overview.Scope) error {
		report, err := overview.Survey(cmd.Context(), c, scope)
		for end, said := time.Now().Add(*timeout), ""; *wait && time.Now().Before(end); {
			reason := reasonToWait(report, err)
			if reason == "" {
				break
			}
			if reason != said {
				said = reason
				cmd.PrintErrln("Waiting:", terminal.Plain(reason))
			}
			select {
			case <-cmd.Context().Done():
				return context.Cause(cmd.Context())
			case <-time.After(2 * time.Second):
			}
			report, err = overview.Survey(cmd.Context(), c, scope)
		}
		if err != nil {
			return err
		}
		if err := format.Write(cmd.OutOrStdout(), report, report.Print); err != nil || report.OK {
			return err
		}
		return command.ErrReported
	})
}

// reasonToWait returns none if all is well, or if waiting cannot help.
func reasonToWait(report overview.Report, err error) string {
	forbidden := slices.ContainsFunc(report.Nodes, func(n overview.Node) bool { return n.State == overview.Forbidden })
	switch {
	case forbidden, kube.Refused(err), errors.Is(err, overview.ErrNoSuchNode), report.OK && err == nil:
		return ""
	case err != nil:
		return err.Error()
	}
	return report.Problems[0].Text
}
