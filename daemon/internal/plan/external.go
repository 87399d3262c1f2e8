package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// NetworkRoute is a route that the network needs for backend external.
type NetworkRoute struct {
	// Name is the node's, with "-ipv6" after it for an IPv6 route. Where that is
	// another node's name, it ends in "_ipv6".
	Name    string       `json:"name"`
	PodCIDR netip.Prefix `json:"podCIDR"`
	NextHop netip.Addr   `json:"nextHop"`
}

// RouteTable returns a route for each podCIDR whose claim stands, by name, and
// says why any other has none.
func RouteTable(cfg *config.Config, nodes []*Node) (routes []NetworkRoute, skipped []string) {
	var table peerTable
	table.update(viewpoint{cfg: cfg, uplink: &Uplink{}}, nodes, nil)
	for _, peer := range table.final {
		n, ranges := peer.Node, peer.Ranges
		switch {
		case peer.Problem != nil:
			skipped = append(skipped, fmt.Sprintf("node %s: %v", n.Name, peer.Problem))
			continue
		case len(ranges) == 0:
			skipped = append(skipped, fmt.Sprintf("node %s: it has no podCIDR", n.Name))
		}
		hops := inet.PairOf(n.Internal...)
		for _, r := range ranges {
			f := inet.FamilyOf(r.Addr())
			if n.Offer != nil {
				hops[f] = cmp.Or(n.Offer.Local[f], hops[f])
			}
			if hops[f].IsValid() {
				routes = append(routes, NetworkRoute{routeName(n.Name, f, nodes), r, hops[f]})
			} else {
				skipped = append(skipped, fmt.Sprintf("node %s: it has no %s address to route %s to", n.Name, f, r))
			}
		}
	}
	slices.SortFunc(routes, func(a, b NetworkRoute) int { return cmp.Compare(a.Name, b.Name) })
	return routes, skipped
}

func routeName(node string, f inet.Family, nodes []*Node) string {
	if f == inet.IPv4 {
		return node
	}
	name := node + "-ipv6"
	for gap := "_"; FindNode(nodes, name) != nil; gap += "_" {
		name = node + gap + "ipv6"
	}
	return name
}
