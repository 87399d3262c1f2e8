package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
)

func findFamilies(conf netConf, self node, iface string) ([]family, error) {
	var families []family
	if conf.EnableIPv4 {
		families = append(families, family{network: conf.Network})
	}
	if conf.EnableIPv6 {
		families = append(families, family{v6: true, network: conf.IPv6Network})
	}
	uplink, err := findUplink(iface, families[0].v6)
	if err != nil {
		return nil, err
	}
	addrs, err := netlink.AddrList(uplink, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	// The address that was asked for comes first, then those that never expire.
	rank := func(a netlink.Addr) int {
		if a.IP.Equal(net.ParseIP(iface)) {
			return -syscall.IFA_F_PERMANENT - 1
		}
		return -(a.Flags & syscall.IFA_F_PERMANENT)
	}
	slices.SortStableFunc(addrs, func(a, b netlink.Addr) int { return cmp.Compare(rank(a), rank(b)) })
	for i := range families {
		f := &families[i]
		f.uplink, f.subnet, f.mtu = uplink, self.subnet(f.v6), cmp.Or(conf.Backend.MTU, uplink.Attrs().MTU)
		for _, a := range addrs {
			ip, _ := netip.AddrFromSlice(a.IP)
			ip = ip.Unmap()
			usable := (ip.IsGlobalUnicast() || ip.Is4() && ip.IsLinkLocalUnicast()) && a.Flags&syscall.IFA_F_DEPRECATED == 0
			if ip.Is6() == f.v6 && usable && !f.public.IsValid() {
				f.public = ip
			}
		}
		if !f.public.IsValid() || !f.network.Contains(f.subnet.Addr()) {
			return nil, fmt.Errorf("no address on %s, or no podCIDR, for %s", uplink.Attrs().Name, f.network)
		}
	}
	return families, nil
}

func findUplink(iface string, v6 bool) (netlink.Link, error) {
	if ip := net.ParseIP(iface); ip != nil {
		addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		if i := slices.IndexFunc(addrs, func(a netlink.Addr) bool { return a.IP.Equal(ip) }); i >= 0 {
			return netlink.LinkByIndex(addrs[i].LinkIndex)
		}
		return nil, errors.Join(fmt.Errorf("no link has %s", ip), err)
	}
	if iface != "" {
		return netlink.LinkByName(iface)
	}
	routes, err := netlink.RouteList(nil, map[bool]int{false: netlink.FAMILY_V4, true: netlink.FAMILY_V6}[v6])
	for _, r := range routes {
		if ones, _ := r.Dst.Mask.Size(); ones == 0 {
			return netlink.LinkByIndex(r.LinkIndex)
		}
	}
	return nil, errors.Join(errors.New("no default route"), err)
}
