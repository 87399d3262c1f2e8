package main

import (
	"encoding/json"
	"net"
	"net/netip"

	"k3snet.io/k3snet/pkg/podnet"
)

// result is the result of an ADD. From 0.3.0 to 1.1.0 the format differs only in
// which fields are there.
type result struct {
	CNIVersion string            `json:"cniVersion"`
	Interfaces []resultInterface `json:"interfaces,omitempty"`
	IPs        []resultIP        `json:"ips,omitempty"`
	Routes     []resultRoute     `json:"routes,omitempty"`
	DNS        json.RawMessage   `json:"dns,omitempty"`
}

type resultInterface struct {
	Name       string `json:"name"`
	MAC        string `json:"mac,omitempty"`
	MTU        int    `json:"mtu,omitempty"`
	Sandbox    string `json:"sandbox,omitempty"`
	SocketPath string `json:"socketPath,omitempty"`
	PCIID      string `json:"pciID,omitempty"`
}

type resultIP struct {
	Version   string       `json:"version,omitempty"`
	Interface *int         `json:"interface,omitempty"`
	Address   netip.Prefix `json:"address"`
	Gateway   netip.Addr   `json:"gateway,omitzero"`
}

type resultRoute struct {
	Dst      netip.Prefix `json:"dst"`
	GW       netip.Addr   `json:"gw,omitzero"`
	MTU      int          `json:"mtu,omitempty"`
	AdvMSS   int          `json:"advmss,omitempty"`
	Priority int64        `json:"priority,omitempty"`
	Table    *int64       `json:"table,omitempty"`
	Scope    *int         `json:"scope,omitempty"`
}

// previous returns the result of the chain so far, which may be empty.
func (c *call) previous() (*result, error) {
	r := &result{}
	err := c.conf.get("prevResult", r)
	r.CNIVersion = c.version
	return r, err
}

func (c *call) addInterface(r *result, i podnet.Interface, sandbox string) {
	if !c.atLeast("1.1.0") {
		i.MTU = 0
	}
	r.Interfaces = append(r.Interfaces, resultInterface{Name: i.Name, MAC: i.MAC.String(), MTU: i.MTU, Sandbox: sandbox})
}

// addAddress adds an address of the last interface.
func (c *call) addAddress(r *result, a podnet.Address) {
	ip := resultIP{Interface: new(len(r.Interfaces) - 1), Address: a.Prefix, Gateway: a.Gateway}
	if !c.atLeast("1.0.0") {
		if ip.Version = "6"; a.Prefix.Addr().Is4() {
			ip.Version = "4"
		}
	}
	r.IPs = append(r.IPs, ip)
}

// about picks out what the result says of one interface in the pod.
func (r *result) about(ifName string) (want podnet.Result) {
	for index, i := range r.Interfaces {
		if i.Name != ifName || i.Sandbox == "" {
			continue
		}
		want.Pod.MTU = i.MTU
		want.Pod.MAC, _ = net.ParseMAC(i.MAC)
		for _, ip := range r.IPs {
			if ip.Interface == nil || *ip.Interface != index {
				continue
			}
			want.Addresses = append(want.Addresses, podnet.Address{Prefix: ip.Address, Gateway: ip.Gateway})
			for _, route := range r.Routes {
				if route.GW.IsValid() && route.GW == ip.Gateway {
					want.Routes = append(want.Routes, podnet.Route{To: route.Dst.Masked(), Via: route.GW})
				}
			}
		}
	}
	return want
}
