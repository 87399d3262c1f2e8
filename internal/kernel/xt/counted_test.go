package xt

import (
	"fmt"
	"testing"
)

func TestDropsBetween(t *testing.T) {
	// The first three counters are the policies', and the others the rules' in their order.
	saved := func(counters ...any) []Line {
		return parseSaved(fmt.Sprintf(`*filter
:INPUT DROP [%d:0]
:FORWARD DROP [%d:0]
:OUTPUT ACCEPT [%d:0]
:OWN - [0:0]
[%d:0] -A INPUT -j OWN
[%d:0] -A FORWARD -p udp -j DROP
[%d:0] -A FORWARD -g OWN
[%d:0] -A OWN -m comment --comment "-j DROP"
[%d:0] -A OWN -j REJECT
COMMIT`, counters...))
	}
	before := saved(5, 5, 5, 5, 5, 5, 5, 5)
	for _, c := range []struct {
		hook  string
		after []Line
		want  string
	}{
		{"FORWARD", saved(9, 6, 9, 5, 5, 5, 5, 5), "FORWARD 0;"},
		{"FORWARD", saved(5, 5, 5, 5, 5, 6, 6, 6), "OWN 2;"},
		{"FORWARD", saved(5, 5, 5, 6, 6, 5, 6, 6), "FORWARD 1;"},
		{"INPUT", saved(6, 5, 5, 6, 6, 5, 6, 6), "INPUT 0;OWN 2;"},
		{"OUTPUT", saved(6, 6, 6, 6, 6, 6, 6, 6), ""},
	} {
		got := ""
		for _, l := range DropsBetween(before, c.after, c.hook) {
			got += fmt.Sprintf("%s %d;", l.Chain, l.Number)
		}
		if got != c.want {
			t.Errorf("under %s got %q, want %q", c.hook, got, c.want)
		}
	}
}
