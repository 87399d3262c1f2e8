// Package explain prints what network policy does with a connection, and what it has dropped.
package explain

import (
	"fmt"
	"io"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/cli/terminal"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/daemon/internal/status"
)

type text struct{ strings.Builder }

func (t *text) line(format string, args ...any) {
	t.WriteString(terminal.Plain(fmt.Sprintf(format, args...)) + "\n")
}

func (t *text) details(indent string, x verdict.Explanation) {
	if x.Nearest != "" {
		t.line("%sNearest is %s", indent, x.Nearest)
	}
	for _, note := range x.Notes {
		t.line("%sNote: %s", indent, note)
	}
}

func party(p status.Party) string {
	switch {
	case !p.Address.IsValid() && p.Pod == "":
		return "?"
	case !p.Address.IsValid():
		return p.Pod
	case p.Pod == "":
		return p.Address.String()
	}
	return fmt.Sprintf("%s (%s)", p.Pod, p.Address)
}

var words = map[bool]string{true: "allowed", false: "denied"}

// PrintAnswer writes the verdict, and then each end's.
func PrintAnswer(w io.Writer, a status.Answer) error {
	var t text
	t.line("%s: %s -> %s %s", strings.ToUpper(words[a.Allowed]), party(a.From), party(a.To), a.Port)
	for _, x := range []verdict.Explanation{a.Egress, a.Ingress} {
		t.line("  %-8s %s: %s", x.Direction, words[x.Allowed], x.Reason)
		t.details("           ", x)
	}
	for _, note := range a.Notes {
		t.line("Note: %s", note)
	}
	if a.Audit && !a.Allowed {
		t.line("Note: this node only audits, and drops nothing")
	}
	_, err := io.WriteString(w, t.String())
	return err
}

// PrintDrops writes the latest last, where a terminal shows it.
func PrintDrops(w io.Writer, d status.Drops, now time.Time) error {
	var t text
	verb := map[bool]string{false: "dropped", true: "would be dropped"}[d.Audit]
	for i := len(d.Drops) - 1; i >= 0; i-- {
		drop := d.Drops[i]
		t.line("%s ago: %s -> %s %s, %d %s", now.Sub(drop.Last).Round(time.Second), party(drop.From), party(drop.To), drop.Port, drop.Packets, verb)
		t.line("  %s", drop.Reason)
		if drop.Explanation != nil {
			t.details("  ", *drop.Explanation)
		}
	}
	if len(d.Drops) == 0 {
		t.line("Network policy has logged no packet on this node since the daemon started.")
	}
	_, err := io.WriteString(w, t.String())
	return err
}
