package command

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/pkg/config"
)

var routeFormats = map[string]func(io.Writer, []plan.NetworkRoute) error{
	"table": routesAsTable, "json": routesAsJSON, "terraform": routesAsTerraform,
}

// Routes is the command that prints the routes for backend external. It has no
// RunE: the program finds the settings, and hands them to run with a way to the Nodes.
func Routes() (cmd *cobra.Command, run func(*config.Config, func() (*kube.Client, error)) error) {
	cmd = &cobra.Command{
		Use:   "routes",
		Short: "Print the routes that the network needs for backend external",
		Long:  "Print the routes that the network needs for backend external: each podCIDR and its node.",
	}
	format := cmd.Flags().StringP("output", "o", "table", "table, json or terraform")
	return cmd, func(cfg *config.Config, connect func() (*kube.Client, error)) error {
		write := routeFormats[strings.ToLower(*format)]
		if write == nil {
			return UsageError{fmt.Errorf("there is no output format %q; choose table, json or terraform", *format)}
		}
		client, err := connect()
		if err != nil {
			return err
		}
		view, err := cluster.Load(cmd.Context(), client, cfg, "")
		if err != nil {
			return err
		}
		routes, skipped := plan.RouteTable(cfg, view.Nodes)
		for _, reason := range skipped {
			cmd.PrintErrln("no route for", terminal.Plain(reason))
		}
		return write(cmd.OutOrStdout(), routes)
	}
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
	return WriteJSON(w, append([]plan.NetworkRoute{}, routes...))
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
