package smoke

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func dualStackRows(n int) []*row {
	var rows []*row
	for i := range n {
		addrs := []netip.Addr{netip.AddrFrom4([4]byte{10, 42, byte(i), 2}), netip.MustParseAddr(fmt.Sprintf("fd00:%x::2", i))}
		rows = append(rows, &row{node: fmt.Sprint("n", i), podIPs: addrs, serviceIPs: addrs})
	}
	return rows
}

func TestEveryNodeIsCalledAndEveryReportFits(t *testing.T) {
	for _, n := range []int{1, 2, maxPeers + 1, MaxNodes} {
		rows, callers := dualStackRows(n), map[string]int{}
		for i := range rows {
			checks := plan(rows, i, true)
			for _, c := range checks {
				if c.Kind == podToPod && c.Addr.Addr().Is6() {
					callers[c.Node]++
				}
			}
			worst, err := json.Marshal(slices.Repeat([]string{strings.Repeat("x", maxReasonSize)}, len(checks)))
			if err != nil || len(worst) > 4096 {
				t.Fatalf("%d nodes: a report may take %d bytes: %v", n, len(worst), err)
			}
		}
		for _, r := range rows {
			if want := min(n, maxPeers+1); callers[r.node] != want {
				t.Errorf("%d nodes: %s has %d callers, want %d", n, r.node, callers[r.node], want)
			}
		}
	}
}

func TestPlanLeavesOutWhatCannotWork(t *testing.T) {
	rows := dualStackRows(2)
	rows[0].podIPs = rows[0].podIPs[:1]
	for _, c := range plan(rows, 0, false) {
		if c.Kind == hairpin || c.Addr.Addr().Is6() {
			t.Errorf("an IPv4 pod with no hairpin is given %+v", c)
		}
	}
}

func TestANodeThatRanNothingFails(t *testing.T) {
	var out strings.Builder
	err := report(&out, []*row{{node: "n1", fault: "the Node is not Ready"}})
	if err == nil || !strings.Contains(out.String(), "n1: the Node is not Ready") || strings.Contains(out.String(), "passed") {
		t.Errorf("got %v and:\n%s", err, &out)
	}
}
