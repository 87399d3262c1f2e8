package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/flowlist"
	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/cli/whois"
)

func flowsCommand(s *session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [POD]",
		Short: "Show who talks to whom, or what is dropped",
		Long: "Show the connections from and to the pods of a namespace, or one pod, as the nodes' conntrack has them.\n" +
			"With --drops, show what network policy and k3snet's own rules have dropped. For other firewalls there is trace.\n" +
			"--follow goes on with what is new, on the nodes that had such pods at the start; its JSON has one object a line.",
		Example: "  kubectl k3snet flows -n shop\n  kubectl k3snet flows shop/web --follow\n  kubectl k3snet flows -A --drops",
		ValidArgsFunction: func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			return s.complete(cmd, map[int][]string{0: {"pods"}}[len(args)]...)
		},
	}
	var o flowlist.Options
	format := command.OutputFlag(cmd)
	all := cmd.Flags().BoolP("all-namespaces", "A", false, "show the pods of all namespaces")
	cmd.Flags().BoolVar(&o.Drops, "drops", false, "show what was dropped, and why")
	cmd.Flags().BoolVarP(&o.Follow, "follow", "f", false, "go on until interrupted")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) > 1:
			return command.UsageError{Err: errors.New("flows takes at most one pod")}
		case *all && (len(args) == 1 || s.overrides.Context.Namespace != ""):
			return command.UsageError{Err: errors.New("--all-namespaces goes with neither a pod nor --namespace")}
		case len(args) == 1:
			pod, err := whois.ParsePod(args[0], s.podsNamespace())
			if err != nil {
				return command.UsageError{Err: err}
			}
			o.Namespace, o.Pod = pod.Namespace, pod.Name
		case !*all:
			o.Namespace = s.podsNamespace()
		}
		cluster, err := s.clusterIn(cmd.Context(), "")
		if err != nil {
			return err
		}
		out, incomplete := cmd.OutOrStdout(), false
		err = flowlist.Run(cmd.Context(), cluster, o, func(page flowlist.Page) error {
			for _, note := range page.Notes {
				_, _ = fmt.Fprintln(cmd.ErrOrStderr(), "Note:", terminal.Plain(note))
			}
			incomplete = incomplete || len(page.Failed) > 0
			if o.Follow && format.JSON() {
				return json.NewEncoder(out).Encode(page)
			}
			return format.Write(out, page, func(w io.Writer) error { return page.Print(w, o) })
		})
		if err == nil && incomplete {
			return command.ErrReported
		}
		return err
	}
	return cmd
}
