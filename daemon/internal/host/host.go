// Package host reads the network that the node itself is on, and tells the loop
// when the kernel's links, addresses or routes change.
package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// Part keeps the fact Host current.
type Part struct {
	loop.OwnsNothing
	Config *config.Config
	Conn   *rtnl.Conn
	// Expects reports whether a route or neighbour notification agrees with the
	// plan, and whether it is about an entry of ours at all.
	Expects func(kernel.Message) (expected, ours bool)

	// These tell the watcher which links concern more than the pods.
	host    atomic.Pointer[plan.Host]
	network atomic.Pointer[plan.Network]
}

// Open fails without the rights that all later parts need.
func (*Part) Open(context.Context, *plan.Facts) error {
	if !kernel.HasNetAdmin() {
		return errors.New("the daemon needs the capabilities NET_ADMIN and NET_RAW; run it as root")
	}
	return nil
}

// Apply reads the host when it may have changed.
func (h *Part) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	h.network.Store(p.Network)
	if !audit {
		return o
	}
	host, err := Read(h.Conn, h.Config)
	o.Tried(status.Uplink, err, loop.Degraded, "")
	if err == nil {
		h.host.Store(host)
		o.Learn = func(f *plan.Facts) { f.Host = host }
	}
	return o
}

// Read asks the kernel. Links that carry pods are left out: they are never an uplink.
func Read(conn *rtnl.Conn, cfg *config.Config) (*plan.Host, error) {
	addrs, err := conn.Addresses(0)
	if err != nil {
		return nil, err
	}
	routes, err := conn.Routes(func(r rtnl.Route) bool {
		return r.Protocol != layout.RouteProtocol && r.Link != 0 && !inet.IsLinkLocal6(r.Dst.Addr())
	})
	if err != nil {
		return nil, err
	}

	host, links := &plan.Host{}, map[int]plan.Link{}
	for _, r := range routes {
		host.Routes = append(host.Routes, plan.HostRoute{Dst: r.Dst, Gateway: r.Gateway, Link: r.Link, MTU: int(r.MTU)})
		links[r.Link] = plan.Link{}
	}
	slices.SortStableFunc(addrs, func(a, b rtnl.Address) int { return cmp.Compare(rank(a), rank(b)) })
	for _, a := range addrs {
		if usable(a) {
			links[a.Link] = plan.Link{Addresses: append(links[a.Link].Addresses, a.Prefix)}
		}
	}
	for _, index := range slices.Sorted(maps.Keys(links)) {
		l, err := conn.LinkByIndex(index)
		if err != nil && !rtnl.IsGone(err) {
			return nil, fmt.Errorf("reading the host's links: %w", err)
		}
		if err == nil && !plan.CarriesPods(cfg.Bridge, l.Name, l.Alias) {
			host.Links = append(host.Links, plan.Link{
				Index: index, Name: l.Name, MTU: l.MTU, Loopback: l.Loopback, StrictRP: sysctl.StrictRP(l.Name), Addresses: links[index].Addresses,
			})
		}
	}

	if target := cfg.Node.InterfaceCanReach; target.IsValid() {
		// With no route the selector finds nothing, and the plan says so.
		path, _ := conn.PathTo(target)
		host.ReachLink, host.ReachSource = path.Link, path.Source
	}
	return host, nil
}

func usable(a rtnl.Address) bool {
	const unfit = unix.IFA_F_DEPRECATED | unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED
	addr := a.Prefix.Addr()
	return a.Flags&unfit == 0 && (addr.IsGlobalUnicast() || addr.Is4() && addr.IsLinkLocalUnicast())
}

// rank puts global before link-local, permanent before dynamic, and temporary last.
func rank(a rtnl.Address) int {
	r := 0
	if a.Prefix.Addr().IsLinkLocalUnicast() {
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
