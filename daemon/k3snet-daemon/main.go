// Command k3snet-daemon is k3snet's per-node agent, and the commands that
// install, inspect and remove it.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/klog/v2"

	"k3snet.io/k3snet/daemon"
	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/dataplane/node"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	build "k3snet.io/k3snet/daemon/internal/version"
	"k3snet.io/k3snet/pkg/config"
)

// version is set by the linker.
var version string

// errAnswered ends a command whose work was to print its help or the like.
var errAnswered = errors.New("answered")

func main() {
	build.Linked = version
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	root := rootCommand()
	var err error
	if len(os.Args) > 1 && strings.HasPrefix(os.Args[1], "-") {
		// A command comes first. Cobra would take any later word for one, such
		// as the value in "-iface install".
		root.SetContext(ctx)
		err = runDaemon(root, os.Args[1:])
	} else {
		err = root.ExecuteContext(ctx)
	}
	stop()
	if err == nil || errors.Is(err, errAnswered) {
		return
	}
	if !errors.Is(err, command.ErrReported) {
		fmt.Fprintln(os.Stderr, "k3snet-daemon:", terminal.PlainLines(err.Error()))
	}
	if _, usage := errors.AsType[command.UsageError](err); usage || errors.Is(err, plan.ErrMisconfigured) || errors.Is(err, kube.ErrNoCluster) {
		os.Exit(2)
	}
	os.Exit(1)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:                "k3snet-daemon",
		Args:               cobra.ArbitraryArgs,
		DisableFlagParsing: true,
		SilenceErrors:      true,
		SilenceUsage:       true,
		CompletionOptions:  cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE:               runDaemon,
	}
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return command.UsageError{Err: err} })
	cobra.EnableCommandSorting = false
	root.AddCommand(
		statusCommand(),
		doctorCommand(),
		explainCommand(),
		dropsCommand(),
		witnessCommand(),
		feedCommand(),
		dumpCommand(),
		routesCommand(),
		smokeTestCommand(),
		installCommand(),
		uninstallCommand(),
		withKubeconfig(command.Migrate),
		command.Version(),
	)
	commandHelp := root.HelpFunc()
	root.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		if cmd != root {
			commandHelp(cmd, args)
			return
		}
		var b strings.Builder
		b.WriteString("Usage: k3snet-daemon [flags]          run the pod network on this node\n" +
			"       k3snet-daemon COMMAND [flags]\n\nCommands:\n")
		for _, c := range root.Commands() {
			if c.IsAvailableCommand() {
				fmt.Fprintf(&b, "  %-11s %s\n", c.Name(), c.Short)
			}
		}
		_, _ = fmt.Fprint(cmd.OutOrStdout(), b.String(), "\n", config.Help())
	})
	return root
}

// withConfig makes cmd take the daemon's flags beside its own, and call run.
func withConfig(cmd *cobra.Command, run func(*config.Config) error) *cobra.Command {
	cmd.Args, cmd.DisableFlagParsing = cobra.ArbitraryArgs, true
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		cfg, err := loadConfig(cmd, args)
		if err != nil {
			return err
		}
		return run(cfg)
	}
	return cmd
}

// loadConfig reads the daemon's flags beside the command's own, and sets up the
// log. It is for commands with DisableFlagParsing, since cobra cannot read
// flannel's flags with one dash.
func loadConfig(cmd *cobra.Command, args []string) (*config.Config, error) {
	own := pflag.NewFlagSet(cmd.Name(), pflag.ContinueOnError)
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if f.Name != "help" {
			own.AddFlag(f)
		}
	})
	loaded, err := config.Load(args, os.Environ(), own)
	switch {
	case err != nil:
		return nil, command.UsageError{Err: err}
	case loaded.Help:
		return nil, errors.Join(errAnswered, cmd.Help())
	case loaded.Version:
		_, _ = fmt.Fprintln(cmd.OutOrStdout(), build.String())
		return nil, errAnswered
	}

	// Each step of -v is one of slog's, and 4 reaches its debug level.
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.Level(-min(loaded.Config.Verbosity, 5))}))
	slog.SetDefault(logger)
	klog.SetSlogLogger(logger)
	for _, warning := range loaded.Warnings {
		slog.Warn(warning)
	}
	if loaded.WriteTo != "" {
		return nil, cmp.Or(loaded.Write(cmd.OutOrStdout()), errAnswered)
	}
	node.TakeBridge(&loaded.Config)
	if loaded.Config.Verbosity >= 5 {
		fmt.Fprintf(os.Stderr, "effective configuration:\n%s\n", loaded.Config.Redacted())
	}
	return &loaded.Config, nil
}

func runDaemon(cmd *cobra.Command, args []string) error {
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		return command.Unknown(cmd, args[0])
	}
	cfg, err := loadConfig(cmd, args)
	if err != nil {
		return err
	}
	return daemon.Run(cmd.Context(), *cfg)
}
