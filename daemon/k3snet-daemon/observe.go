package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/flows"
	"k3snet.io/k3snet/daemon/internal/flows/feed"
	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/daemon/internal/trace/witness"
)

// witnessLife ends a witness whose caller has vanished, and left its input open.
const witnessLife = 5 * time.Minute

func witnessCommand() *cobra.Command {
	cmd := &cobra.Command{Use: trace.Command, Short: "This node's share of kubectl k3snet trace", Hidden: true, Args: command.NoArgs}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), witnessLife)
		defer cancel()
		return witness.Serve(ctx, cmd.InOrStdin(), cmd.OutOrStdout())
	}
	return cmd
}

func feedCommand() *cobra.Command {
	cmd := &cobra.Command{Use: flows.Command, Short: "This node's share of kubectl k3snet flows", Hidden: true, Args: command.NoArgs}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return feed.Serve(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
	}
	return cmd
}
