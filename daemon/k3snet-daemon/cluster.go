package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/smoke"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/pkg/config"
)

// withKubeconfig builds a command that acts on the caller's cluster, with the flag that finds it.
func withKubeconfig(build func(command.Connect) *cobra.Command) *cobra.Command {
	var kubeconfig string
	cmd := build(func(context.Context) (*kube.Client, string, error) {
		api, err := kube.ConnectAsCaller(kubeconfig)
		return api, "", err
	})
	cmd.Flags().StringVar(&kubeconfig, "kubeconfig", "", "your credentials (default: as kubectl finds them)")
	return cmd
}

// withNamespace is withKubeconfig for a command that must be told where k3snet is.
func withNamespace(build func(command.Connect) *cobra.Command) *cobra.Command {
	var namespace string
	cmd := withKubeconfig(func(connect command.Connect) *cobra.Command {
		return build(func(ctx context.Context) (*kube.Client, string, error) {
			if namespace == "" {
				return nil, "", command.UsageError{Err: errors.New("--namespace must not be empty")}
			}
			api, _, err := connect(ctx)
			return api, namespace, err
		})
	})
	cmd.Flags().StringVarP(&namespace, "namespace", "n", "kube-system", "where k3snet's DaemonSet is")
	return cmd
}

func smokeTestCommand() *cobra.Command {
	cmd := withNamespace(command.SmokeTest)
	cmd.AddCommand(&cobra.Command{
		Use: "agent TASK", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return smoke.Agent(cmd.Context(), args[0], "/dev/termination-log")
		},
	})
	return cmd
}

func routesCommand() *cobra.Command {
	cmd, run := command.Routes()
	cmd.Long += "\nThe Nodes come from --nodes-file, or from the API with --kubeconfig or kubectl's credentials."
	return withConfig(cmd, func(cfg *config.Config) error {
		return run(cfg, func() (*kube.Client, error) {
			switch {
			case cfg.Node.NodesFile != "":
				return nil, nil
			case cfg.Node.APIURL != "":
				return kube.Connect(cfg.Node.Kubeconfig, cfg.Node.APIURL)
			}
			return kube.ConnectAsCaller(cfg.Node.Kubeconfig)
		})
	})
}
