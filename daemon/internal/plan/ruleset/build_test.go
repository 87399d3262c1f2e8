package ruleset

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestMerged(t *testing.T) {
	var in []netip.Prefix
	for _, text := range []string{"10.1.0.0/16", "::/0", "10.0.0.0/8", "ff00::/8"} {
		in = append(in, netip.MustParsePrefix(text))
	}
	if got := fmt.Sprint(merged(in)); got != "[10.0.0.0/8 ::/1 8000::/1]" {
		t.Error(got)
	}
}
