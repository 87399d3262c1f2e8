package cluster

import (
	"net/netip"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// GroupsKey is the annotation that lists the multicast groups of a node's pods, with commas between.
const GroupsKey = ourPrefix + "multicast"

// FormatGroups returns that annotation's text.
func FormatGroups(groups []netip.Addr) string {
	texts := make([]string, len(groups))
	for i, group := range groups {
		texts[i] = group.String()
	}
	return strings.Join(texts, ",")
}

// parseGroups passes over what is no group, and over what is past the limit: neither is a reason to lose the node's routes.
func parseGroups(text string) (groups []netip.Addr) {
	for field := range strings.SplitSeq(text, ",") {
		if field == "" || len(groups) == plan.MaxGroups {
			continue
		}
		if a, err := netip.ParseAddr(field); err == nil && inet.IsClusterGroup(a) {
			groups = append(groups, a)
		}
	}
	return groups
}
