package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/doctor"
	"k3snet.io/k3snet/daemon/internal/cli/dump"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/pkg/config"
)

// unanswered says what to do when a question to the daemon has failed.
func unanswered(err error) error {
	if _, refused := errors.AsType[status.Refusal](err); refused {
		return errors.New(terminal.Plain(err.Error()))
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as root", err)
	}
	if !doctor.OnNode(config.Default()) {
		return fmt.Errorf("%w; from here, use the kubectl plugin: kubectl k3snet --help", doctor.ErrNoNode)
	}
	return fmt.Errorf("the daemon is not running on this node, or does not answer (%w); k3snet-daemon doctor works without it", err)
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show this node, its peers and its pods", Args: command.NoArgs}
	format := command.OutputFlag(cmd)
	short := cmd.Flags().Bool("brief", false, "print JSON with counts in place of the healthy peers and the pods")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := status.Fetch(cmd.Context())
		if err != nil {
			return unanswered(err)
		}
		if *short {
			return writeBrief(cmd, status)
		}
		return format.Write(cmd.OutOrStdout(), status, func(w io.Writer) error { return doctor.PrintStatus(w, status) })
	}
	return cmd
}

func writeBrief(cmd *cobra.Command, full *status.Status) error {
	cfg, err := status.FetchConfig(cmd.Context())
	if err != nil {
		return unanswered(err)
	}
	cfg.Node = config.Node{}
	settings, err := cfg.Marshal()
	if err != nil {
		return err
	}
	text, err := json.Marshal(full)
	if err != nil {
		return err
	}
	short, err := brief.Of(text)
	if err != nil {
		return err
	}
	short.Settings = string(settings)
	return json.NewEncoder(cmd.OutOrStdout()).Encode(short)
}

func dumpCommand() *cobra.Command {
	return &cobra.Command{
		Use: "dump", Short: "Print this node's links, routes, rules and settings, with no secret, as JSON", Args: command.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			files, err := dump.Files(cmd.Context())
			if err != nil {
				return err
			}
			return command.WriteJSON(cmd.OutOrStdout(), files)
		},
	}
}

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Look for faults on this node, and print their cause and fix",
		Long: "Look for faults on this node, and print their cause and fix. It exits 1 if it finds one.\n" +
			"It takes the settings of the running daemon. If that is down, give doctor the daemon's flags.\n" +
			"With a --kubeconfig that may list NetworkPolicies, it also checks that something enforces them.\n" +
			"For a whole cluster, and from any machine, there is kubectl k3snet doctor.",
	}
	format := command.OutputFlag(cmd)
	var dns netip.Addr
	cmd.Flags().TextVar(&dns, "dns", netip.Addr{}, "also ask the cluster's DNS Service at this `address`")
	return withConfig(cmd, func(cfg *config.Config) error {
		report, err := doctor.Run(cmd.Context(), *cfg, dns)
		if errors.Is(err, doctor.ErrNoNode) {
			return fmt.Errorf("%w; from here, check the cluster with the kubectl plugin: kubectl k3snet doctor", err)
		}
		if err != nil {
			return err
		}
		if err := format.Write(cmd.OutOrStdout(), report, report.Print); err != nil || report.OK {
			return err
		}
		return command.ErrReported
	})
}
