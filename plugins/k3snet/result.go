package main

import (
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types020 "github.com/containernetworking/cni/pkg/types/020"
	current "github.com/containernetworking/cni/pkg/types/100"

	"k3snet.io/k3snet/internal/pods"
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
	if !c.atLeast("0.3.0") {
		return c.previousOfOld()
	}
	if err := c.conf.get("prevResult", r); err != nil {
		return nil, err
	}
	if slices.Contains(r.Interfaces, nil) || slices.Contains(r.IPs, nil) || slices.Contains(r.Routes, nil) {
		return nil, failf(types.ErrInvalidNetworkConfig, "prevResult: null does not belong in its lists")
	}
	return r, nil
}

// previousOfOld reads the format before 0.3.0, which has one address of each family.
func (c *call) previousOfOld() (*result, error) {
	var old types020.Result
	if err := c.conf.get("prevResult", &old); err != nil {
		return nil, err
	}
	old.CNIVersion = c.version
	r, err := current.GetResult(&old)
	return (*result)(r), err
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

func (c *call) addInterface(r *result, i pods.Interface, sandbox string) {
	if !c.atLeast("1.1.0") {
		i.MTU = 0
	}
	r.Interfaces = append(r.Interfaces, &current.Interface{Name: i.Name, Mac: i.MAC.String(), Mtu: i.MTU, Sandbox: sandbox})
}

// addAddress adds an address of the last interface.
func (r *result) addAddress(a pods.Address) {
	last := len(r.Interfaces) - 1
	r.IPs = append(r.IPs, &current.IPConfig{Interface: &last, Address: ipNetOf(a.Prefix), Gateway: a.Gateway.AsSlice()})
}

// destinations returns where the routes lead. A stand-in's need not name their gateway.
func (r *result) destinations() (routes []pods.Route) {
	for _, route := range r.Routes {
		routes = append(routes, pods.Route{To: prefixOf(route.Dst).Masked()})
	}
	return routes
}

// about picks out what the result says of one interface in the pod.
func (r *result) about(ifName string) (want pods.Result) {
	index := slices.IndexFunc(r.Interfaces, func(i *current.Interface) bool { return i.Name == ifName && i.Sandbox != "" })
	if index < 0 {
		return want
	}
	want.Pod.MTU = r.Interfaces[index].Mtu
	want.Pod.MAC, _ = net.ParseMAC(r.Interfaces[index].Mac)
	gateways := map[netip.Addr]bool{}
	for _, ip := range r.IPs {
		if ip.Interface != nil && *ip.Interface == index {
			want.Addresses = append(want.Addresses, pods.Address{Prefix: prefixOf(ip.Address), Gateway: addrOf(ip.Gateway)})
			gateways[addrOf(ip.Gateway)] = true
		}
	}
	for _, route := range r.Routes {
		if via := addrOf(route.GW); via.IsValid() && gateways[via] {
			want.Routes = append(want.Routes, pods.Route{To: prefixOf(route.Dst).Masked(), Via: via})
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
