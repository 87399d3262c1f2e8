package main

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/pods"
)

// request reads what the runtime asks for this pod.
func (c *call) request(cfg config) (pods.Request, error) {
	req := pods.Request{Attachment: c.attachment(), NetNS: c.getenv("CNI_NETNS")}
	var (
		args, cniArgs object
		ips, argIPs   []address
		mac, argMAC   text
		bandwidth     struct{ IngressRate, IngressBurst, EgressRate, EgressBurst number }
		mappings      []struct {
			HostPort, ContainerPort number
			Protocol                text
			HostIP                  address
		}
	)
	if err := cmp.Or(c.conf.get("args", &args), args.get("cni", &cniArgs),
		cniArgs.get("ips", &argIPs), cniArgs.get("mac", &argMAC), cfg.runtime.get("ips", &ips),
		cfg.runtime.get("mac", &mac), cfg.runtime.get("bandwidth", &bandwidth), cfg.runtime.get("portMappings", &mappings)); err != nil {
		return req, err
	}
	ips, mac = append(ips, argIPs...), cmp.Or(mac, argMAC)
	for pair := range strings.SplitSeq(c.getenv("CNI_ARGS"), ";") {
		key, value, ok := strings.Cut(pair, "=")
		if !ok && strings.TrimSpace(pair) != "" {
			return req, failf(types.ErrInvalidEnvironmentVariables, "CNI_ARGS: %.60q is not KEY=VALUE", pair)
		}
		value = strings.TrimSpace(value)
		switch strings.TrimSpace(key) {
		case "K8S_POD_NAMESPACE":
			req.Namespace = value
		case "K8S_POD_NAME":
			req.Name = value
		case "K8S_POD_UID":
			req.UID = value
		case "MAC":
			mac = cmp.Or(mac, text(value))
		case "IP":
			for s := range strings.SplitSeq(value, ",") {
				var a address
				if err := a.parse(strings.TrimSpace(s)); err != nil {
					return req, failf(types.ErrInvalidEnvironmentVariables, "CNI_ARGS: IP: %v", err)
				}
				ips = append(ips, a)
			}
		}
	}
	for _, a := range ips {
		if a := netip.Addr(a); a.IsValid() && !slices.Contains(req.Addresses, a) {
			req.Addresses = append(req.Addresses, a)
			if len(req.Addresses) > 2 && !cfg.StandIn {
				return req, failf(types.ErrInvalidNetworkConfig, "more than two addresses are requested: a pod gets one of each family")
			}
			if len(req.Addresses) > pods.MaxRanges {
				return req, failf(types.ErrInvalidNetworkConfig, "more than the limit of %d addresses are requested", pods.MaxRanges)
			}
		}
	}
	if mac != "" {
		var err error
		req.MAC, err = net.ParseMAC(string(mac))
		if err != nil {
			return req, failf(types.ErrInvalidNetworkConfig, "mac: %.40q is not a MAC address", mac)
		}
	}
	req.Bandwidth = pods.Bandwidth{IngressRate: uint64(bandwidth.IngressRate), IngressBurst: uint64(bandwidth.IngressBurst),
		EgressRate: uint64(bandwidth.EgressRate), EgressBurst: uint64(bandwidth.EgressBurst)}
	for _, m := range mappings {
		if min(m.HostPort, m.ContainerPort) == 0 || max(m.HostPort, m.ContainerPort) > 65535 {
			return req, failf(types.ErrInvalidNetworkConfig,
				"portMappings: hostPort %d and containerPort %d must be between 1 and 65535", m.HostPort, m.ContainerPort)
		}
		p := pods.HostPort{Protocol: cmp.Or(strings.ToLower(string(m.Protocol)), "tcp"),
			HostIP: netip.Addr(m.HostIP), HostPort: uint16(m.HostPort), ContainerPort: uint16(m.ContainerPort)}
		// Under portmap such a port does not answer either, and the pod starts.
		if p.HostIP == netip.IPv6Loopback() || p.HostIP.IsMulticast() {
			c.leaveOut(p, "the kernel cannot forward from that address")
			continue
		}
		req.HostPorts = append(req.HostPorts, p)
	}
	return req, nil
}
