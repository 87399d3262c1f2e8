// Package underlay finds the network that the node itself is on: which
// interface and addresses carry its traffic to other nodes.
package underlay

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/daemon/internal/sysctl"
)

// Read asks the kernel. ours tells the links that carry pods, which are never
// an uplink. target may be the zero Addr.
func Read(h *netlink.Handle, conn *rtnl.Conn, target netip.Addr, ours func(*netlink.LinkAttrs) bool) (plan.Host, error) {
	var host plan.Host
	addrs, err := Retry(func() ([]netlink.Addr, error) { return h.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return host, fmt.Errorf("listing addresses: %w", err)
	}
	routes, err := conn.Routes(func(r rtnl.Route) bool {
		return r.Protocol != rtnl.Protocol && r.Type == unix.RTN_UNICAST && r.Link != 0 && (!r.Dst.Addr().Is6() || !r.Dst.Addr().IsLinkLocalUnicast())
	})
	if err != nil {
		return host, fmt.Errorf("listing routes: %w", err)
	}

	slices.SortStableFunc(addrs, func(a, b netlink.Addr) int { return cmp.Compare(rank(a), rank(b)) })
	byLink := map[int32][]netip.Prefix{}
	for _, a := range addrs {
		if p := Prefix(a.IPNet); usable(p.Addr(), a.Flags) {
			byLink[int32(a.LinkIndex)] = append(byLink[int32(a.LinkIndex)], p)
		}
	}
	for _, r := range routes {
		host.Routes = append(host.Routes, plan.Route{Dst: r.Dst, Gateway: r.Gateway, Link: r.Link, MTU: r.MTU})
		if _, ok := byLink[r.Link]; !ok {
			byLink[r.Link] = nil
		}
	}
	for index, prefixes := range byLink {
		link, err := h.LinkByIndex(int(index))
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			continue
		}
		if err != nil {
			return host, fmt.Errorf("reading link %d: %w", index, err)
		}
		if a := link.Attrs(); !ours(a) {
			host.Links = append(host.Links, plan.Link{
				Index: index, Name: a.Name, MTU: a.MTU, Loopback: a.Flags&net.FlagLoopback != 0,
				StrictRP: sysctl.StrictRP(a.Name), Addresses: prefixes,
			})
		}
	}
	slices.SortFunc(host.Links, func(a, b plan.Link) int { return cmp.Compare(a.Index, b.Index) })

	if target.IsValid() {
		// With no route the selector finds nothing, and Select says so.
		if routes, err := h.RouteGet(target.AsSlice()); err == nil && len(routes) > 0 {
			host.ReachLink, host.ReachSource = int32(routes[0].LinkIndex), Addr(routes[0].Src)
		}
	}
	return host, nil
}

func usable(a netip.Addr, flags int) bool {
	const unfit = unix.IFA_F_DEPRECATED | unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED
	return flags&unfit == 0 && (a.IsGlobalUnicast() || a.Is4() && a.IsLinkLocalUnicast())
}

// rank puts global before link-local, permanent before dynamic, and temporary
// last.
func rank(a netlink.Addr) int {
	r := 0
	if a.IP.IsLinkLocalUnicast() {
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

// Retry repeats a dump that the kernel interrupted.
func Retry[T any](dump func() (T, error)) (result T, err error) {
	for range 20 {
		if result, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}

// Addr converts an address of the netlink library.
func Addr(ip net.IP) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}

// Prefix converts an address with its mask, keeping the host bits.
func Prefix(n *net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(Addr(n.IP), bits)
}
