package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/doctor"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/pkg/config"
)

// unanswered says what to do when a question to the daemon has failed.
func unanswered(err error) error {
	if _, refused := errors.AsType[status.Refusal](err); refused {
		return errors.New(terminal.Plain(err.Error()))
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as root", err)
	}
	return fmt.Errorf("the daemon is not running on this node, or does not answer (%w); k3snet-daemon doctor works without it", err)
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show this node, its peers and its pods", Args: command.NoArgs}
	format := command.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := status.Fetch(cmd.Context())
		if err != nil {
			return unanswered(err)
		}
		return format.Write(cmd.OutOrStdout(), status, func(w io.Writer) error { return doctor.PrintStatus(w, status) })
	}
	return cmd
}

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for faults on this node, and print their cause and fix",
		Long: "Look for faults on this node, and print their cause and fix. It exits 1 if it finds one.\n" +
			"It takes the settings of the running daemon. If that is down, give doctor the daemon's flags.\n" +
			"With a --kubeconfig that may list NetworkPolicies, it also checks that something enforces them.",
	}
	format := command.OutputFlag(cmd)
	return withConfig(cmd, func(cfg *config.Config) error {
		report, err := doctor.Run(cmd.Context(), *cfg)
		if err != nil {
			return err
		}
		if err := format.Write(cmd.OutOrStdout(), report, report.Print); err != nil || report.OK {
			return err
		}
		return command.ErrReported
	})
}
