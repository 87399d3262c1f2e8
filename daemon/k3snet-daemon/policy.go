package main

import (
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/explain"
	"k3snet.io/k3snet/daemon/internal/policy"
	"k3snet.io/k3snet/daemon/internal/status"
)

func explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain FROM TO:PORT",
		Short: "Say whether network policy allows a connection, and which rule decides",
		Long: "Say whether network policy allows a connection, and which rule decides or came nearest. Any node can answer.\n" +
			"FROM and TO are pods, as NAMESPACE/NAME, or addresses. PORT is a number or a name, with /udp or /sctp if it\n" +
			"is not TCP; or icmp. It exits 0 whatever the verdict.",
		Example: "  k3snet-daemon explain shop/web shop/db:5432\n  k3snet-daemon explain shop/web 192.0.2.53:53/udp",
	}
	format := command.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 2 {
			return command.UsageError{Err: errors.New("explain takes FROM and TO:PORT, such as: explain shop/web shop/db:5432")}
		}
		if _, err := policy.ParseQuestion(args[0], args[1]); err != nil {
			return command.UsageError{Err: err}
		}
		answer, err := status.Explain(cmd.Context(), args[0], args[1])
		if err != nil {
			return unanswered(err)
		}
		return format.Write(cmd.OutOrStdout(), answer, func(w io.Writer) error { return explain.PrintAnswer(w, answer) })
	}
	return cmd
}

func dropsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "drops", Short: "Show what network policy has lately dropped on this node, and why", Args: command.NoArgs}
	format := command.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		drops, err := status.FetchDrops(cmd.Context())
		if err != nil {
			return unanswered(err)
		}
		return format.Write(cmd.OutOrStdout(), drops, func(w io.Writer) error { return explain.PrintDrops(w, drops, time.Now()) })
	}
	return cmd
}
