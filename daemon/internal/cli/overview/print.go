package overview

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
)

// Print writes a line for each node, and then the problems.
func (r Report) Print(w io.Writer) error {
	const noteWidth, mostProblems = 60, 10
	palette := terminal.PaletteFor(w)
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	line := func(format string, args ...any) { _, _ = fmt.Fprintf(t, format+"\n", args...) } // Flush reports errors
	row := func(colour terminal.Colour, cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(terminal.Plain(cell), "-")
		}
		cells[1] = palette.Paint(colour, cells[1])
		line("%s", strings.Join(cells, "\t"))
	}
	row(terminal.Default, "NODE", "STATE", "PEERS", "PATHS", "PODS", "VERSION", "NOTE")
	healthy := 0
	for _, n := range r.Nodes {
		var peers, paths, pods, version string
		if s := n.Status; s != nil {
			all, _ := s.Peers()
			peers, pods, version = fmt.Sprintf("%d/%d", s.PeerStates["ok"], all), fmt.Sprint(s.PodCount), s.Version
			paths = strings.Join(slices.Sorted(maps.Keys(s.Paths)), ",")
		}
		note := n.Note
		if runes := []rune(note); len(runes) > noteWidth && n.State != NoPod {
			note = string(runes[:noteWidth-3]) + "..."
		}
		colour := terminal.Red
		switch n.State {
		case Healthy:
			colour, healthy = terminal.Green, healthy+1
		case NoPod, Flannel, Forbidden:
			colour = terminal.Yellow
		}
		row(colour, n.Name, string(n.State), peers, paths, pods, version, note)
	}
	line("")
	for _, p := range r.Problems[:min(mostProblems, len(r.Problems))] {
		line("%s", palette.Paint(terminal.Red, p.Text))
		if p.Advice != "" {
			line("  fix: %s", terminal.Plain(p.Advice))
		}
	}
	if more := len(r.Problems) - mostProblems; more > 0 {
		line("and %d more; -o json lists all", more)
	}
	if r.OK {
		line("%s", palette.Paint(terminal.Green, fmt.Sprintf("No problems. %d of %d nodes are ok.", healthy, len(r.Nodes))))
	} else {
		line("%d of %d nodes are ok. kubectl k3snet doctor looks closer.", healthy, len(r.Nodes))
	}
	return t.Flush()
}
