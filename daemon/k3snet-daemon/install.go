package main

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/install"
	"k3snet.io/k3snet/pkg/config"
)

func installCommand() *cobra.Command {
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Place the CNI plugin on this node, and load br_netfilter",
		Long: "Copy the CNI plugin, from beside this program, to the CNI directory, and load br_netfilter.\n" +
			"It takes the daemon's flags, of which --mode and --cni-bin-dir matter here. It writes no conflist.",
		Args:               cobra.ArbitraryArgs,
		DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			cfg, err := loadConfig(cmd, args)
			if err != nil {
				return err
			}
			say := func(words ...any) { _, _ = fmt.Fprintln(cmd.OutOrStdout(), words...) }
			if cfg.Mode == config.ModeDisabled {
				say("The mode is disabled, so nothing is installed.")
				return nil
			}
			self, err := os.Executable()
			if err != nil {
				return err
			}
			files, err := install.Plugin(filepath.Join(filepath.Dir(self), "k3snet"), cfg.CNI.BinDir, dryRun)
			verb := "installed"
			if dryRun {
				verb = "would install"
			}
			for _, file := range files {
				say(verb, file)
			}
			if err == nil && len(files) == 0 {
				say("The plugin in", cfg.CNI.BinDir, "is up to date.")
			}
			if err != nil || dryRun {
				return err
			}
			// Without it pods still reach each other, so the daemon should start.
			if err := install.LoadModules(); err != nil {
				slog.Warn(err.Error())
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "check the flags, list what would be written, and change nothing")
	return cmd
}
