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
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Place the CNI plugin on this node, and load br_netfilter",
		Long: "Copy the CNI plugin, from beside this program, to the CNI directory, and load br_netfilter.\n" +
			"It takes the daemon's flags, of which --mode and --cni-bin-dir matter here. It writes no conflist.",
	}
	dryRun := cmd.Flags().Bool("dry-run", false, "check the flags, list what would be written, and change nothing")
	return withConfig(cmd, func(cfg *config.Config) error {
		say := func(words ...any) { _, _ = fmt.Fprintln(cmd.OutOrStdout(), words...) }
		if cfg.Mode == config.ModeDisabled {
			say("The mode is disabled, so nothing is installed.")
			return nil
		}
		self, err := os.Executable()
		if err != nil {
			return err
		}
		update, err := install.Compare(filepath.Join(filepath.Dir(self), "k3snet"), cfg.CNI.BinDir)
		if err != nil {
			return err
		}
		if len(update.Files) == 0 {
			say("The plugin in", cfg.CNI.BinDir, "is up to date.")
		}
		if *dryRun {
			for _, file := range update.Files {
				say("would install", file)
			}
			return nil
		}
		written, err := update.Write(cmd.Context())
		for _, file := range written {
			say("installed", file)
		}
		if err != nil {
			return err
		}
		// Without it pods still reach each other, so the daemon should start.
		if err := install.LoadModules(); err != nil {
			slog.Warn(err.Error())
		}
		return nil
	})
}
