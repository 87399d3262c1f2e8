package main

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/overview"
	"k3snet.io/k3snet/daemon/internal/cli/remote"
	"k3snet.io/k3snet/daemon/internal/kube"
)

// onNodes makes cmd take the nodes to ask as its arguments or by their labels, and call run.
func onNodes(s *session, cmd *cobra.Command, patience time.Duration, run func(*remote.Cluster, overview.Scope) error) *cobra.Command {
	var scope overview.Scope
	cmd.Use += " [NODE...]"
	cmd.Flags().StringVarP(&scope.Selector, "selector", "l", "", "ask only the nodes with these labels")
	cmd.Flags().DurationVar(&scope.Patience, "node-timeout", patience, "how long to wait for one node's answer")
	cmd.ValidArgsFunction = s.completeNames(kube.NodesPath)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if scope.Patience <= 0 {
			return command.UsageError{Err: errors.New("--node-timeout must be positive")}
		}
		scope.Names, scope.Progress = args, cmd.ErrOrStderr()
		c, err := s.cluster(cmd.Context())
		if err == nil {
			err = run(c, scope)
		}
		if errors.Is(err, overview.ErrNoSuchNode) {
			return command.UsageError{Err: err}
		}
		return err
	}
	return cmd
}

// completeNames offers those of a collection's objects.
func (s *session) completeNames(path string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), 10*time.Second)
		defer cancel()
		api, err := kube.ConnectAs(s.caller())
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		objects, _ := kube.List[struct{ Metadata kube.Meta }](ctx, api, path, nil) // a shell has no place for an error
		for _, o := range objects {
			if !slices.Contains(args, o.Metadata.Name) {
				names = append(names, o.Metadata.Name)
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func (s *session) completeContexts(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	kubeconfig, _ := s.caller().RawConfig()
	return slices.Sorted(maps.Keys(kubeconfig.Contexts)), cobra.ShellCompDirectiveNoFileComp
}
