// Command kubectl-k3snet is "kubectl k3snet": it runs a whole cluster's k3snet
// from any machine that reaches the API.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	build "k3snet.io/k3snet/daemon/internal/version"
)

// version is set by the linker.
var version string

func main() {
	build.Linked = version
	// client-go logs errors that it also returns.
	klog.SetLogger(logr.Discard())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	root := rootCommand()
	// kubectl completes a plugin's words by running a program of this name.
	if strings.HasPrefix(filepath.Base(os.Args[0]), "kubectl_complete-") {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}
	err := root.ExecuteContext(ctx)
	stop()
	if err == nil {
		return
	}
	if !errors.Is(err, command.ErrReported) {
		fmt.Fprintln(os.Stderr, "kubectl k3snet:", terminal.PlainLines(err.Error()))
	}
	if _, usage := errors.AsType[command.UsageError](err); usage {
		os.Exit(2)
	}
	os.Exit(1)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "kubectl-k3snet",
		Short:         "Inspect, test and move a cluster's k3snet, through the API alone",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl k3snet"},
		Args:          cobra.ArbitraryArgs,
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return cmd.Help()
			}
			return command.Unknown(cmd, args[0])
		},
	}
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return command.UsageError{Err: err} })
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	cobra.EnableCommandSorting = false
	s := newSession(root)
	root.AddCommand(
		statusCommand(s),
		doctorCommand(s),
		traceCommand(s),
		flowsCommand(s),
		command.SmokeTest(s.connect),
		bundleCommand(s),
		routesCommand(s),
		command.Migrate(s.connectAsTold),
		command.Uninstall("uninstall", s.connect),
		command.Version(),
	)
	return root
}
