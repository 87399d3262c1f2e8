package overview

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"k3snet.io/k3snet/daemon/internal/cli/brief"
	"k3snet.io/k3snet/daemon/internal/phrase"
)

// A complaint is one node's about another.
type complaint struct {
	by string
	brief.Peer
}

// peerProblems turns what each node says of the others into a few sentences. A broken
// node complains of all its peers, and they of it; the side that is outnumbered is at fault.
func peerProblems(nodes []Node) (problems []Problem) {
	var witnesses, cutOff []Node
	answered, isCutOff, against := map[string]bool{}, map[string]bool{}, map[string][]complaint{}
	for _, n := range nodes {
		if n.Status == nil {
			continue
		}
		all, faulty := n.Status.Peers()
		if all > 0 {
			witnesses, answered[n.Name] = append(witnesses, n), true
		}
		if all > 0 && faulty == all && len(n.Status.FaultyPeers) > 0 {
			cutOff, isCutOff[n.Name] = append(cutOff, n), true
		}
		for _, p := range n.Status.FaultyPeers {
			against[p.Name] = append(against[p.Name], complaint{n.Name, p})
		}
	}
	if len(cutOff) > 1 && len(cutOff) == len(witnesses) {
		return []Problem{failsWithAll(cutOff)}
	}
	blamed := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(against)) {
		credible := slices.IndexFunc(against[name], func(c complaint) bool {
			return !answered[name] || !isCutOff[c.by] && len(against[c.by]) <= len(against[name])
		})
		if credible < 0 {
			continue
		}
		blamed[name] = true
		c, peers := against[name][credible], len(witnesses)
		if answered[name] {
			peers--
		}
		cause := fmt.Sprintf("%s from %d of %d peers: %s", symptom(c.State), len(against[name]), peers, c.Reason)
		problems = append(problems, Problem{OfPeers, []string{name}, name + " is " + cause, cause, c.Advice})
	}
	for _, n := range cutOff {
		explained := !slices.ContainsFunc(n.Status.FaultyPeers, func(p brief.Peer) bool { return !blamed[p.Name] })
		if !blamed[n.Name] && !explained {
			problems = append(problems, failsWithAll([]Node{n}))
		}
	}
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(len(against[b.Nodes[0]]), len(against[a.Nodes[0]])) })
	return problems
}

func symptom(state string) string {
	if state == "mtu" {
		return "unreachable for large packets"
	}
	return "unreachable"
}

func failsWithAll(nodes []Node) Problem {
	example := nodes[0].Status.FaultyPeers[0]
	p := Problem{Kind: OfPeers, Advice: example.Advice}
	for _, n := range nodes {
		p.Nodes = append(p.Nodes, n.Name)
	}
	p.Cause = fmt.Sprintf("every peer is %s, such as %s: %s", symptom(example.State), example.Name, example.Reason)
	p.Text = phrase.Names(p.Nodes) + ": " + p.Cause
	return p
}
