package overview

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/kube"
)

// mesh returns nodes n1 to nN. state says how one finds another, by their numbers.
func mesh(count int, state func(from, to int) string) (nodes []Node) {
	for from := 1; from <= count; from++ {
		s := &brief.Status{Ready: true, PeerStates: map[string]int{}}
		for to := 1; to <= count; to++ {
			if to == from {
				continue
			}
			found := state(from, to)
			if s.PeerStates[found]++; brief.Faulty(found) {
				s.FaultyPeers = append(s.FaultyPeers, brief.Peer{Name: fmt.Sprint("n", to), State: found, Reason: "why"})
				s.Faults = []brief.Condition{{Name: "PeerProbes", Message: "some fail"}}
			}
		}
		nodes = append(nodes, Node{Name: fmt.Sprint("n", from), Status: s})
	}
	return nodes
}

func when(state string, holds func(from, to int) bool) func(from, to int) string {
	return func(from, to int) string { return map[bool]string{true: state, false: "ok"}[holds(from, to)] }
}

func healthy(count int) []Node { return mesh(count, func(int, int) string { return "ok" }) }

func edited(nodes []Node, edit func([]Node)) []Node {
	edit(nodes)
	return nodes
}

func TestSummaryNamesEachCauseOnce(t *testing.T) {
	for name, c := range map[string]struct {
		nodes  []Node
		states string
		want   []string
	}{
		"healthy":    {healthy(3), "ok ok ok", nil},
		"alone":      {healthy(1), "ok", nil},
		"unmeasured": {mesh(2, func(int, int) string { return "unknown" }), "ok ok", nil},
		"one is cut off": {mesh(5, when("blocked", func(a, b int) bool { return a == 2 || b == 2 })),
			"ok faulty ok ok ok", []string{"n2 is unreachable from 4 of 4 peers: why"}},
		"two are": {mesh(5, when("blocked", func(a, b int) bool { return a == 2 || b == 2 || a == 5 || b == 5 })),
			"ok faulty ok ok faulty", []string{"n2 is unreachable from 4 of 4 peers: why", "n5 is unreachable from 4 of 4 peers: why"}},
		"most peers have noticed": {mesh(5, when("down", func(a, b int) bool { return a == 2 && b < 5 || b == 2 && a < 5 })),
			"ok faulty ok ok ok", []string{"n2 is unreachable from 3 of 4 peers: why"}},
		"only itself has": {mesh(4, when("down", func(a, _ int) bool { return a == 3 })),
			"ok ok faulty ok", []string{"n3: every peer is unreachable, such as n1: why"}},
		"all are": {mesh(5, when("mtu", func(int, int) bool { return true })), "faulty faulty faulty faulty faulty",
			[]string{"n1, n2, n3 and 2 more: every peer is unreachable for large packets, such as n2: why"}},
		"the only peer is down": {edited(mesh(2, when("down", func(int, int) bool { return true })), func(n []Node) {
			n[1] = Node{Name: "n2", State: Down, Note: "gone"}
		}), "ok down", []string{"n2: gone", "n2 is unreachable from 1 of 1 peers: why"}},
		"one condition in different words": {edited(healthy(3), func(n []Node) {
			n[0].Status.Faults = []brief.Condition{{Name: "New", Message: "node n1 drops 10.42.1.0/24, and fd00:1::/64."}}
			n[2].Status.Faults = []brief.Condition{{Name: "New", Message: "node n3 drops 10.42.3.0/24, and fd00:3::/64."}}
			n[2].Status.Ready = false
		}), "faulty ok not-ready", []string{"n1, n3: New: node n1 drops 10.42.1.0/24, and fd00:1::/64."}},
		"a host install among pods": {edited(healthy(2), func(n []Node) { n[1] = Node{Name: "n2", State: NoPod} }), "ok no-pod", nil},
		"nothing to ask": {[]Node{{Name: "n1", State: Flannel}}, "flannel",
			[]string{"no node has a pod of k3snet, so none could be asked"}},
		"a kubelet that is not ready": {edited(healthy(2), func(n []Node) { n[0].NotReady = "no CNI" }), "faulty ok", []string{"n1: no CNI"}},
	} {
		report := Summarise(c.nodes, nil)
		var texts, states []string
		for _, p := range report.Problems {
			texts = append(texts, p.Text)
		}
		for _, n := range report.Nodes {
			states = append(states, string(n.State))
		}
		if !slices.Equal(texts, c.want) || strings.Join(states, " ") != c.states || report.OK != (c.want == nil) {
			t.Errorf("%s: got %v and %q", name, states, texts)
		}
	}
}

func TestUnfinishedRolloutIsNotOK(t *testing.T) {
	var d kube.DaemonSet
	d.Status.DesiredNumberScheduled, d.Status.UpdatedNumberScheduled, d.Status.NumberReady = 3, 1, 3
	if r := Summarise(healthy(3), &d); r.OK || r.Problems[0].Text != "the rollout has reached 1 of 3 nodes" {
		t.Errorf("got %+v", r.Problems)
	}
}

func TestNodesCannotSteerTheTerminal(t *testing.T) {
	nodes := healthy(1)
	nodes[0].Status.Version = "v\x1b[2J"
	nodes[0].Status.Faults = []brief.Condition{{Name: "A\tB", Message: "\x1b]0;x\a\nNo problems.", Advice: "\r\x1b[A"}}
	var out strings.Builder
	err := Summarise(nodes, nil).Print(&out)
	if err != nil || strings.ContainsAny(out.String(), "\x1b\a\r") || strings.Contains(out.String(), "\nNo") {
		t.Errorf("got %q, %v", &out, err)
	}
}
