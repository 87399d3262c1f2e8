package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/smoke"
	"k3snet.io/k3snet/daemon/internal/kube"
)

func smokeTestCommand() *cobra.Command {
	var o smoke.Options
	cmd := &cobra.Command{
		Use:   "smoke-test",
		Short: "Test the cluster's pod network from pods on every node",
		Long: "Test pod-to-pod, Service, hairpin and full-MTU traffic from pods on every node.\n" +
			"It uses your kubeconfig and the DaemonSet's image, and removes what it creates.",
		Args: noArgs,
	}
	connect := clusterFlags(cmd, &o.Namespace, &o.Timeout)
	cmd.Flags().StringVarP(&o.Selector, "selector", "l", "", "test only the nodes with these labels")
	cmd.Flags().DurationVar(&o.Patience, "check-timeout", 20*time.Second, "how long a failing check is tried again")
	cmd.Flags().BoolVar(&o.Force, "force", false, "test even in the modes custom and disabled")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if o.Patience <= 0 {
			return usageError{errors.New("--check-timeout must be positive")}
		}
		client, err := connect()
		if err != nil {
			return err
		}
		return smoke.Run(cmd.Context(), client, o, cmd.OutOrStdout())
	}
	cmd.AddCommand(&cobra.Command{
		Use: "agent TASK", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return smoke.Agent(cmd.Context(), args[0], "/dev/termination-log")
		},
	})
	return cmd
}

// clusterFlags adds the flags of a command that runs pods in the caller's
// cluster, and returns the function that connects to it.
func clusterFlags(cmd *cobra.Command, namespace *string, timeout *time.Duration) func() (*kube.Client, error) {
	kubeconfig := cmd.Flags().String("kubeconfig", "", "credentials (default: as kubectl finds them)")
	cmd.Flags().StringVarP(namespace, "namespace", "n", "kube-system", "where k3snet's DaemonSet is")
	cmd.Flags().DurationVar(timeout, "timeout", 2*time.Minute, "how long each step waits for pods")
	return func() (*kube.Client, error) {
		if *timeout <= 0 {
			return nil, usageError{errors.New("--timeout must be positive")}
		}
		if *namespace == "" {
			return nil, usageError{errors.New("--namespace must not be empty")}
		}
		return kube.ConnectAsCaller(*kubeconfig)
	}
}
