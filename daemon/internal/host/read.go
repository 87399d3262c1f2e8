package host

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// Outside stands for the Internet in lookups, by family. Nothing is sent there.
// An address for documentation will not do, since routers reject those.
var Outside = inet.Pair{netip.MustParseAddr("1.0.0.0"), netip.MustParseAddr("2000::")}

// reader fills in a Host. It keeps the first error.
type reader struct {
	conn *rtnl.Conn
	cfg  *config.Config
	host plan.Host
	// ways has host.ToNodes.
	ways map[plan.HostRoute]bool
	err  error
}

// Read asks the kernel, and reads no table of routes. The ways of the pods and to
// the peers are those of n, which may be nil. Links that carry pods are left out:
// they are never an uplink.
func Read(conn *rtnl.Conn, cfg *config.Config, n *plan.Network) (*plan.Host, error) {
	r := &reader{conn: conn, cfg: cfg}
	r.readAll(n)
	return &r.host, r.err
}

func (r *reader) readAll(n *plan.Network) {
	r.readLinks(n)
	r.ways = map[plan.HostRoute]bool{}
	r.findWaysToPeers(nil, n)
}

// readLinks reads all that does not grow with the cluster.
func (r *reader) readLinks(n *plan.Network) {
	r.readAddresses()
	r.findDefaults()
	if target := r.cfg.Node.InterfaceCanReach; target.IsValid() {
		// With no route the selector finds nothing, and the plan says so.
		path, _ := r.conn.PathTo(target)
		r.host.ReachLink, r.host.ReachSource = path.Link, path.Source
	}
	if n != nil {
		r.findWaysOut(n.PodCIDRs)
	}
}

// keepWaysToPeers takes them over from an earlier reading, with the links that only they name.
func (r *reader) keepWaysToPeers(known *plan.Host) {
	r.host.ToNodes, r.host.Unrouted = slices.Clip(known.ToNodes), known.Unrouted
	for _, route := range known.ToNodes {
		r.hasLink(route.Link)
	}
}

// follow adds the ways to the peers that have changed since last.
func (r *reader) follow(known *plan.Host, last, n *plan.Network) {
	r.host = *known
	r.host.Links, r.host.ToNodes = slices.Clip(known.Links), slices.Clip(known.ToNodes)
	r.findWaysToPeers(last, n)
}

func (r *reader) readAddresses() {
	var addrs []rtnl.Address
	addrs, r.err = r.conn.Addresses(0)
	slices.SortStableFunc(addrs, func(a, b rtnl.Address) int { return cmp.Compare(rank(a), rank(b)) })
	byLink := map[int][]netip.Prefix{}
	for _, a := range addrs {
		if usable(a) {
			byLink[a.Link] = append(byLink[a.Link], a.Prefix)
		}
	}
	for _, index := range slices.Sorted(maps.Keys(byLink)) {
		r.addLink(index, byLink[index])
	}
}

// addLink reports false for a link that has gone, or is not the host's own.
func (r *reader) addLink(index int, addresses []netip.Prefix) bool {
	l, err := r.conn.LinkByIndex(index)
	if err != nil && !rtnl.IsGone(err) {
		r.err = cmp.Or(r.err, fmt.Errorf("reading the host's links: %w", err))
	}
	if err != nil || plan.CarriesPods(r.cfg.Bridge, l.Name, l.Alias) {
		return false
	}
	r.host.Links = append(r.host.Links, plan.Link{
		Index: index, Name: l.Name, MTU: l.MTU, Loopback: l.Loopback, Dummy: l.Kind == "dummy", Ethernet: l.Ethernet,
		StrictRP: sysctl.StrictRP(l.Name), Addresses: addresses,
	})
	return true
}

// hasLink adds a link that has no usable address, if it is the host's own.
func (r *reader) hasLink(index int) bool {
	return r.host.Link(index).Index != 0 || r.addLink(index, nil)
}

// keep returns the hops that leave by the host's own links.
func (r *reader) keep(hops []rtnl.Route) (routes []plan.HostRoute) {
	for _, hop := range hops {
		foreign := hop.Type == unix.RTN_UNICAST && hop.Protocol != layout.RouteProtocol
		if foreign && r.hasLink(hop.Link) {
			routes = append(routes, plan.HostRoute{
				Dst: hop.Dst, Gateway: hop.Gateway, Source: hop.Source, Link: hop.Link, MTU: int(hop.MTU), ByRule: hop.Table != 0,
			})
		}
	}
	return routes
}

// findDefaults asks for each link by itself, so that a VPN which takes all traffic
// does not hide the host's own default route. That one comes first.
func (r *reader) findDefaults() {
	better := func(a, b rtnl.Route) int {
		mainFirst := cmp.Compare(min(a.Table, 1), min(b.Table, 1))
		return cmp.Or(mainFirst, a.Dst.Bits()-b.Dst.Bits(), a.Dst.Compare(b.Dst), cmp.Compare(a.Metric, b.Metric))
	}
	var hops []rtnl.Route
	for _, l := range r.host.Links {
		for _, outside := range Outside {
			found, _ := r.conn.Match(rtnl.Flow{To: outside, Out: l.Index})
			hops = append(hops, found...)
		}
	}
	slices.SortStableFunc(hops, better)
	r.host.Defaults = r.keep(hops)
}

func (r *reader) findWaysOut(podCIDRs []netip.Prefix) {
	flows := []rtnl.Flow{{To: Outside[inet.IPv4]}, {To: Outside[inet.IPv6]}}
	if bridge, err := r.conn.LinkByName(r.cfg.Bridge); err == nil {
		for _, own := range podCIDRs {
			flows = append(flows, rtnl.Flow{From: FirstPod(own), To: Outside[inet.FamilyOf(own.Addr())], In: bridge.Index})
		}
	}
	for _, flow := range flows {
		hops, _ := r.conn.Match(flow) // a node needs no way out
		r.host.ToOutside = append(r.host.ToOutside, r.keep(hops)...)
	}
}

// FirstPod returns the address that stands for a range's pods in lookups.
func FirstPod(podCIDR netip.Prefix) netip.Addr { return podCIDR.Addr().Next().Next() }

// findWaysToPeers asks with the source that the tunnels send from, since rules may go by it.
func (r *reader) findWaysToPeers(last, n *plan.Network) {
	unrouted := map[netip.Addr]bool{}
	for was, is := range plan.Changes(last, n) {
		if is.Node == was.Node || is.Node == nil {
			continue
		}
		for _, to := range is.Node.Endpoints() {
			from := n.Offer.Local[inet.FamilyOf(to)]
			if !from.IsValid() {
				continue
			}
			hops, err := r.conn.Match(rtnl.Flow{From: from, To: to})
			if err != nil {
				unrouted[to] = true
			}
			for _, route := range r.keep(hops) {
				if !r.ways[route] {
					r.ways[route], r.host.ToNodes = true, append(r.host.ToNodes, route)
				}
			}
		}
	}
	if len(unrouted) > 0 {
		maps.Copy(unrouted, r.host.Unrouted)
		r.host.Unrouted = unrouted
	}
}

// usable admits a deprecated address: it works as long as it is there.
func usable(a rtnl.Address) bool {
	addr := a.Prefix.Addr()
	return a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0 && (addr.IsGlobalUnicast() || addr.Is4() && addr.IsLinkLocalUnicast())
}

// rank puts global before link-local, preferred before deprecated (as a virtual
// address often is), permanent before dynamic, and temporary last.
func rank(a rtnl.Address) int {
	r := 0
	if a.Prefix.Addr().IsLinkLocalUnicast() {
		r += 8
	}
	if a.Flags&unix.IFA_F_DEPRECATED != 0 {
		r += 4
	}
	if a.Flags&unix.IFA_F_PERMANENT == 0 {
		r += 2
	}
	if a.Flags&unix.IFA_F_TEMPORARY != 0 {
		r++
	}
	return r
}
