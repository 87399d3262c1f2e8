package canary

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"go4.org/netipx"

	"k3snet.io/k3snet/daemon/internal/host"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// nobody has an address of each family that is set aside for documentation.
var nobody = inet.Pair{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8::1")}

// A way is one kind of traffic that the node must forward.
type way struct {
	// name tells it from the others, and what says it in words.
	name, what string
	in         rtnl.Link
	from, to   netip.Addr
	// leaves is set on the way out of the cluster, where to only stands for the outside.
	leaves bool
	// out is the link that it is routed to, unless noRoute is set.
	out     int
	noRoute error
}

// samples returns a hop for each family and link by which peers are reached.
func samples(n *plan.Network) (hops []plan.Hop) {
	const most = (slots - 4) / 2
	for _, peer := range n.Peers {
		for _, h := range peer.Hops {
			alike := func(s plan.Hop) bool {
				return s.Path == h.Path && s.Tunnel == h.Tunnel && s.CIDR.Addr().Is4() == h.CIDR.Addr().Is4()
			}
			if len(hops) < most && !slices.ContainsFunc(hops, alike) {
				hops = append(hops, h)
			}
		}
	}
	return hops
}

// spare returns an address near the end of a podCIDR that has no lease, and so no policy
// either. It takes none: a pod may get the address at any time.
func spare(podCIDR netip.Prefix) (_ netip.Addr, found bool) {
	const mostTried = 256
	a := netipx.PrefixLastIP(podCIDR)
	for range mostTried {
		if a = a.Prev(); a.Less(host.FirstPod(podCIDR)) {
			break
		}
		if leases, _ := filepath.Glob(filepath.Join(layout.LeaseRoot, "*", a.String())); leases == nil {
			return a, true
		}
	}
	return a, false
}

// survey finds the ways of a round.
type survey struct {
	conn    *rtnl.Conn
	network *plan.Network
	bridge  rtnl.Link
	ways    []way
}

// findWays returns none while the bridge has no carrier. It has no pod then, and takes no packet.
func (p *Part) findWays(n *plan.Network) []way {
	s := survey{conn: p.links, network: n}
	s.bridge, _ = s.conn.LinkByName(n.Pods.Bridge)
	if !s.bridge.Running {
		return nil
	}
	if n != p.sampled {
		p.sampled, p.samples = n, samples(n)
	}
	for _, own := range n.PodCIDRs {
		pod, found := spare(own)
		if !found {
			continue
		}
		f := inet.FamilyOf(pod)
		s.add(way{what: "between its pods", in: s.bridge, from: pod, to: pod}, pod)
		for _, h := range p.samples {
			if inet.FamilyOf(h.CIDR.Addr()) == f {
				s.addPeer(pod, h)
			}
		}
		p.hadExit[f] = s.addExit(pod, p.Masquerade, p.hadExit[f])
	}
	return s.ways
}

// add looks the route up towards routed.
func (s *survey) add(w way, routed netip.Addr) *way {
	w.name = fmt.Sprint(inet.FamilyOf(w.to), w.what, w.name)
	hops, err := s.conn.Match(rtnl.Flow{From: w.from, To: routed, In: w.in.Index})
	if w.noRoute = err; err == nil {
		w.out = hops[0].Link
	}
	s.ways = append(s.ways, w)
	return &s.ways[len(s.ways)-1]
}

// addPeer has a range's network address stand for its pods.
func (s *survey) addPeer(pod netip.Addr, h plan.Hop) {
	far, by := h.CIDR.Addr(), string(h.Path)+h.Tunnel
	back := s.add(way{name: by, what: "to other nodes' pods", in: s.bridge, from: pod, to: far}, far).out
	if h.Path == plan.Direct {
		back = h.Link
	} else if h.Path != plan.External {
		back = s.network.Tunnel(h.Tunnel).Device.Index
	}
	if in, _ := s.conn.LinkByIndex(back); in.Running {
		s.add(way{name: by, what: "from other nodes' pods", in: in, from: far, to: pod}, pod)
	}
}

// addExit leaves out a node that has never had a route to the outside, which is likely meant.
func (s *survey) addExit(pod netip.Addr, masquerade config.Masquerade, hadExit bool) (hasHadExit bool) {
	f := inet.FamilyOf(pod)
	if !masquerade.For(pod) {
		return false
	}
	w := s.add(way{what: "to the outside", in: s.bridge, from: pod, to: nobody[f], leaves: true}, host.Outside[f])
	if w.noRoute == nil || hadExit {
		return true
	}
	if _, err := s.conn.RouteTo(host.Outside[f]); err != nil {
		s.ways = s.ways[:len(s.ways)-1]
	}
	return false
}
