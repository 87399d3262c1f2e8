package smoke

import (
	"fmt"
	"slices"

	"k3snet.io/k3snet/daemon/internal/phrase"
)

// causes sums the failures up, by what they have in common. It returns nothing if there are none.
func causes(rows []*row) (found []string) {
	var idle, suspects []string
	// failing holds the nodes from which a kind fails.
	failing, betweenPods := map[kind][]string{}, 0
	for _, r := range rows {
		if r.fault != "" {
			idle = append(idle, r.node)
		}
		for _, c := range r.failed() {
			failing[c.Kind] = slices.Compact(append(failing[c.Kind], r.node))
			if c.Node == "" {
				continue
			}
			ends := slices.Compact([]string{r.node, c.Node})
			if betweenPods++; betweenPods == 1 {
				suspects = ends
			}
			suspects = slices.DeleteFunc(suspects, func(node string) bool { return !slices.Contains(ends, node) })
		}
	}
	if len(idle) > 0 {
		found = append(found, phrase.Names(idle)+" could not be tested")
	}
	switch len(suspects) {
	case 1:
		found = append(found, suspects[0]+" is the cause: each failed check between pods starts or ends there")
	case 2:
		found = append(found, fmt.Sprintf("traffic fails between %s and %s", suspects[0], suspects[1]))
	}
	for _, k := range columns {
		leavesTestPods := k == dns || k == api || k == egress
		switch nodes := failing[k]; {
		case len(nodes) == 0, len(suspects) > 0 && !leavesTestPods:
		case len(nodes) > 1 && len(nodes) == len(rows)-len(idle):
			found = append(found, fmt.Sprintf("%s fails from all %d nodes", k, len(nodes)))
		default:
			found = append(found, fmt.Sprintf("%s fails from %s", k, phrase.Names(nodes)))
		}
	}
	return found
}
