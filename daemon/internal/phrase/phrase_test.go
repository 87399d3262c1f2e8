package phrase

import (
	"strings"
	"testing"
)

func TestLongListsAreCut(t *testing.T) {
	list := strings.Fields("a b c d e")
	for want, got := range map[string]string{
		"": Names(nil), "a, b, c, d": Names(list[:4]), "a, b, c and 2 more": Names(list),
		"a; b; c": Clauses(list[:3], 3), "a; b; c; and 1 more": Clauses(list[:4], 4), "a; b; c; and 13 more": Clauses(list[:3], 16),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
