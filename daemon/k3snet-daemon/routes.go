package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/pkg/config"
)

var routeFormats = map[string]func(io.Writer, []plan.NetworkRoute) error{
	"table": routesAsTable, "json": routesAsJSON, "terraform": routesAsTerraform,
}

func routesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "routes",
		Short: "Print the routes that the network needs for backend external",
		Long: "Print the routes that the network needs for backend external: each podCIDR and its node.\n" +
			"The Nodes come from --nodes-file, or from the API with --kubeconfig or kubectl's credentials.",
	}
	format := cmd.Flags().StringP("output", "o", "table", "table, json or terraform")
	return withConfig(cmd, func(cfg *config.Config) error {
		write := routeFormats[strings.ToLower(*format)]
		if write == nil {
			return usageError{fmt.Errorf("there is no output format %q; choose table, json or terraform", *format)}
		}
		nodes, err := listNodes(cmd.Context(), cfg)
		if err != nil {
			return err
		}
		routes, skipped := plan.RouteTable(cfg, nodes)
		for _, reason := range skipped {
			fmt.Fprintln(os.Stderr, "no route for", reason)
		}
		return write(cmd.OutOrStdout(), routes)
	})
}

func listNodes(ctx context.Context, cfg *config.Config) ([]*plan.Node, error) {
	var client *kube.Client
	var err error
	switch {
	case cfg.Node.NodesFile != "":
	case cfg.Node.APIURL != "":
		client, err = kube.Connect(cfg.Node.Kubeconfig, cfg.Node.APIURL)
	default:
		client, err = kube.ConnectAsCaller(cfg.Node.Kubeconfig)
	}
	if err != nil {
		return nil, err
	}
	view, err := cluster.Load(ctx, client, cfg, "")
	return view.Nodes, err
}

func routesAsTable(w io.Writer, routes []plan.NetworkRoute) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "NAME\tPOD CIDR\tNEXT HOP")
	for _, r := range routes {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\n", r.Name, r.PodCIDR, r.NextHop)
	}
	return table.Flush()
}

func routesAsJSON(w io.Writer, routes []plan.NetworkRoute) error {
	return writeJSON(w, append([]plan.NetworkRoute{}, routes...))
}

// routesAsTerraform writes a .tfvars file with a map for for_each.
func routesAsTerraform(w io.Writer, routes []plan.NetworkRoute) error {
	literal := strings.NewReplacer("${", "$${", "%{", "%%{")
	var b strings.Builder
	b.WriteString("pod_routes = {\n")
	for _, r := range routes {
		fmt.Fprintf(&b, "  %q = { pod_cidr = %q, next_hop = %q }\n", literal.Replace(r.Name), r.PodCIDR, r.NextHop)
	}
	_, err := io.WriteString(w, b.String()+"}\n")
	return err
}
