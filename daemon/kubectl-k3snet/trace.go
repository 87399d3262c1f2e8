package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/command"
	"k3snet.io/k3snet/daemon/internal/cli/tracer"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/internal/inet"
)

const longestWait = 30 * time.Second

func traceCommand(s *session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trace POD DESTINATION[:PORT]",
		Short: "Send a packet from a pod, and show each step and what stops it",
		Long: "Send a real packet from a pod, and show what the nodes do with it and with its reply, or what stops it and the fix.\n" +
			"If it arrives in the cluster, one as large as the pod's MTU follows. It exits 1 if either is stopped.\n\n" +
			"POD is [NAMESPACE/]NAME. DESTINATION is an address, or such a name of a Service or else a pod; svc/ or pod/ before it\n" +
			"says which. PORT is a number or a name, with /udp if it is not TCP; or icmp. Without one, a Service gets a packet\n" +
			"for its first port, and anything else a ping.",
		Example: "  kubectl k3snet trace web db\n  kubectl k3snet trace shop/web kube-system/kube-dns:53/udp\n" +
			"  kubectl k3snet trace -n shop web pod/db-0:5432\n  kubectl k3snet trace web [2001:db8::1]:443",
		ValidArgsFunction: func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			return s.complete(cmd, map[int][]string{0: {"pods"}, 1: {"services", "pods"}}[len(args)]...)
		},
	}
	format := command.OutputFlag(cmd)
	wait := cmd.Flags().Duration("wait", time.Second, "how long an answer may take")
	only4 := cmd.Flags().BoolP("ipv4", "4", false, "use IPv4, where the default is the pod's first family that the destination has")
	only6 := cmd.Flags().BoolP("ipv6", "6", false, "use IPv6")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		options := tracer.Options{Families: inet.Families[:], Wait: *wait}
		switch {
		case len(args) != 2:
			return command.UsageError{Err: errors.New("trace takes POD and DESTINATION[:PORT], such as: trace shop/web shop/db:5432")}
		case *wait <= 0 || *wait > longestWait:
			return command.UsageError{Err: fmt.Errorf("--wait must be above 0, and at most %s", longestWait)}
		case *only4 && *only6:
			return command.UsageError{Err: errors.New("give --ipv4 or --ipv6, not both")}
		case *only4:
			options.Families = []inet.Family{inet.IPv4}
		case *only6:
			options.Families = []inet.Family{inet.IPv6}
		}
		question, err := tracer.ParseQuestion(args[0], args[1], s.podsNamespace())
		if err != nil {
			return command.UsageError{Err: err}
		}
		cluster, err := s.clusterIn(cmd.Context(), "")
		if err != nil {
			return err
		}
		report, err := tracer.Run(cmd.Context(), cluster, question, options)
		if err != nil {
			return err
		}
		if err := format.Write(cmd.OutOrStdout(), report, report.Print); err != nil || report.OK {
			return err
		}
		return command.ErrReported
	}
	return cmd
}

// podsNamespace is the one that kubectl would use.
func (s *session) podsNamespace() string {
	namespace, _, _ := s.caller().Namespace() // connecting reports a bad kubeconfig
	return cmp.Or(namespace, "default")
}

// complete offers the names of some resources in that namespace.
func (s *session) complete(cmd *cobra.Command, resources ...string) (names []string, _ cobra.ShellCompDirective) {
	if api, err := kube.ConnectAs(s.caller()); err == nil {
		for _, resource := range resources {
			objects, _ := kube.List[struct{ Metadata kube.Meta }](cmd.Context(), api, kube.Path(s.podsNamespace(), resource), nil)
			for _, o := range objects {
				names = append(names, o.Metadata.Name)
			}
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
