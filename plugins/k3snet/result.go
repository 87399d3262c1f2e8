package main

import (
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"k3snet.io/k3snet/pkg/podnet"
)

// result is the result of an ADD in the newest format. From 0.3.0 on the formats
// differ only in which fields are there, so it reads them all.
//
// The library's own Result encodes itself three times over, only to leave out an empty dns.
type result struct {
	CNIVersion string               `json:"cniVersion"`
	Interfaces []*current.Interface `json:"interfaces,omitempty"`
	IPs        []*current.IPConfig  `json:"ips,omitempty"`
	Routes     []*types.Route       `json:"routes,omitempty"`
	DNS        types.DNS            `json:"dns,omitzero"`
}

// previous returns the result of the chain so far, which may be empty.
func (c *call) previous() (*result, error) {
	r := &result{}
	if err := c.conf.get("prevResult", r); err != nil {
		return nil, err
	}
	if slices.Contains(r.Interfaces, nil) || slices.Contains(r.IPs, nil) || slices.Contains(r.Routes, nil) {
		return nil, failf(types.ErrInvalidNetworkConfig, "prevResult: null does not belong in its lists")
	}
	return r, nil
}

// output returns r in the caller's version of the specification.
func (c *call) output(r *result) (any, error) {
	if c.atLeast("1.0.0") {
		r.CNIVersion = c.version
		return r, nil
	}
	r.CNIVersion = current.ImplementedSpecVersion
	return (*current.Result)(r).GetAsVersion(c.version)
}

func (c *call) addInterface(r *result, i podnet.Interface, sandbox string) {
	if !c.atLeast("1.1.0") {
		i.MTU = 0
	}
	r.Interfaces = append(r.Interfaces, &current.Interface{Name: i.Name, Mac: i.MAC.String(), Mtu: i.MTU, Sandbox: sandbox})
}

// addAddress adds an address of the last interface.
func (r *result) addAddress(a podnet.Address) {
	last := len(r.Interfaces) - 1
	r.IPs = append(r.IPs, &current.IPConfig{Interface: &last, Address: ipNetOf(a.Prefix), Gateway: a.Gateway.AsSlice()})
}

func (r *result) addRoute(route podnet.Route) {
	r.Routes = append(r.Routes, &types.Route{Dst: ipNetOf(route.To), GW: route.Via.AsSlice()})
}

// about picks out what the result says of one interface in the pod.
func (r *result) about(ifName string) (want podnet.Result) {
	for index, i := range r.Interfaces {
		if i.Name != ifName || i.Sandbox == "" {
			continue
		}
		want.Pod.MTU = i.Mtu
		want.Pod.MAC, _ = net.ParseMAC(i.Mac)
		for _, ip := range r.IPs {
			if ip.Interface == nil || *ip.Interface != index {
				continue
			}
			want.Addresses = append(want.Addresses, podnet.Address{Prefix: prefixOf(ip.Address), Gateway: addrOf(ip.Gateway)})
			for _, route := range r.Routes {
				if route.GW != nil && route.GW.Equal(ip.Gateway) {
					want.Routes = append(want.Routes, podnet.Route{To: prefixOf(route.Dst).Masked(), Via: addrOf(route.GW)})
				}
			}
		}
	}
	return want
}

func ipNetOf(p netip.Prefix) net.IPNet {
	return net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func prefixOf(n net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(addrOf(n.IP), bits)
}

func addrOf(ip net.IP) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}
