package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/uninstall"
)

func uninstallCommand() *cobra.Command {
	var opts uninstall.Options
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove k3snet's links, routes, rules, files and annotations from this node",
		Long: "Remove k3snet's links, routes, rules, files and annotations from this node.\n" +
			"It takes the daemon's flags too: give it those that move directories or reach the API.",
		Args:               cobra.ArbitraryArgs,
		DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			cfg, err := loadConfig(cmd, args)
			if err != nil {
				return err
			}
			report, err := uninstall.Run(cmd.Context(), cfg, opts)
			verb := "removed"
			if opts.DryRun {
				verb = "would remove"
			}
			out := cmd.OutOrStdout()
			for _, item := range report.Removed {
				_, _ = fmt.Fprintln(out, verb, item)
			}
			if len(report.Removed) == 0 && err == nil {
				_, _ = fmt.Fprintln(out, "Nothing of k3snet's is on this node.")
			}
			for _, note := range report.Notes {
				_, _ = fmt.Fprintln(out, note)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "list what would be removed, and change nothing")
	cmd.Flags().BoolVar(&opts.Force, "force", false, "go on although pods are running; they lose their network")
	cmd.AddCommand(withNamespace(func(connect command.Connect) *cobra.Command { return command.Uninstall("cluster", connect) }))
	return cmd
}
