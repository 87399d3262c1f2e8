package checkup

import (
	"fmt"
	"io"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/phrase"
)

// Print writes the findings, what was not run, and a count.
func (r Report) Print(w io.Writer) error {
	const most = 20
	palette := terminal.PaletteFor(w)
	var b strings.Builder
	line := func(colour terminal.Colour, head, rest string) {
		b.WriteString(palette.Paint(colour, head) + terminal.Plain(rest) + "\n")
	}
	for _, f := range r.Findings[:min(most, len(r.Findings))] {
		line(terminal.Red, "FAILED", " "+f.Check+on(f.Nodes))
		line(terminal.Default, "  cause:  ", f.Cause)
		if f.Fix != "" {
			line(terminal.Default, "  fix:    ", f.Fix)
		}
		for _, e := range f.Effects {
			line(terminal.Default, "  effect: ", e.Check+on(e.Nodes)+": "+e.Text)
		}
	}
	if more := len(r.Findings) - most; more > 0 {
		fmt.Fprintf(&b, "and %d more; -o json lists all\n", more)
	}
	for _, s := range r.NotRun {
		line(terminal.Yellow, "not run:", " "+s.Check+on(s.Nodes)+": "+s.Text)
	}
	for _, n := range r.Notes {
		line(terminal.Yellow, "note", on(n.Nodes)+": "+n.Text)
	}
	if r.OK {
		line(terminal.Green, "No problems found.", fmt.Sprintf(" Nodes examined: %d.", r.Examined))
	} else {
		fmt.Fprintf(&b, "Problems found: %d. Nodes examined: %d.\n", len(r.Findings), r.Examined)
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func on(nodes []string) string {
	if len(nodes) == 0 {
		return ""
	}
	return " on " + phrase.Names(nodes)
}
